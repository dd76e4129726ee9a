"""How geometry moves coordinates: each axis for itself, or by a warp of the plane.

A mapping says which source pixel each resulting pixel is nearest to, and where `points` go.
Points are rows in the order of the array's axes, with pixel corners at whole numbers.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import ClassVar, Literal, NamedTuple

import cv2
import numpy as np
import PIL
from PIL import Image

from actors.blocks.failures import BadSample

Kernel = Literal["nearest", "nearest-exact", "bilinear", "bicubic"]
Border = Literal["constant", "edge", "reflect", "symmetric"]
Sides = tuple[int, ...]
"""The height and the width, which for a volume come after the depth."""
Taps = range | np.ndarray
"""For each resulting pixel along an axis, its source pixel or `OUTSIDE`."""

OUTSIDE = -1
MOST_WARPED_SIDE = 32766
_INVERSION_STEPS = 8
_PILLOW_MAY_START_DOWN = int(PIL.__version__.split(".")[0]) >= 13


class Axis(NamedTuple):
    """The mapping of one axis, under which a coordinate x becomes scale * x + shift."""

    taps: Taps
    scale: float = 1
    shift: float = 0

    @classmethod
    def window(cls, side: int, start: int, length: int, border: Border = "constant") -> "Axis":
        """Returns the mapping to a part of the axis, which may reach beyond it."""
        inside = range(max(start, 0), min(start + length, side))
        if len(inside) == length:
            return cls(inside, 1, -start)
        if border == "constant":
            taps = np.arange(start, start + length)
            return cls(np.where((taps >= 0) & (taps < side), taps, OUTSIDE), 1, -start)
        lacking = inside.start - start, start + length - inside.stop
        return cls(np.pad(inside, lacking, border), 1, -start)

    @classmethod
    def whole(cls, side: int, mirrored: bool = False) -> "Axis":
        return cls(range(side)[::-1], -1, side) if mirrored else cls(range(side))


class Axes(tuple[Axis, ...]):
    @property
    def sides(self) -> Sides:
        return tuple(len(axis.taps) for axis in self)

    @property
    def mirrors(self) -> bool:
        """Whether left and right change places."""
        return sum(axis.scale < 0 for axis in self) % 2 == 1

    def points(self, points: np.ndarray) -> np.ndarray:
        return np.asarray(points * [a.scale for a in self] + [a.shift for a in self])


class Filter(NamedTuple):
    """For each place along an axis, a row of source places and a row of their weights."""

    sources: np.ndarray
    weights: np.ndarray

    @classmethod
    def cubic(cls, before: int, after: int) -> "Filter":
        """Resizes with a = -0.75, and repeats the edges."""
        places = ((np.arange(after) + 0.5) * before / after - 0.5)[:, None]
        sources = np.floor(places).astype(np.int64) + np.arange(-1, 3)
        x = np.abs(sources - places)
        weights = np.where(x <= 1, (1.25 * x - 2.25) * x * x + 1, -0.75 * (x - 1) * (x - 2) ** 2)
        return cls(sources.clip(0, before - 1), weights)

    @classmethod
    def gaussian(cls, side: int, taps: int, sigma: float) -> "Filter":
        """Smooths over an odd number of taps, and mirrors the edges."""
        padded = np.pad(np.arange(side), taps // 2, "reflect")
        sources = np.lib.stride_tricks.sliding_window_view(padded, taps)
        return cls(sources, np.broadcast_to(cv2.getGaussianKernel(taps, sigma).T, sources.shape))

    def along(self, axis: int, values: np.ndarray) -> np.ndarray:
        """Applies the filter in float32, tap by tap, so that every processor rounds alike."""
        shape = (-1,) + (1,) * (values.ndim - 1 - axis)
        total = np.float32(0)
        for sources, weights in zip(self.sources.T, self.weights.T.astype(np.float32), strict=True):
            total = total + values.take(sources, axis) * weights.reshape(shape)
        return np.asarray(total)


@dataclass
class Linear:
    matrix: np.ndarray
    """The 2×3 matrix from the result's (x, y, 1) to the source. Pixel centres are whole."""
    sides: Sides
    mirrors_borders: ClassVar[bool] = False

    @property
    def mirrors(self) -> bool:
        return bool(np.linalg.det(self.matrix[:, : len(self.matrix)]) < 0)

    @cached_property
    def sources(self) -> np.ndarray:
        """Each resulting pixel's (x, y) in the source, as float32 H,W,2."""
        return np.dstack(self._products())

    def _products(self) -> list[np.ndarray]:
        """Applies each row of the matrix. It rounds as the core does, on every processor."""
        x, y = _grid(*self.sides)
        return [a * x + b * y + c for a, b, c in self.matrix.astype(np.float32)]

    def points(self, points: np.ndarray) -> np.ndarray:
        forward = cv2.invertAffineTransform(self.matrix)
        return np.asarray((points[:, ::-1] - 0.5) @ forward[:, :2].T + forward[:, 2] + 0.5)[:, ::-1]


@dataclass
class Displaced:
    shifts: np.ndarray
    """A coarse grid of (x, y) in pixels, which is enlarged bicubically over the image."""
    sides: Sides
    mirrors_borders: ClassVar[bool] = True
    mirrors: ClassVar[bool] = False

    @cached_property
    def sources(self) -> np.ndarray:
        shifts = self.shifts
        for axis in (1, 0) if shifts.shape[:2] != self.sides else ():
            shifts = Filter.cubic(shifts.shape[axis], self.sides[axis]).along(axis, shifts)
        x, y = _grid(*self.sides)
        return np.dstack([x + shifts[..., 0], y + shifts[..., 1]]).astype(np.float32, copy=False)

    def points(self, points: np.ndarray) -> np.ndarray:
        """Finds where points go. It iterates, since the shifts lead from result to source."""
        moved = points
        for _ in range(_INVERSION_STEPS):
            pixels = np.clip(moved.astype(int), 0, np.array(self.sides) - 1)
            moved = points - (self.sources[*pixels.T][:, ::-1] - pixels)
        return moved


Mapping = Axes | Linear | Displaced


def as_slice(span: range) -> slice:
    return slice(span.start, None if span.stop < 0 else span.stop, span.step)


def as_array(taps: Taps) -> np.ndarray:
    return np.arange(taps.start, taps.stop, taps.step) if isinstance(taps, range) else taps


def chosen_taps(taps: Taps, choice: Taps) -> Taps:
    """Returns the taps that result from applying `taps` and then `choice`."""
    if isinstance(choice, range):
        return taps[as_slice(choice)]
    return np.where(choice == OUTSIDE, OUTSIDE, as_array(taps)[choice])


@lru_cache(maxsize=1024)
def nearest_taps(before: int, after: int, kernel: Kernel) -> np.ndarray:
    """Returns each resulting pixel's nearest source pixel along one axis.

    For a smooth kernel, these are Pillow's nearest neighbours.
    """
    if kernel == "nearest-exact":
        return (2 * np.arange(after) + 1) * before // (2 * after)
    # Asked of the libraries themselves, whose rounding differs from any formula's at ties.
    line = np.arange(before, dtype=np.int32)[None]
    if kernel == "nearest":
        return cv2.resize(line, (after, 1), interpolation=cv2.INTER_NEAREST)[0]
    return np.asarray(Image.fromarray(line).resize((after, 1), Image.Resampling.NEAREST))[0]


def pillow_starts_down(before: Sides, after: Sides) -> bool | None:
    """Whether Pillow resizes the height first, or None if that depends on its release."""
    if not _PILLOW_MAY_START_DOWN:
        return None if before[0] > 100 * before[1] else False
    return before[0] - after[0] > max(0, 2 * (before[1] - after[1]))


def check_warpable(*sides: int) -> None:
    if max(sides) > MOST_WARPED_SIDE:
        raise BadSample(
            f"only sides of up to {MOST_WARPED_SIDE:,} pixels can be rotated or deformed"
        )


def _grid(height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    check_warpable(height, width)
    return np.arange(width, dtype=np.float32), np.arange(height, dtype=np.float32)[:, None]
