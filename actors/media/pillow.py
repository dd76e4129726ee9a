"""Every format but the common JPEG, through Pillow."""

import io
import warnings
from collections.abc import Callable, Iterator

import numpy as np
from PIL import Image, ImageFile, UnidentifiedImageError

from actors.failures import MAX_PIXELS, BadSample, check_size
from actors.media.geometry import inverse, read_orientation, turn_upright
from actors.operations import Crop
from actors.process_settings import ProcessSetting

# A fixed list: some of Pillow's other plug-ins hand the file to an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF")


class Bitmap:
    """An image that is already decoded."""

    def __init__(self, pixels: np.ndarray) -> None:
        self._pixels = pixels
        self.height, self.width = pixels.shape[:2]

    def decode(self, crop: Crop, shrink: int = 1) -> np.ndarray:
        return self._pixels[crop.top :, crop.left :][: crop.height, : crop.width]


def decode_with_pillow(data: bytearray, *, exif: bool) -> np.ndarray:
    return _decode(data, exif, _rgb)


def decode_label_map(data: bytearray, *, exif: bool) -> np.ndarray:
    """H,W indices, as the file holds them."""
    return _decode(data, exif, _indices)


def _decode(
    data: bytearray, exif: bool, convert: Callable[[ImageFile.ImageFile], np.ndarray]
) -> np.ndarray:
    try:
        with _strict_pillow, Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            check_size(image.height, image.width)
            if image.format == "PNG" and data.rfind(b"IEND") < 0:
                raise BadSample("the PNG is cut short: it has no end chunk")
            orientation = read_orientation(image.getexif) if image.format != "PNG" else 0
            pixels = convert(image)
            # A PNG may hold its EXIF after the pixels, and asking first would hide their errors.
            orientation = orientation or read_orientation(image.getexif)
            if image.format == "TIFF":  # Pillow has turned it already
                return pixels if exif else turn_upright(pixels, inverse(orientation))
            return turn_upright(pixels, orientation) if exif else pixels
    except (BadSample, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise BadSample(f"it is over the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except UnidentifiedImageError:
        raise BadSample(
            f"it is not an image that can be decoded (it starts with {bytes(data[:16])!r})"
        ) from None
    except Exception as error:  # Pillow's parsers raise many types on damaged files
        raise BadSample(f"decoding failed: {error}") from None


@ProcessSetting
def _strict_pillow() -> Iterator[None]:
    """Pillow's limits are globals, which other code in this process may have changed."""
    with warnings.catch_warnings(action="ignore"):
        before = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = MAX_PIXELS, False
        yield
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = before


def _indices(image: ImageFile.ImageFile) -> np.ndarray:
    # Pillow stretches greys of 2 and 4 bits to 0..255.
    stored = image.tile[0].args if image.format == "PNG" and image.tile else None
    pixels = np.asarray(image)
    if image.mode == "1":
        return (pixels != 0).astype(np.uint8)
    if image.mode == "F":
        raise BadSample("its pixels are floating-point numbers, not class indices")
    if pixels.ndim == 3:
        colours = pixels[..., : 1 if image.mode in ("LA", "PA") else 3]
        if (colours != colours[..., :1]).any():
            raise BadSample("it holds colours, not class indices; save it as grey or palette PNG")
        pixels = pixels[..., 0]
    if stored in ("L;2", "L;4"):
        pixels = pixels // (85 if stored == "L;2" else 17)
    return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)


def _rgb(image: Image.Image) -> np.ndarray:
    if image.mode == "F":
        raise BadSample("its pixels are floating-point numbers, whose range is unknown")
    if not image.mode.startswith("I"):
        return np.array(image if image.mode == "RGB" else image.convert("RGB"))
    # Pillow's own conversion clips 16-bit grey at 255.
    grey = np.asarray(image).astype(np.int32)
    if grey.min() < 0 or grey.max() > 0xFFFF:
        raise BadSample("its pixel values do not fit 16 unsigned bits")
    return np.repeat(((grey + 128) // 257).astype(np.uint8)[..., None], 3, axis=2)


def format_and_mode(data: bytearray) -> tuple[str, str]:
    """Of a file that decodes. Tests a PNG's checksums, which decoding does not."""
    try:
        with _strict_pillow, Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            found = str(image.format), image.mode
            image.verify()
    except Exception as error:
        raise BadSample(f"it is damaged: {error}") from None
    return found
