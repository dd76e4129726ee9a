"""An image: a file's bytes, or H,W,C pixels."""

import numpy as np

from actors.blocks import Cell
from actors.kinds.base import Leading, Settings
from actors.media import Bitmap, Picture, open_picture
from actors.operations import Canvas


class Image(Leading):
    name, samples, axes, dimensions = "image", "images", "H,W,C", 2

    def open(self, cell: Cell, settings: Settings) -> tuple[Picture, Canvas]:
        picture: Picture
        if isinstance(cell.value, np.ndarray):
            picture = Bitmap(cell.value)
        else:
            picture = open_picture(cell.value, exif=settings.exif)
        canvas = Canvas(picture.height, picture.width, orientation=picture.exif_orientation)
        canvas.is_normalised = settings.finds_white
        return picture, canvas
