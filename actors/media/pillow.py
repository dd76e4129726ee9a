"""Every format but the common JPEG, through Pillow. Its header says what decoding will take."""

import io
import mmap
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image, ImageFile, ImageMode, PngImagePlugin, UnidentifiedImageError

from actors import memory
from actors.failures import MAX_PIXELS, BadSample, RowFailure, check_size
from actors.media import png
from actors.media.geometry import inverse, read_orientation, swaps_axes, turn_upright
from actors.media.tiles import Encoded
from actors.operations import Crop
from actors.process_settings import ProcessSetting

# A fixed list: some of Pillow's other plug-ins hand the file to an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF")
# Measured: bytes for each pixel that these decoders hold besides Pillow's image.
_DECODER_BYTES = {"WEBP": 12, "AVIF": 10, "JPEG2000": 16}
_MOST_METADATA = 64 << 20
_BAND_PIXELS = 1 << 21
_WORTH_NO_COPY = 16 << 20
_ROWS_PER_STRIP, _BITS_PER_SAMPLE, _TILE_LENGTH = 278, 258, 323

Convert = Callable[[Image.Image], np.ndarray]


class Bitmap:
    """An image that is already decoded."""

    exif_orientation = 1

    def __init__(self, pixels: np.ndarray) -> None:
        self._pixels = pixels
        self.height, self.width = pixels.shape[:2]
        self.is_rgb = pixels.dtype == np.uint8 and pixels.shape[2:] == (3,)

    def decode(self, crop: Crop, shrink: int = 1) -> np.ndarray:
        return _part(self._pixels, crop)


class Raster:
    """A file of which only the header has been read. It keeps no pixels."""

    def __init__(self, data: Encoded, *, exif: bool) -> None:
        self.data = data
        with _strictly(data):
            image = _open(data)
            if image.format == "PNG":
                chunks = png.metadata(data)
                stated = read_orientation(lambda: png.exif_in(data, chunks)) if chunks else 1
            else:
                stated = read_orientation(image.getexif)
            self.is_deep = _is_deep(image)
            """Whether it has over 8 bits in each of several channels, which Pillow cuts to 8."""
        self._unread = [image]
        self.format, self.mode = str(image.format), image.mode
        self.layout: Any = image.tile[0].args if image.tile else None
        """As Pillow describes the stored pixels."""
        self.exif_orientation = stated if exif else 1
        self.turn = self.exif_orientation
        """What is left to do once it is decoded: Pillow turns a TIFF itself."""
        if self.format == "TIFF":
            self.turn = 1 if exif else inverse(stated)
        self._is_turned = stated != 1 and (exif or self.format == "TIFF")
        self.width, self.height = image.size[:: -1 if swaps_axes(self.turn) else 1]

    @property
    def area(self) -> Crop:
        return Crop(0, 0, self.height, self.width)

    def decode(self, crop: Crop, shrink: int = 1) -> np.ndarray:
        if self.mode == "I":  # a value out of range must be found, whichever crop is drawn
            return _part(self.converted(self.area, _rgb, 3), crop)
        return self.converted(crop, _rgb, 3)

    def converted(self, crop: Crop, convert: Convert, pixel_bytes: int) -> np.ndarray:
        """`convert` is given a band of rows at a time, and makes so many bytes of a pixel."""
        if self.turn == 1:
            return self._bands(crop, convert, pixel_bytes)
        stored = Crop(0, 0, self.width, self.height) if swaps_axes(self.turn) else self.area
        return _part(turn_upright(self._bands(stored, convert, pixel_bytes), self.turn), crop)

    def _bands(self, crop: Crop, convert: Convert, pixel_bytes: int) -> np.ndarray:
        with _strictly(self.data):
            image = self._unread.pop() if self._unread else _open(self.data)
            # As for the whole image, so that the refusal does not depend on the crop.
            own, result = _own_bytes(image), image.width * image.height * pixel_bytes
            is_copied = self._is_turned and self.format == "TIFF"
            pages = None if is_copied else _lend_pages(image)
            copy = 0 if pages else max(result, own * is_copied)
            beside = max(_decoder_bytes(image, len(self.data)), copy)
            memory.need(len(self.data) + max(own + beside, 2 * result * self._is_turned))
            _load(image, self.data)
            rows, pixels = max(1, _BAND_PIXELS // crop.width), np.empty(0)
            for top in range(0, crop.height, rows):
                bottom = crop.top + min(top + rows, crop.height)
                box = crop.left, crop.top + top, crop.left + crop.width, bottom
                band = convert(image if box == (0, 0, *image.size) else image.crop(box))
                if not top:
                    pixels = np.empty((crop.height, *band.shape[1:]), band.dtype.newbyteorder("="))
                pixels[top : top + rows] = band
                if pages:
                    done = 4 * image.width * bottom
                    pages.madvise(mmap.MADV_DONTNEED, 0, done - done % mmap.PAGESIZE)
            return pixels


def decode_with_pillow(data: Encoded, *, exif: bool) -> np.ndarray:
    raster = Raster(data, exif=exif)
    return raster.decode(raster.area)


@contextmanager
def opened(data: Encoded) -> Iterator[ImageFile.ImageFile]:
    """Under our limits. Whatever fails within is a `BadSample`."""
    with _strictly(data), _open(data) as image:
        yield image


def _part(pixels: np.ndarray, crop: Crop) -> np.ndarray:
    return pixels[crop.top :, crop.left :][: crop.height, : crop.width]


def _open(data: Encoded) -> ImageFile.ImageFile:
    file = io.BytesIO(data) if len(data) < _WORTH_NO_COPY else pa.BufferReader(pa.py_buffer(data))
    image = Image.open(file, formats=_FORMATS)
    check_size(image.height, image.width)
    return image


def _load(image: ImageFile.ImageFile, data: Encoded) -> None:
    if image.format == "TIFF":
        boxes = (tile.extents or (0, 0, *image.size) for tile in image.tile)
        if sum((b[2] - b[0]) * (b[3] - b[1]) for b in boxes) < image.width * image.height:
            raise BadSample("the TIFF is cut short: its strips do not cover it")
    image.load()
    if image.format == "PNG":
        png.check_rows(data, image)


def _is_deep(image: Any) -> bool:
    if image.format == "TIFF":
        return len(bits := image.tag_v2.get(_BITS_PER_SAMPLE, ())) > 1 and max(bits) > 8
    layout = image.tile[0].args if image.tile and len(image.getbands()) > 1 else ""
    if image.format == "PPM":
        return isinstance(layout, tuple) and layout[-1] > 255
    return image.format == "PNG" and ";16" in layout


def _lend_pages(image: ImageFile.ImageFile) -> mmap.mmap | None:
    """Has a large image decoded into memory that can be given back while its rows are copied."""
    if image.mode not in ("RGB", "RGBA", "LA") or image.format in _DECODER_BYTES:
        return None
    if (size := _own_bytes(image)) < _WORTH_NO_COPY * 4:
        return None
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    image.im = Image.core.map_buffer(pages, image.size, "raw", 0, (image.mode, 4 * image.width, 1))
    return pages


def _own_bytes(image: Image.Image) -> int:
    mode = ImageMode.getmode(image.mode)
    return image.width * image.height * (4 if mode.bands[1:] else np.dtype(mode.typestr).itemsize)


def _decoder_bytes(image: Any, file_bytes: int) -> int:
    pixels = image.width * image.height
    if image.format in _DECODER_BYTES:
        return int(pixels * _DECODER_BYTES[image.format] + file_bytes)
    if image.format == "TIFF" and image.use_load_libtiff:  # one strip, and a copy of the file
        rows = image.tag_v2.get(_TILE_LENGTH) or image.tag_v2.get(_ROWS_PER_STRIP) or image.height
        share = min(1, rows / image.height)
        return int(_own_bytes(image) * (1 + _is_deep(image)) * share) + file_bytes
    if image.info.get("progressive"):
        return int(pixels * 2 * len(image.getbands()))
    is_in_python = image.tile and image.tile[0].codec_name in Image.DECODERS
    return 2 * _own_bytes(image) if is_in_python else 0


@contextmanager
def _strictly(data: Encoded) -> Iterator[None]:
    try:
        with _strict_pillow:
            yield
    except (RowFailure, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise BadSample(f"it is over the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except UnidentifiedImageError:
        raise BadSample(
            f"it is not an image that can be decoded (it starts with {bytes(data[:16])!r})"
        ) from None
    except Exception as error:  # Pillow's parsers raise many types on damaged files
        if "MAX_TEXT" in str(error):
            raise BadSample(
                f"its metadata is over the limit of {_MOST_METADATA >> 20} MiB"
            ) from None
        raise BadSample(f"decoding failed: {error}") from None


@ProcessSetting
def _strict_pillow() -> Iterator[None]:
    """Pillow's limits are globals, which other code in this process may have changed."""
    ours = [
        (vars(Image), "MAX_IMAGE_PIXELS", MAX_PIXELS),
        (vars(ImageFile), "LOAD_TRUNCATED_IMAGES", False),
        (vars(PngImagePlugin), "MAX_TEXT_CHUNK", _MOST_METADATA),
        (vars(PngImagePlugin), "MAX_TEXT_MEMORY", _MOST_METADATA),
    ]
    before = [(module, name, module[name]) for module, name, _ in ours]
    with warnings.catch_warnings(action="ignore"):
        for module, name, value in ours:
            module[name] = value
        yield
        for module, name, value in before:
            module[name] = value


def _rgb(image: Image.Image) -> np.ndarray:
    if image.mode == "F":
        raise BadSample(
            "its pixels are floating-point numbers, whose range is unknown; "
            "a recipe with pixels='stored' keeps them"
        )
    if not image.mode.startswith("I"):
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    # Pillow's own conversion clips 16-bit grey at 255.
    grey = np.asarray(image).astype(np.int32)
    if grey.min() < 0 or grey.max() > 0xFFFF:
        raise BadSample("its pixel values do not fit 16 unsigned bits")
    return np.repeat(((grey + 128) // 257).astype(np.uint8)[..., None], 3, axis=2)


def format_and_mode(data: Encoded) -> tuple[str, str]:
    """Of a file that decodes. Tests a PNG's checksums, which decoding does not."""
    with opened(data) as image:
        found = str(image.format), image.mode
        try:
            image.verify()
        except Exception as error:
            raise BadSample(f"it is damaged: {error}") from None
    return found
