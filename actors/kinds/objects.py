"""What the fields of detection share: a value for each object, of which a sample has any number."""

from typing import Any, ClassVar, Self

import numpy as np

from actors.blocks import Cell
from actors.blocks.failures import BadRecipe, BadSample, RowFailure
from actors.kinds.base import ArrayLibrary, Attached, FieldRows, Settings
from actors.operations import Canvas, Sides
from actors.operations.mappings import Mapping

BOXES, BOX_LABELS, CROWD, MASKS, KEYPOINTS = "boxes", "box_labels", "crowd", "masks", "keypoints"


class KeepMask:
    """Says which of a sample's objects are kept.

    All its fields share one, so they drop the same objects.
    """

    def __init__(self, count: int, units: tuple[int, int] = (1, 1)) -> None:
        self.kept = np.ones(count, bool)
        self.units = units
        """How many pixels make one unit of the file's x and y."""


class Objects:
    """A follower with a row of `values` for each object, also for those that were dropped."""

    def __init__(self, kind: "PerObject", values: np.ndarray, keep_mask: KeepMask) -> None:
        self.kind, self.values, self.keep_mask = kind, values, keep_mask

    def follow(self, mapping: Mapping) -> None:
        pass

    def array(self) -> np.ndarray:
        return self.values[self.keep_mask.kept].astype(self.kind.dtype, copy=False)

    def assign(self, value: Any, sides: Sides) -> None:
        self.values = self.kind.checked(value, len(self.keep_mask.kept), BadRecipe)

    def join(self, other: Self) -> None:
        """Takes over the objects of another image on the same canvas."""
        self.values = np.concatenate([self.values, other.values])


class PerObject(Attached):
    """A field with a value for each object.

    A batch holds a list with an array for each row or, with `max_boxes`, one padded array.
    """

    opens_late = True
    dtype: ClassVar[type]
    each: ClassVar[tuple[int | str, ...]] = ()
    """The shape of one object's value. A letter stands for any length."""
    filler: ClassVar[int] = 0

    def open(self, cell: Cell, canvas: Canvas, settings: Settings) -> Objects:
        keep_mask = keep_mask_of(canvas)
        return Objects(self, self.checked(cell.value, len(keep_mask.kept), BadSample), keep_mask)

    def checked(self, value: Any, count: int | None, failure: type[RowFailure]) -> np.ndarray:
        values = np.asarray(value)
        wanted = "n" if count is None else count, *self.each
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

    def collate(self, rows: FieldRows) -> Any:
        return [row.stack()[0] for row in rows.split()]

    def pad(self, values: Any, missing: int) -> Any:
        return values + [values[0][:0]] * missing

    def finish(self, values: Any, real: int, settings: Settings, library: ArrayLibrary) -> Any:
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


def keep_mask_of(canvas: Canvas) -> KeepMask:
    """Returns the sample's keep mask, which is empty if it has no boxes."""
    boxes = canvas.followers.get(BOXES)
    return boxes.keep_mask if isinstance(boxes, Objects) else KeepMask(0)
