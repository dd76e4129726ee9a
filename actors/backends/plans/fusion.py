"""Rewrites drawn operations as fewer and more general ones, so that more samples share a kernel.

An operation that is not named here reaches the back end as it is.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from actors import operations as op
from actors.backends.plans.columns import can_travel
from actors.operations import Sides
from actors.operations.mappings import nearest_taps

_FORWARD = (1, 1)


@dataclass(slots=True)
class Resample(op.Operation):
    """A crop, a resize, a second crop and flips in one pass. Each pair is (rows, columns)."""

    start: Sides
    before: Sides
    """The size of the window that is resized."""
    after: Sides
    kept: Sides
    """How many of the resized pixels are kept, going in `direction` from `first`."""
    first: Sides = (0, 0)
    direction: Sides = _FORWARD
    kernel: op.Kernel = "bilinear"
    antialias: bool = False
    half_pixel: bool = True

    @classmethod
    def window(cls, start: Sides, sides: Sides) -> "Resample":
        return cls(start, sides, sides, sides)


@dataclass(slots=True)
class Pick(op.Operation):
    """Copies the pixels that each axis's taps name, or the fill where one is negative."""

    taps: np.ndarray
    """The taps of all axes, end to end."""
    sides: Sides
    fill: op.Colour = ()

    @classmethod
    def of(cls, taps: Sequence[Any], fill: op.Colour = ()) -> "Pick":
        return cls(np.concatenate(taps, dtype=np.int32), (*map(len, taps),), fill)

    def by_axis(self) -> list[np.ndarray]:
        return np.split(self.taps, np.cumsum(self.sides[:-1]))


@dataclass(slots=True)
class Blend(op.Operation):
    """A weighted sum of a value, its pixel's grey, the rounded mean grey and the channel's mean."""

    own: float
    grey: float = 0
    mean_grey: float = 0
    mean_channel: float = 0


@dataclass(slots=True)
class Hsv(op.Operation):
    turns: float = 0
    saturation: float = 1


@dataclass(slots=True)
class SetChannels(op.Operation):
    """Converts between grey and RGB."""

    channels: Literal[1, 3]


@dataclass(slots=True)
class Add(op.Operation):
    values: np.ndarray
    scale: float


@dataclass(slots=True)
class AddLevels(op.Operation):
    values: np.ndarray
    clip: bool


def _flip(flip: op.Flip, shape: Sides) -> Resample:
    sides = height, width = shape[:2]
    first, direction = ((0, width - 1), (1, -1)) if flip.horizontal else ((height - 1, 0), (-1, 1))
    return Resample((0, 0), sides, sides, sides, first, direction)


def _resize(resize: op.ResizeTo, shape: Sides) -> Resample | Pick:
    before = shape[:2]
    after = resize.height, resize.width
    kernel = resize.kernel
    if kernel.startswith("nearest"):
        return Pick.of([nearest_taps(*sides, kernel) for sides in zip(before, after, strict=True)])
    settings = kernel, resize.antialias, resize.half_pixel
    return Resample((0, 0), before, after, after, (0, 0), _FORWARD, *settings)


def _picked(operation: Any, shape: Sides, fill: op.Colour = ()) -> Pick:
    return Pick.of([axis.taps for axis in operation.mapping(shape[:-1])], fill)


def _noise(noise: op.Noise, shape: Sides) -> Add:
    # A device's generator would give other numbers, and so another sample than the cpu back end's.
    return Add(noise.generator.standard_normal(shape, np.float32), noise.sigma)


_LOWERINGS: dict[type[op.Operation], Callable[[Any, Sides], op.Operation]] = {
    op.Crop: lambda o, _: Resample.window((o.top, o.left), (o.height, o.width)),
    op.Flip: _flip,
    op.ResizeTo: _resize,
    op.PadBy: lambda o, shape: _picked(o, shape, o.fill if o.border == "constant" else ()),
    op.Rotate: lambda o, shape: o.as_affine(*shape[:2]),
    op.Brightness: lambda o, _: Blend(o.factor),
    op.Saturation: lambda o, _: Blend(o.factor, grey=1 - o.factor),
    op.Contrast: lambda o, _: Blend(o.factor, mean_grey=1 - o.factor),
    op.ChannelContrast: lambda o, _: Blend(o.factor, mean_channel=1 - o.factor),
    op.Grey: lambda o, shape: (
        Blend(0, grey=1) if o.channels == shape[2] else SetChannels(o.channels)
    ),
    op.Hue: lambda o, _: Hsv(turns=o.turns),
    op.HsvSaturation: lambda o, _: Hsv(saturation=o.factor),
    op.Rgb: lambda o, shape: (
        SetChannels(3) if shape[2] == 1 else Resample.window((0, 0), shape[:2])
    ),
    op.PixelNoise: lambda o, shape: AddLevels(o.levels(shape), o.clip),
    op.Window: lambda o, shape: _picked(o, shape, (0,)),
    op.Mirror: _picked,
    op.Noise: _noise,
}


def can_lower(operation: op.Operation) -> bool:
    return type(operation) in _LOWERINGS or can_travel(operation)


def lower(operations: Sequence[op.Operation], shape: Sides) -> tuple[list[Any], tuple[int, int]]:
    """Rewrites the operations for an array of this shape.

    Returns: The new operations, which for an image begin with a `Resample`, and the largest height
    and width of any of their results.
    """
    sides, channels = shape[:-1], shape[-1]
    lowered: list[Any] = [Resample.window((0, 0), sides)] if len(sides) == 2 else []
    results = [sides]
    for operation in operations:
        rewrite = _LOWERINGS.get(type(operation))
        step = rewrite(operation, (*sides, channels)) if rewrite else operation
        if type(operation) is op.Grey:
            channels = operation.channels
        elif type(operation) is op.Rgb:
            channels = 3
        if isinstance(operation, op.Geometry):
            sides = operation.sides_after(sides)
        if lowered and (both := _joined(lowered[-1], step)):
            lowered[-1], results[-1] = both, sides
        else:
            lowered.append(step)
            results.append(sides)
    return lowered, (max(math.prod(r[:-1]) for r in results), max(r[-1] for r in results))


def _joined(a: op.Operation, b: op.Operation) -> op.Operation | None:
    """Returns one operation that equals `a` followed by `b`, or None if there is none.

    It may change and return either of them.
    """
    if type(a) is Pick and type(b) is Pick and not b.fill:
        return Pick.of([*map(np.take, a.by_axis(), b.by_axis())], a.fill)
    if type(a) is not Resample or type(b) is not Resample:
        return None
    if a.before == a.after and a.direction == _FORWARD:
        b.start = (*map(sum, zip(a.start, a.first, b.start, strict=True)),)
        # A resize that happens to change nothing still runs with the others of its kind.
        if b.before == b.after and (a.kernel != "bilinear" or a.antialias):
            b.kernel, b.antialias, b.half_pixel = a.kernel, a.antialias, a.half_pixel
        return b
    if b.before != b.after:
        return None
    a.first = tuple(a.first[i] + a.direction[i] * (b.start[i] + b.first[i]) for i in (0, 1))
    a.direction, a.kept = tuple(a.direction[i] * b.direction[i] for i in (0, 1)), b.kept
    return a
