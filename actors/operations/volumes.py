"""Operations on a D,H,W,C volume."""

from dataclasses import dataclass

import numpy as np

from actors.operations.base import Geometry, Operation
from actors.operations.mappings import Axes, Axis, Sides, nearest_taps


@dataclass(slots=True)
class Window(Geometry):
    """A crop, with zeros where it reaches beyond the volume."""

    start: Sides
    sides: Sides

    def sides_after(self, sides: Sides) -> Sides:
        return self.sides

    def mapping(self, sides: Sides) -> Axes:
        return Axes(map(Axis.window, sides, self.start, self.sides))

    def overlap(self, volume: tuple[int, ...]) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
        """Returns the slices that it shares with a volume: in the volume, and in the window."""
        spans = [
            (max(start, 0), min(start + side, whole), start)
            for start, side, whole in zip(self.start, self.sides, volume, strict=False)
        ]
        return (
            tuple(slice(low, high) for low, high, _ in spans),
            tuple(slice(low - start, high - start) for low, high, start in spans),
        )


@dataclass(slots=True)
class Zoom(Geometry):
    """Enlarges a centred part to the whole: cubic with a = -0.75."""

    part: Sides

    def mapping(self, sides: Sides) -> Axes:
        def axis(whole: int, part: int) -> Axis:
            start, scale = (whole - part) // 2, whole / part
            return Axis(start + nearest_taps(part, whole, "nearest-exact"), scale, -start * scale)

        return Axes(map(axis, sides, self.part))


@dataclass(slots=True)
class Mirror(Geometry):
    axis: int

    def mapping(self, sides: Sides) -> Axes:
        return Axes(Axis.whole(side, axis == self.axis) for axis, side in enumerate(sides))


@dataclass(slots=True)
class Noise(Operation):
    sigma: float
    generator: np.random.Generator


@dataclass(slots=True)
class Smooth(Operation):
    """A Gaussian blur over ceil(3 * sigma) voxels each way, mirrored about the outermost ones."""

    sigma: float
    planar: bool


@dataclass(slots=True)
class Intensity(Operation):
    """Turns x into brightness * (0.5 + contrast * (x - 0.5))."""

    brightness: float
    contrast: float
