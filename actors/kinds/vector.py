"""A model's features of an image, in the image's place."""

import numpy as np

from actors.blocks import Cell
from actors.kinds.base import Media, RawArray, Settings
from actors.operations import Canvas


class Vector(Media):
    name, samples, axes, dimensions = "vector", "features", "a vector", 0

    def open(self, cell: Cell, settings: Settings) -> tuple[RawArray, Canvas]:
        return RawArray(np.asarray(cell.value)), Canvas()
