"""Operations of the rarer transforms of torchvision and timm."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from actors.operations.base import Geometry, Operation
from actors.operations.geometry import Colour
from actors.operations.mappings import Displaced, Linear, Sides


class Projective(Linear):
    """A mapping by a 3×3 matrix."""

    @cached_property
    def sources(self) -> np.ndarray:
        x, y, depth = self._products()
        with np.errstate(all="ignore"):  # on the horizon
            return np.nan_to_num(np.dstack([x / depth, y / depth]), False, 0, 0, 0)

    def points(self, points: np.ndarray) -> np.ndarray:
        centred = np.column_stack([points[:, ::-1] - 0.5, np.ones(len(points))])
        moved = centred @ np.linalg.inv(self.matrix).T
        return np.asarray(moved[:, 1::-1] / moved[:, 2:] + 0.5)


class Shifted(Displaced):
    mirrors_borders = False


@dataclass(slots=True)
class Perspective(Geometry):
    matrix: np.ndarray
    """The 3×3 matrix from the result's (x, y, 1) to the source. Pixel centres are whole."""
    bilinear: bool
    fill: Colour = (0,)

    def mapping(self, sides: Sides) -> Projective:
        return Projective(self.matrix, sides)


@dataclass(slots=True)
class Displace(Geometry):
    shifts: np.ndarray
    """For each pixel, the way to its source as (x, y), in float32 H,W,2."""
    bilinear: bool
    fill: Colour = (0,)

    def mapping(self, sides: Sides) -> Shifted:
        return Shifted(self.shifts, sides)


@dataclass(slots=True)
class LiftShadows(Operation):
    """Adds up to 128 to the values below 128."""

    amount: int


@dataclass(slots=True)
class Permute(Operation):
    """Reorders the channels of RGB. Grey stays as it is."""

    order: tuple[int, ...]


@dataclass(slots=True)
class Rgb(Operation):
    """Repeats a lone channel."""


@dataclass(slots=True)
class PixelNoise(Operation):
    """Adds normal noise, on the scale of 0 to 1."""

    mean: float
    sigma: float
    clip: bool
    key: int

    def values(self, shape: Sides) -> np.ndarray:
        normal = np.random.default_rng(self.key).standard_normal(shape, np.float32)
        return normal * np.float32(self.sigma) + np.float32(self.mean)

    def levels(self, shape: Sides) -> np.ndarray:
        return (self.values(shape) * 255).astype(np.int16)


@dataclass(slots=True)
class Recompress(Operation):
    """Compresses as a JPEG, and decodes again."""

    quality: int


@dataclass(slots=True)
class WeightedSum(Operation):
    """The weighted sum of what several chains make of the image."""

    weights: Sequence[float]
    chains: Sequence[Sequence[Operation]]
