"""Decodes whole files strictly, for the commands that check or copy a dataset."""

from typing import NamedTuple

import numpy as np

from actors.codecs import Raster, open_picture, stored
from actors.core.regions import Encoded
from actors.operations import Crop


class CheckedImage(NamedTuple):
    pixels: np.ndarray
    format: str
    mode: str
    orientation: int


def decode_strictly(data: Encoded, *, exif: bool = True, as_stored: bool = False) -> CheckedImage:
    """Returns all pixels, as a recipe with these settings gets them."""
    picture = open_picture(data, exif=exif)
    file = picture if isinstance(picture, Raster) else Raster(data, exif=exif)
    content = stored.as_stored(picture, exif=exif) if as_stored else picture
    pixels = content.decode(Crop(0, 0, picture.height, picture.width))
    return CheckedImage(pixels, file.format, file.mode, picture.exif_orientation)


def check_strictly(data: Encoded) -> tuple[str, str]:
    """Returns a file's format and mode, or raises `BadSample` if it is damaged."""
    picture = open_picture(data, exif=True)
    picture.check()
    file = picture if isinstance(picture, Raster) else Raster(data, exif=True)
    return file.format, file.mode
