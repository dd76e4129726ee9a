"""A class for each voxel, as D,H,W,1."""

from typing import Any

import numpy as np

from actors.blocks import Cell
from actors.kinds.base import ArrayLibrary, Settings
from actors.kinds.label_map import Indices, LabelMap
from actors.operations import Canvas, Sides

_PARTS_PER_CLASS = 2


class VoxelIndices(Indices):
    def __init__(
        self, voxels: np.ndarray, sides: Sides, boxes: list[int], start: list[int] | None = None
    ) -> None:
        super().__init__(voxels, sides, 0, start)
        self.boxes = np.array(boxes, np.int64).reshape(-1, 7)
        """The boxes of each class's largest connected parts: class, three starts, three ends."""


class VolumeLabels(LabelMap):
    name = "volume labels"

    def open(self, cell: Cell, canvas: Canvas, settings: Settings) -> VoxelIndices:
        notes = cell.notes or {"start": None, "boxes": foreground_boxes(np.asarray(cell.value))}
        return VoxelIndices(np.asarray(cell.value), canvas.sides, notes["boxes"], notes["start"])

    def finish(self, values: Any, real: int, settings: Settings, library: ArrayLibrary) -> Any:
        arranged = np.moveaxis(values, -1, settings.channel_axis)
        return super().finish(arranged, real, settings, library)


def foreground_boxes(labels: np.ndarray) -> list[int]:
    from scipy import ndimage

    labels, numbers = labels[..., 0].astype(np.uint8), []
    for label, around in enumerate(ndimage.find_objects(labels), 1):
        if around is not None:
            parts = ndimage.find_objects(ndimage.label(labels[around] == label)[0])
            ends = np.array([[(axis.start, axis.stop) for axis in part] for part in parts])
            volumes = np.diff(ends).prod((1, 2))
            for box in ends[np.argsort(-volumes, kind="stable")[:_PARTS_PER_CLASS]]:
                numbers += [label, *(box.T + np.array([axis.start for axis in around])).ravel()]
    return numbers
