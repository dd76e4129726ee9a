"""A box around each object, as x₀, y₀, x₁, y₁. The boxes decide which objects a sample keeps."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from actors.blocks import Cell
from actors.blocks.failures import BadRecipe, BadSample
from actors.kinds.base import Settings
from actors.kinds.objects import KeepMask, Objects, PerObject
from actors.operations import Canvas, Sides
from actors.operations.mappings import Axes, Mapping

NOTES = pa.struct([("height", pa.int64()), ("width", pa.int64()), ("relative", pa.bool_())])
"""The image's size as annotated, or zeros, and whether the boxes count in shares of it."""
LEAST_SIDE = 1e-3
"""A box with a smaller side, in pixels, only touches the image, and is dropped."""

_STEPS = np.linspace(0, 1, 9)
_OUTLINE = np.array([(y, x) for y in _STEPS for x in _STEPS if {x, y} & {0, 1}])
"""Points around a box, in shares of its sides: a warp may bend the edges between the corners."""


@dataclass(frozen=True)
class Boxes(PerObject):
    name, dtype, each, opens_late = "boxes", np.float32, (4,), False

    category_ids: tuple[int | str, ...] | None = None
    """The file's own id for each class, if it has any."""

    def open(self, cell: Cell, canvas: Canvas, settings: Settings) -> "Corners":
        notes, units = cell.notes or {}, (1, 1)
        _check_size(notes.get("height"), notes.get("width"), canvas, settings.exif)
        if notes.get("relative"):
            units = canvas.width, canvas.height
        corners = self.checked(cell.value, None, BadSample) * np.array(units * 2, float)
        if not np.isfinite(corners).all():
            raise BadSample("one of its boxes has a coordinate that is not a finite number")
        boxes = Corners(self, corners, KeepMask(len(corners), units))
        boxes.clip(canvas.sides)
        return boxes


def _check_size(height: int | None, width: int | None, canvas: Canvas, exif: bool) -> None:
    if not height or not width or (height, width) == canvas.sides:
        return
    cause = "It may have been resized since it was annotated"
    if (width, height) == canvas.sides:
        cause = "If they ignore its EXIF rotation, pass exif=False to the recipe"
        if not exif:
            cause = "If they follow its EXIF rotation, leave exif=False out"
    raise BadSample(
        f"it is {canvas.width}×{canvas.height} pixels, but its annotations are for "
        f"{width}×{height}. {cause}"
    )


class Corners(Objects):
    def follow(self, mapping: Mapping) -> None:
        if isinstance(mapping, Axes):
            y, x = mapping
            self.values = self.values * ((x.scale, y.scale) * 2) + (x.shift, y.shift) * 2
            if x.scale < 0 or y.scale < 0:
                self.values = np.sort(self.values.reshape(-1, 2, 2), 1).reshape(-1, 4)
        else:
            starts, ends = self.values[:, 1::-1], self.values[:, :1:-1]  # as (y, x)
            outlines = starts[:, None] + _OUTLINE * (ends - starts)[:, None]
            outlines = mapping.points(outlines.reshape(-1, 2)).reshape(outlines.shape)
            self.values = np.concatenate([outlines.min(1)[:, ::-1], outlines.max(1)[:, ::-1]], 1)
        self.clip(mapping.sides)

    def clip(self, sides: Sides) -> None:
        """Clips the boxes to the image, and drops objects of which no area is left."""
        self.values = np.minimum(np.maximum(self.values, 0.0), sides[::-1] * 2)
        wide = self.values[:, 2:] - self.values[:, :2] > LEAST_SIDE
        self.keep_mask.kept &= wide[:, 0] & wide[:, 1]

    def assign(self, value: Any, sides: Sides) -> None:
        self.values = self.kind.checked(value, None, BadRecipe).astype(float)
        self.keep_mask.kept = np.ones(len(self.values), bool)
        self.clip(sides)

    def join(self, other: Self) -> None:
        super().join(other)
        self.keep_mask.kept = np.concatenate([self.keep_mask.kept, other.keep_mask.kept])
