"""The kind of field for images. In a column of arrays, a file's bytes have one axis."""

import numpy as np

from actors.blocks import Cell
from actors.blocks.failures import BadSample
from actors.codecs import Picture, Raster, open_picture, stored
from actors.kinds.base import Media, Settings
from actors.operations import Canvas


class Image(Media):
    """A picture, which arrives as an encoded file or as an H,W,C array."""

    name, samples, axes, dimensions = "image", "images", "H,W,C", 2

    def open(self, cell: Cell, settings: Settings) -> tuple[Picture, Canvas]:
        picture = _picture(cell.value, settings)
        canvas = Canvas(picture.height, picture.width, orientation=picture.exif_orientation)
        canvas.is_normalised = settings.finds_white
        return picture, canvas


def _picture(value: memoryview | np.ndarray, settings: Settings) -> Picture:
    if isinstance(value, np.ndarray) and value.ndim > 1:
        return stored.from_array(value)
    data = value.data if isinstance(value, np.ndarray) else value
    exif = settings.exif
    if settings.as_stored:
        tiff = stored.open_tiff(data, exif=exif)
        return tiff or stored.as_stored(open_picture(data, exif=exif), exif=exif)
    picture = open_picture(data, exif=exif)
    if settings.like_pillow and isinstance(picture, Raster) and not picture.equals_pillow:
        raise BadSample("Pillow converts it differently")
    return picture
