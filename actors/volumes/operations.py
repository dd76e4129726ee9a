"""Concrete operations on a volume and its labels."""

from dataclasses import dataclass

import numpy as np

from actors.operations import Canvas, Operation

Sides = tuple[int, int, int]
"""Depth, height, width."""


@dataclass(slots=True, kw_only=True)
class VolumeCanvas(Canvas):
    depth: int
    boxes: np.ndarray
    """Of the largest connected parts of each class: class, three starts, three ends."""
    planar: bool = False
    """Whether the slices are images of their own, which no operation may mix."""

    @classmethod
    def of(cls, sides: Sides, boxes: object = ()) -> "VolumeCanvas":
        depth, height, width = sides
        return cls(height, width, depth=depth, boxes=np.array(boxes, np.int64).reshape(-1, 7))

    @property
    def sides(self) -> Sides:
        return self.depth, self.height, self.width


@dataclass(slots=True)
class Window(Operation):
    """A crop, with zeros where it reaches beyond the volume."""

    start: Sides
    sides: Sides

    def reshape(self, canvas: Canvas) -> None:
        assert isinstance(canvas, VolumeCanvas)
        canvas.depth, canvas.height, canvas.width = self.sides

    def overlap(self, volume: tuple[int, ...]) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
        """What it shares with a volume of these sides: in the volume, and in the window."""
        spans = [
            (max(start, 0), min(start + side, whole), start)
            for start, side, whole in zip(self.start, self.sides, volume, strict=False)
        ]
        return (
            tuple(slice(low, high) for low, high, _ in spans),
            tuple(slice(low - start, high - start) for low, high, start in spans),
        )


@dataclass(slots=True)
class Zoom(Operation):
    """Enlarges a centred part to the whole: cubic with a = -0.75, and labels by nearest centre."""

    part: Sides


@dataclass(slots=True)
class Mirror(Operation):
    axis: int


@dataclass(slots=True)
class Noise(Operation):
    sigma: float
    generator: np.random.Generator


@dataclass(slots=True)
class Smooth(Operation):
    """Gaussian over ceil(3 * sigma) voxels each way, mirrored about the outermost ones."""

    sigma: float
    planar: bool


@dataclass(slots=True)
class Intensity(Operation):
    """brightness * (0.5 + contrast * (x - 0.5))."""

    brightness: float
    contrast: float
