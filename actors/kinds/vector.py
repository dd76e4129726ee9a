"""A model's features of an image, in the image's place."""

import numpy as np

from actors.blocks import Cell
from actors.kinds.base import Decoded, Leading, Settings
from actors.operations import Canvas


class Vector(Leading):
    name, samples, axes, dimensions = "vector", "features", "a vector", 0

    def open(self, cell: Cell, settings: Settings) -> tuple[Decoded, Canvas]:
        return Decoded(np.asarray(cell.value)), Canvas()
