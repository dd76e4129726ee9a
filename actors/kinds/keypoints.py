"""K points on each object, as x, y and visibility. A point that is absent is all zeros."""

from dataclasses import dataclass

import numpy as np

from actors.blocks import Cell
from actors.blocks.failures import BadRecipe, BadSample
from actors.kinds.base import Settings
from actors.kinds.objects import Objects, PerObject, keep_mask_of
from actors.operations import Canvas, Sides
from actors.operations.mappings import Mapping

_COCO_MIRRORED = (0, *(point + step for point in range(1, 17, 2) for step in (1, 0)))
"""COCO lists the nose, and then left and right in turn."""
_ROUNDING = 1e-3


@dataclass(frozen=True)
class Keypoints(PerObject):
    name, dtype, each = "keypoints", np.float32, ("K", 3)

    mirrored: tuple[int, ...] | None = None
    """Each point's counterpart on the other side. Without it, 17 points are taken for COCO's."""

    def open(self, cell: Cell, canvas: Canvas, settings: Settings) -> "Points":
        keep_mask = keep_mask_of(canvas)
        values = self.checked(cell.value, len(keep_mask.kept), BadSample)
        points = Points(self, values * np.array([*keep_mask.units, 1.0]), keep_mask)
        points.hide_outside(canvas.sides)
        return points

    def counterparts(self, count: int) -> list[int]:
        for order in (self.mirrored, _COCO_MIRRORED, (0,), ()):
            if order is not None and len(order) == count:
                return [*order]
        raise BadRecipe(
            f"a flip must swap left and right keypoints, but the data does not pair its {count}. "
            "Give flip_idx in YOLO's data.yaml, name them alike in all of COCO's categories, "
            "or leave the flip out"
        )


class Points(Objects):
    kind: Keypoints

    def follow(self, mapping: Mapping) -> None:
        order = self.kind.counterparts(self.values.shape[1]) if mapping.mirrors else slice(None)
        self.values = self.values[:, order].astype(float)
        places = self.values[..., 1::-1]
        places[...] = mapping.points(places.reshape(-1, 2)).reshape(places.shape)
        self.hide_outside(mapping.sides)

    def hide_outside(self, sides: Sides) -> None:
        places = self.values[..., 1::-1]
        inside = ((places > -_ROUNDING) & (places < np.add(sides, _ROUNDING))).all(-1)
        self.values[~(inside & (self.values[..., 2] > 0))] = 0
