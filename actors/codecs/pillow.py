"""Decodes every format but the common JPEG, with Pillow, after checking its memory needs."""

import io
import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import cv2
import numpy as np
import pyarrow as pa

from actors.blocks.failures import MAX_PIXELS, BadSample, RowFailure, check_size
from actors.codecs import headers, heic, jpeg_damage, png, rgb, tiff
from actors.codecs.exif import inverse, read_orientation, swaps_axes, turn_upright
from actors.codecs.own_pillow import MOST_METADATA, Image, ImageFile, ImageMode
from actors.core.regions import Encoded
from actors.operations import Crop
from actors.process import memory

# A fixed list: some of Pillow's other plug-ins hand the file to an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF", heic.FORMAT)
# Measured: bytes for each pixel that these decoders hold besides Pillow's image.
_DECODER_BYTES = {"WEBP": 12, "AVIF": 10, "JPEG2000": 16, heic.FORMAT: 10}
_BAND_PIXELS = 1 << 21
_WORTH_NO_COPY = 16 << 20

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
    def __init__(self, data: Encoded, *, exif: bool) -> None:
        self.data = data
        with _strictly(data):
            image = _open(data)
            if image.format == "PNG":
                chunks = png.metadata(data)
                stated = read_orientation(lambda: png.exif_in(data, chunks)) if chunks else 1
            else:
                stated = read_orientation(image.getexif)
            self.is_deep = headers.is_deep(image)
            self.is_lossy = headers.is_lossy(image, data)
            self._depth = headers.stated_depth(image, data)
            self._has_transparency = image.has_transparency_data
            self._colour_key = image.info.get("transparency")
            self._is_zero_white = getattr(image, "tag_v2", {}).get(tiff.PHOTOMETRIC) == 0
        self._unread = [image]
        self.format, self.mode = str(image.format), image.mode
        self.layout: Any = image.tile[0].args if image.tile else None
        """The layout of the stored pixels, in Pillow's terms."""
        self.exif_orientation = stated if exif else 1
        self.turn = self.exif_orientation
        """The turn that is left to do after decoding. Pillow turns a TIFF itself."""
        if self.format == "TIFF":
            self.turn = 1 if exif else inverse(stated)
        self._is_turned = stated != 1 and (exif or self.format == "TIFF")
        self.width, self.height = image.size[:: -1 if swaps_axes(self.turn) else 1]

    @property
    def area(self) -> Crop:
        return Crop(0, 0, self.height, self.width)

    @property
    def equals_pillow(self) -> bool:
        """Whether `decode` surely gives what Pillow's `convert("RGB")` does."""
        return not (self._has_transparency or self.is_deep or self.mode[0] in "IF")

    def decode(self, crop: Crop, shrink: int = 1) -> np.ndarray:
        """Returns a part of the image as 8-bit RGB. A bad file is refused under every crop."""
        if self.mode == "F":
            raise BadSample(f"its pixels are floating-point numbers of unknown range; {rgb.REMEDY}")
        if self.is_deep or self.mode.startswith("I"):
            pixels = self._from_deep(crop)
        else:
            pixels = self.converted(crop, rgb.over_white, 3)
        if self._has_transparency and pixels.min() == 255 and self._vanishes_over_white():
            raise BadSample(
                "all of it is white or transparent, so it would be blank on a white ground; "
                "a recipe with pixels='stored' keeps its alpha channel"
            )
        return pixels

    def deep_values(self) -> np.ndarray:
        """Returns all 16 bits of each channel, as upright RGB or RGBA."""
        memory.need(len(self.data) + 18 * self.height * self.width)
        self.check()  # OpenCV passes over some damage
        values = cv2.imdecode(np.frombuffer(self.data, np.uint8), cv2.IMREAD_UNCHANGED)
        if values is None or values.ndim != 3:
            raise BadSample("its 16-bit channels cannot be decoded")
        values[..., [0, 2]] = values[..., [2, 0]]
        # Like Pillow, OpenCV turns a TIFF itself.
        return turn_upright(values, self.turn)

    def check(self) -> None:
        """Raises `BadSample` if the file is damaged. It converts no pixels."""
        self._bands(Crop(0, 0, 1, 1), np.asarray, 0)

    def _from_deep(self, crop: Crop) -> np.ndarray:
        if not self.is_deep:
            values = self.converted(self.area, np.asarray, 4 if self.mode == "I" else 2)[..., None]
        elif self.mode == "CMYK" or (self.format == "PPM" and self._depth):
            return self.converted(crop, rgb.over_white, 3)  # Pillow scales a PPM by its maximum
        else:
            high_bytes = self.converted(self.area, np.asarray, 4)
            if not (self._colour_key or self._depth or rgb.may_have_few_bits(high_bytes)):
                return rgb.over_white(Image.fromarray(_part(high_bytes, crop)))
            del high_bytes
            values = self.deep_values()
        white = rgb.white_level(
            values[..., :3], self._depth, may_be_stretched=self.format != "TIFF"
        )
        pixels = rgb.from_16_bits(_part(values, crop), white, self._colour_key)
        return 255 - pixels if self._is_zero_white else pixels  # Pillow inverts only 8 bits

    def _vanishes_over_white(self) -> bool:
        if self.mode.startswith("I") or self.converted(self.area, rgb.over_white, 3).min() < 255:
            return False
        stored = self.converted(self.area, lambda band: np.asarray(band.convert("RGBA")), 4)
        return bool(np.ptp(stored.view(np.uint32)))

    def converted(self, crop: Crop, convert: Convert, pixel_bytes: int) -> np.ndarray:
        """Decodes the crop, and converts it band by band to `pixel_bytes` for each pixel."""
        if self.turn == 1:
            return self._bands(crop, convert, pixel_bytes)
        stored = Crop(0, 0, self.width, self.height) if swaps_axes(self.turn) else self.area
        return _part(turn_upright(self._bands(stored, convert, pixel_bytes), self.turn), crop)

    def _bands(self, crop: Crop, convert: Convert, pixel_bytes: int) -> np.ndarray:
        with _strictly(self.data):
            image = self._unread.pop() if self._unread else _open(self.data)
            # As for the whole image, so that the refusal does not depend on the crop.
            own = _own_bytes(image)
            result = image.width * image.height * pixel_bytes
            is_copied = self._is_turned and self.format == "TIFF"
            pages = None if is_copied else _lend_pages(image)
            copy = 0 if pages else max(result, own if is_copied else 0)
            beside = max(_decoder_bytes(image, len(self.data)), copy)
            to_turn = 2 * result if self._is_turned else 0
            memory.need(len(self.data) + max(own + beside, to_turn))
            _load(image, self.data)
            rows = max(1, _BAND_PIXELS // crop.width)
            pixels = np.empty(0)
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


def _part(pixels: np.ndarray, crop: Crop) -> np.ndarray:
    return pixels[crop.top :, crop.left :][: crop.height, : crop.width]


def _open(data: Encoded) -> ImageFile.ImageFile:
    file = io.BytesIO(data) if len(data) < _WORTH_NO_COPY else pa.BufferReader(pa.py_buffer(data))
    image = Image.open(file, formats=_FORMATS)
    check_size(image.height, image.width)
    layout = image.tile[0].args if image.format == "PNG" and image.tile else None
    if layout in ("L;2", "L;4") and "transparency" in image.info:
        # Pillow stretches such greys to 8 bits, but not the one that stands for transparency.
        image.info["transparency"] *= 85 if layout == "L;2" else 17
    return image


def _load(image: ImageFile.ImageFile, data: Encoded) -> None:
    if image.format == "TIFF":
        tiff.check_cover(image)
        tiff.check_strips(data, image)
    elif image.format in ("JPEG", "MPO"):
        jpeg_damage.check(data)
    image.load()
    if image.format == "PNG":
        png.check_rows(data, image)
        png.check_checksums(data)


def _lend_pages(image: ImageFile.ImageFile) -> mmap.mmap | None:
    """Gives a large image memory whose pages can be freed while its rows are copied out."""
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
        share = min(1, tiff.strip_rows(image.tag_v2) / image.height)
        return int(_own_bytes(image) * (1 + headers.is_deep(image)) * share) + file_bytes
    if image.info.get("progressive"):
        return int(pixels * 2 * len(image.getbands()))
    is_in_python = image.tile and image.tile[0].codec_name in Image.DECODERS
    return 2 * _own_bytes(image) if is_in_python else 0


@contextmanager
def _strictly(data: Encoded) -> Iterator[None]:
    try:
        yield
    except (RowFailure, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise BadSample(f"it is over the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except Image.UnidentifiedImageError:
        if bytes(data[:4]) in tiff.STARTS:
            raise BadSample(
                f"the TIFF is damaged, or its pixels have no conversion to RGB; {rgb.REMEDY}"
            ) from None
        raise BadSample(
            f"it is not an image that can be decoded (it starts with {bytes(data[:16])!r})"
        ) from None
    except Exception as error:  # Pillow's parsers raise many types on damaged files
        if "MAX_TEXT" in str(error):
            raise BadSample(
                f"its metadata is over the limit of {MOST_METADATA >> 20} MiB"
            ) from None
        raise BadSample(f"decoding failed: {error}") from None
