"""Transforms that turn, shear, shift and scale."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from actors import operations as op
from actors.operations import Canvas, Operation
from ingest import arguments
from ingest.errors import ConfigError
from ingest.transforms.base import GeometryTransform
from ingest.transforms.geometry.basic import Fill, colour_of, kernel_of
from ingest.transforms.rng import Rng

Pair = tuple[float, float]


def affine(matrix: np.ndarray, sides: op.Sides, kernel: op.Kernel, fill: op.Colour) -> op.Affine:
    kind = op.BicubicAffine if kernel == "bicubic" else op.Affine
    return kind(matrix, sides[0], sides[1], kernel != "nearest", fill)


class Warping(GeometryTransform):
    @property
    def is_random(self) -> bool:
        return True

    @property
    def keeps_size(self) -> bool:
        return True

    def __init__(self, interpolation: Any, fill: Fill | None) -> None:
        kernels = "nearest", "bilinear", "bicubic"
        self.interpolation = arguments.choice("interpolation", kernel_of(interpolation), kernels)
        self.fill = colour_of(fill)

    def _warp(
        self,
        canvas: Canvas,
        clockwise: float = 0,
        shift: Pair = (0, 0),
        scale: float = 1,
        shear: Pair = (0, 0),
        center: Pair | None = None,
        expand: bool = False,
    ) -> op.Affine:
        """Shears, scales and turns about `center`, which counts from the corner, then shifts."""
        cos = math.cos(math.radians(clockwise))
        sin = math.sin(math.radians(clockwise))
        along_x, along_y = (math.tan(math.radians(angle)) for angle in shear)
        unshear = np.array([[1 + along_x * along_y, along_x], [along_y, 1]])
        back = unshear @ np.array([[cos, sin], [-sin, cos]]) / scale
        size = np.array([canvas.width, canvas.height])
        fixed = (size / 2 if center is None else np.array(center)) - 0.5
        target = fixed + shift
        if expand:
            # As in Pillow, the frame grows evenly on all sides, wherever the centre of turning is.
            middle = fixed + 0.5 + back @ (size / 2 - 0.5 - fixed)
            reach = np.abs(back) @ size / 2
            grown = np.ceil(middle + reach - 1e-4) - np.floor(middle - reach + 1e-4)
            if center is None and not clockwise % 90:
                grown = np.round(2 * reach)
            target, size = fixed + (grown - size) / 2, grown
        matrix = np.column_stack([back, fixed - back @ target])
        return affine(matrix, (int(size[1]), int(size[0])), self.interpolation, self.fill)


class RandomRotation(Warping):
    """Turns the image anticlockwise.

    Args:
        degrees: A range of angles, or a number a for (-a, a).
        interpolation: "nearest", "bilinear" or "bicubic".
        expand: Whether the result grows to keep the corners.
        center: The point (x, y) that stays in place. The default is the image's centre.
        fill: The colour of new pixels, as one byte or one for each channel.

    >>> sample = {"image": np.dstack([np.uint8([[1, 2], [3, 4]])] * 3), "index": 0}
    >>> ingest.Recipe([T.RandomRotation((90, 90))])(sample)["image"][0].tolist()
    [[2, 4], [1, 3]]
    """

    def __init__(
        self,
        degrees: float | Sequence[float],
        interpolation: Any = "nearest",
        expand: bool = False,
        center: Sequence[float] | None = None,
        fill: Fill = 0,
    ) -> None:
        self.degrees = _angles("degrees", degrees)
        self.expand = arguments.flag("expand", expand)
        self.center = pair("center", center)
        super().__init__(interpolation, fill)

    @property
    def keeps_size(self) -> bool:
        return not self.expand

    @property
    def is_random(self) -> bool:
        return self.degrees[0] < self.degrees[1]

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        degrees = rng.uniform(*self.degrees)
        if self.expand or self.center or self.interpolation == "bicubic":
            yield self._warp(canvas, -degrees, center=self.center, expand=self.expand)
        else:
            yield op.Rotate(degrees, self.interpolation == "bilinear", self.fill)


class RandomAffine(Warping):
    """Turns the image clockwise, and shifts, scales and shears it.

    Args:
        degrees: A range of angles, or a number a for (-a, a).
        translate: The largest shift, as shares of (width, height).
        scale: The least and the most factor.
        shear: Angles along x, given like `degrees`, or four numbers for the ranges along x and y.
        interpolation: "nearest", "bilinear" or "bicubic".
        fill: The colour of new pixels, as one byte or one for each channel.
        center: The point (x, y) that stays in place. The default is the image's centre.

    >>> steps = [T.CenterCrop(64), T.RandomAffine(10, translate=(0.1, 0.1), scale=(0.9, 1.1))]
    >>> ingest.Recipe(steps)(source[0])["image"].shape
    (3, 64, 64)
    """

    def __init__(
        self,
        degrees: float | Sequence[float],
        translate: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
        shear: float | Sequence[float] | None = None,
        interpolation: Any = "nearest",
        fill: Fill = 0,
        center: Sequence[float] | None = None,
    ) -> None:
        self.degrees = _angles("degrees", degrees)
        self.translate = pair("translate", translate, 0, 1) or (0, 0)
        self.scale = arguments.interval("scale", (1, 1) if scale is None else scale, 1e-6)
        ranges: tuple[Any, Any] = shear or 0, 0
        if isinstance(shear, Sequence) and len(shear) == 4:
            ranges = shear[:2], shear[2:]
        self.shear = [_angles("shear", angles) for angles in ranges]
        self.center = pair("center", center)
        super().__init__(interpolation, fill)

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        across, down = self.translate[0] * canvas.width, self.translate[1] * canvas.height
        yield self._warp(
            canvas,
            rng.uniform(*self.degrees),
            (round(rng.uniform(-across, across)), round(rng.uniform(-down, down))),
            rng.uniform(*self.scale),
            (rng.uniform(*self.shear[0]), rng.uniform(*self.shear[1])),
            self.center,
        )


def _angles(name: str, degrees: float | Sequence[float]) -> tuple[float, float]:
    if not isinstance(degrees, Sequence):
        degrees = -arguments.number(name, degrees, 0), degrees
    return arguments.interval(name, degrees)


def pair(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> Pair | None:
    if value is None:
        return None
    if not isinstance(value, Sequence) or len(value) != 2:
        raise ConfigError(f"{name} must be a pair (x, y), not {value!r}")
    return arguments.number(name, value[0], low, high), arguments.number(name, value[1], low, high)
