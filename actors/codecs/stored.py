"""A file's pixels with the channels and the number type that it stores."""

import io
from typing import Any

import numpy as np

from actors.blocks.failures import BadRecipe, BadSample, RowFailure, check_size
from actors.codecs import tiff
from actors.codecs.exif import ORIENTATION_TAG, turn_upright
from actors.codecs.jpeg import Jpeg
from actors.codecs.own_pillow import Image
from actors.codecs.pillow import Bitmap, Raster
from actors.core.regions import Encoded
from actors.process import memory

_LEVELS_AS_THEY_ARE = "MINISBLACK", "RGB", "SEPARATED"
"""The TIFFs whose values are levels. Pillow turns the others, such as palettes, into colours."""
_MOST_CHANNELS_OF_A_SAVED_ARRAY = 32
_CHANNELS = {"RGB": [0, 1, 2], "RGBA": [0, 1, 2, 3], "LA": [0, 3]}


def open_tiff(data: Encoded, *, exif: bool, first_page: bool = False) -> Bitmap | None:
    """Decodes a TIFF of plain levels. Any other file gives None."""
    if bytes(data[:4]) not in tiff.STARTS:
        return None
    import tifffile

    try:
        with tifffile.TiffFile(io.BytesIO(data)) as file:
            page = file.pages.first
            series = page if first_page else file.series[0]
            kind = getattr(page.photometric, "name", None)
            if kind not in _LEVELS_AS_THEY_ARE or page.bitspersample < 8:
                return None
            check_size(page.imagelength, page.imagewidth)
            memory.need(len(data) + 2 * series.nbytes)
            pixels = _channels_last(_whole(file, series, data), series.axes)
            stated = page.tags.valueof(ORIENTATION_TAG, 1)
    except (RowFailure, MemoryError):
        raise
    except Exception as error:  # its parsers and codecs raise many types on damaged files
        if "imagecodecs" in str(error) and not type(error).__module__.startswith("imagecodecs"):
            raise BadRecipe(f"{error}: pip install 'ray-ingest[tiff]'") from None
        raise BadSample(f"decoding failed: {error}") from None
    orientation = int(stated) if exif and stated in range(1, 9) else 1
    return _bitmap(turn_upright(pixels, orientation), orientation)


def _whole(file: Any, series: Any, data: Encoded) -> np.ndarray:
    """Refuses missing pages and strips, which tifffile would leave out or fill with zeros."""

    def is_there(page: Any) -> bool:
        spans = zip(page.dataoffsets, page.databytecounts, strict=True)
        return bool(page.dataoffsets) and all(at + size <= len(data) for at, size in spans)

    link = file.pages.next_page_offset
    pages = [series] if series is file.pages.first else series
    leads_on = any(data[link : link + file.tiff.offsetsize])
    if leads_on or not all(page is not None and is_there(page) for page in pages):
        raise BadSample("the TIFF is cut short")
    if series.dtype.kind not in "iuf":
        raise BadSample(f"its pixels are {series.dtype}, not real numbers")
    return np.asarray(series.asarray(maxworkers=1))


def _channels_last(pixels: np.ndarray, axes: str) -> np.ndarray:
    """Puts the bands last. They are a pixel's samples, or else the pages."""
    if len(others := axes.replace("Y", "").replace("X", "")) > 1:
        raise BadSample(f"it holds several images, with the axes {axes} and shape {pixels.shape}")
    # Unless told otherwise, tifffile saves an H,W,C array as H pages of W×C.
    is_narrow = pixels.shape[-1] <= min(_MOST_CHANNELS_OF_A_SAVED_ARRAY, *pixels.shape)
    if not others or (axes == "QYX" and is_narrow and pixels.shape[-1] < len(pixels)):
        return pixels
    return np.moveaxis(pixels, axes.index(others), -1)


def as_stored(picture: Jpeg | Raster, *, exif: bool) -> Jpeg | Raster | Bitmap:
    if isinstance(picture, Jpeg):
        if picture.components == 3:
            return picture
        picture = Raster(picture.data, exif=exif)
    if picture.is_deep:
        return _bitmap(_deep(picture), picture.exif_orientation)
    if picture.mode == "RGB":
        return picture
    pixels = picture.converted(picture.area, _values, pixel_bytes=4)
    is_16_bit = picture.mode == "I" and picture.format != "TIFF"
    return _bitmap(pixels.astype(np.uint16) if is_16_bit else pixels, picture.exif_orientation)


def _values(band: Image.Image) -> np.ndarray:
    if band.mode in ("P", "PA", "YCbCr"):
        band = band.convert("RGBA" if band.has_transparency_data else "RGB")
    return np.asarray(band.convert("L") if band.mode == "1" else band)


def _deep(file: Raster) -> np.ndarray:
    """Decodes 16-bit channels, of which Pillow would keep only 8 bits."""
    mode = "LA" if str(file.layout).startswith("LA") else file.mode
    return file.deep_values()[..., _CHANNELS[mode]]


def from_array(pixels: np.ndarray) -> Bitmap:
    native = pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
    return Bitmap(native[..., None] if native.ndim == 2 else native)


def _bitmap(pixels: np.ndarray, orientation: int) -> Bitmap:
    bitmap = from_array(np.ascontiguousarray(pixels))
    bitmap.exif_orientation = orientation
    return bitmap
