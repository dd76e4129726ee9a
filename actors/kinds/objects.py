"""What the fields of detection share: a value for each object, of which a sample has any number."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np

from actors.blocks import Cell
from actors.failures import BadRecipe, BadSample, RowFailure
from actors.kinds.base import Following, Library, Settings
from actors.operations import Canvas, Sides
from actors.operations.mappings import Mapping

BOXES, BOX_LABELS, CROWD, MASKS, KEYPOINTS = "boxes", "box_labels", "crowd", "masks", "keypoints"


class Roll:
    """Which of a sample's objects are left. All its fields share one, so objects leave together."""

    def __init__(self, count: int, units: tuple[int, int] = (1, 1)) -> None:
        self.kept = np.ones(count, bool)
        self.units = units
        """Pixels in one unit of the file's x and y."""


class Objects:
    """A follower with a row of `values` for each object, also for those that have left."""

    def __init__(self, kind: "PerObject", values: np.ndarray, roll: Roll) -> None:
        self.kind, self.values, self.roll = kind, values, roll

    def follow(self, mapping: Mapping) -> None:
        pass

    def array(self) -> np.ndarray:
        return self.values[self.roll.kept].astype(self.kind.dtype, copy=False)

    def assign(self, value: Any, sides: Sides) -> None:
        self.values = self.kind.checked(value, len(self.roll.kept), BadRecipe)

    def join(self, other: Self) -> None:
        """Takes over the objects of another image on the same canvas."""
        self.values = np.concatenate([self.values, other.values])


class PerObject(Following):
    """A batch holds a list with an array for each row, or with `max_boxes` one padded array."""

    is_listed, opens_late = True, True
    dtype: ClassVar[type]
    each: ClassVar[tuple[int | str, ...]] = ()
    """The shape of one object's value. A letter stands for any length."""
    filler: ClassVar[int] = 0

    def open(self, cell: Cell, canvas: Canvas, settings: Settings) -> Objects:
        roll = roll_of(canvas)
        return Objects(self, self.checked(cell.value, len(roll.kept), BadSample), roll)

    def checked(self, value: Any, count: int | None, failure: type[RowFailure]) -> np.ndarray:
        values, wanted = np.asarray(value), ("n" if count is None else count, *self.each)
        if values.shape == (0,):
            values = values.reshape(0, *(0 if isinstance(n, str) else n for n in self.each))
        fits = values.ndim == len(wanted) and all(
            isinstance(n, str) or n == found for n, found in zip(wanted, values.shape, strict=True)
        )
        if not fits or values.dtype.kind not in "biuf":
            raise failure(
                f"its {self.name} must be numbers of the shape [{', '.join(map(str, wanted))}], "
                f"a row for each box, not {values.dtype} {list(values.shape)}"
            )
        return values

    def collate(self, take: Callable[[bool], Any]) -> Any:
        return take(False)

    def pad(self, values: Any, missing: int) -> Any:
        return values + [values[0][:0]] * missing

    def finish(self, values: Any, real: int, settings: Settings, library: Library) -> Any:
        if settings.max_boxes is None:
            return [np.array(row) for row in values]
        shape = len(values), settings.max_boxes, *np.max([row.shape for row in values], 0)[1:]
        padded = np.full(shape, self.filler, self.dtype)
        for place, row in zip(padded, values, strict=True):
            if len(row):
                place[: len(row)] = row
        return padded

    def fixed_shape(self, example: Sides, sides: list[int | None]) -> list[int | None]:
        return [*example]


class BoxLabels(PerObject):
    name, dtype, filler = "box labels", np.int64, -1


class Crowd(PerObject):
    name, dtype = "crowd flags", np.bool_


def roll_of(canvas: Canvas) -> Roll:
    """An empty one if the sample has no boxes."""
    boxes = canvas.followers.get(BOXES)
    return boxes.roll if isinstance(boxes, Objects) else Roll(0)
