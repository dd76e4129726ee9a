"""The fields that take a prediction back to the image as its file holds it."""

from typing import Any

import numpy as np

from actors.blocks import Cell
from actors.kinds.base import Attached, Settings
from actors.operations import Canvas, Sides
from actors.operations.mappings import Mapping


class _Placement(Attached):
    is_stored = False

    def fixed_shape(self, example: Sides, sides: list[int | None]) -> list[int | None]:
        return [*example]


class OriginalSize(_Placement):
    """The image's height and width before any transform."""

    name = "original size"

    def open(self, cell: Cell, canvas: Canvas, settings: Settings) -> "_Constant":
        return _Constant(np.array(canvas.sides, np.int64))


class CropCorner(_Placement):
    """The top and left of a crop, which the transform that draws it fills in."""

    name = "crop corner"

    def open(self, cell: Cell, canvas: Canvas, settings: Settings) -> "_Constant":
        return _Constant(np.zeros(2, np.int64))


class ToOriginal(_Placement):
    """A 2×3 matrix, from (x, y, 1) in the result to (x, y) in the original."""

    name = "to original"

    def open(self, cell: Cell, canvas: Canvas, settings: Settings) -> "_Landmarks":
        return _Landmarks(canvas.sides)


class _Constant:
    def __init__(self, value: np.ndarray) -> None:
        self._value = value

    def follow(self, mapping: Mapping) -> None:
        pass

    def array(self) -> np.ndarray:
        return self._value

    def assign(self, value: Any, sides: Sides) -> None:
        pass


class _Landmarks:
    """Where three corners of the original have gone."""

    def __init__(self, sides: Sides) -> None:
        self._original = self._moved = np.array([(0, 0), (sides[0], 0), (0, sides[1])], float)
        self._sides = sides

    def follow(self, mapping: Mapping) -> None:
        self._moved, self._sides = mapping.points(self._moved), mapping.sides

    def array(self) -> np.ndarray:
        moved = np.column_stack([self._moved[:, ::-1], np.ones(3)])
        return np.linalg.solve(moved, self._original[:, ::-1]).T.astype(np.float32)

    def assign(self, value: Any, sides: Sides) -> None:
        """Follows a user's function. One that changes the size is taken to have resized."""
        self._moved, self._sides = self._moved * sides / self._sides, sides
