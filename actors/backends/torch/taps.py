"""Weighted sums along one axis, of which resizing, blurring and zooming are made.

Each product and each sum is rounded on its own and in a fixed order, and a tap of weight zero
changes nothing. So no sample depends on how many taps, or what sizes, the others need.
"""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch

from actors.backends.torch.device import Device
from actors.backends.torch.stacks import PackedImages, as_bytes

_REACH = {"bilinear": 1, "bicubic": 2}
_WEIGHT_STEPS = 2.0**30


class WeightedTaps(NamedTuple):
    """For each sample, output place and tap, the input place that it reads and its weight."""

    places: torch.Tensor
    weights: torch.Tensor
    counts: np.ndarray
    """How many of the taps each sample needs."""


def for_resizing(
    device: Device,
    kernel: str,
    *,
    start: np.ndarray,
    before: np.ndarray,
    after: np.ndarray,
    first: np.ndarray | int = 0,
    direction: np.ndarray | int = 1,
    lengths: np.ndarray,
    antialias: bool = False,
    half_pixel: bool = True,
) -> list[WeightedTaps]:
    """Returns the taps of a resize for each axis. The arrays have the shape (N, axes).

    The `before` pixels from `start` on become `after`. Of those, `lengths` are kept, going in
    `direction` from `first`.
    """
    scales, half = before / after, half_pixel / 2
    stretches = np.maximum(scales, 1) if antialias else np.ones_like(scales)
    counts = np.ceil(2 * _REACH[kernel] * stretches).astype(np.int64)
    table = np.array(np.broadcast_arrays(start, before - 1, scales, stretches, first, direction))
    offset, last, scale, stretch, origin, step = device.send(table)[..., None, None]
    steps = device.arange(lengths.max(), torch.float64)[:, None]
    centres = (origin + half + step * steps) * scale - half
    places = (centres - _REACH[kernel] * stretch).floor_() + 1
    places = places + device.arange(counts.max(), torch.float64)
    distances = (places - centres).abs_() / stretch
    if kernel == "bilinear":
        weights = (1 - distances).clamp_(min=0)
    else:
        weights = _cubic(distances, -0.5 if antialias else -0.75)
    inside = torch.minimum(places.clamp(min=0), last)
    if antialias:  # whole numbers add up exactly, in any order
        weights = weights.mul_(_WEIGHT_STEPS).round_() * (inside == places)
        weights = weights / weights.sum(-1, keepdim=True).clamp_(min=1)
    return _by_axis(inside + offset, weights, counts, lengths)


def _cubic(distances: torch.Tensor, a: float) -> torch.Tensor:
    near = ((a + 2) * distances - (a + 3)) * distances * distances + 1
    beyond = (2 - distances).clamp_(min=0)
    return torch.where(distances <= 1, near, a * (distances - 1) * beyond * beyond)


def for_blurring(
    device: Device, sigmas: np.ndarray, reaches: np.ndarray, sides: np.ndarray, *, mirrored: bool
) -> list[WeightedTaps]:
    """Returns the taps of a Gaussian blur for each axis.

    `reaches` and `sides` have the shape (N, axes). Unless `mirrored`, the outside is zero.
    """
    shifts = np.arange(2 * reaches.max() + 1) - reaches[..., None]
    bell = np.exp(-0.5 * np.square(shifts / sigmas[:, None, None])) * (shifts <= reaches[..., None])
    bell = np.rint(bell * _WEIGHT_STEPS)
    weights = device.send(bell / bell.sum(-1, keepdims=True), np.float32)[:, :, None]
    places = device.arange(sides.max())[:, None] + device.send(shifts)[:, :, None]
    inside = mirror(places, device.send(sides)[..., None, None])
    weights = weights.expand_as(places) if mirrored else weights * (inside == places)
    return _by_axis(inside, weights, 2 * reaches + 1, sides)


def mirror(places: torch.Tensor, sides: torch.Tensor) -> torch.Tensor:
    """Reflects positions about the outermost pixels, as often as it takes."""
    period = (2 * sides - 2).clamp_(min=1)
    places = places % period
    return torch.minimum(places, period - places)


def _by_axis(
    places: torch.Tensor, weights: torch.Tensor, counts: np.ndarray, lengths: np.ndarray
) -> list[WeightedTaps]:
    places, weights = places.long(), weights.float()
    most = zip(lengths.max(0).tolist(), counts.max(0).tolist(), strict=True)
    return [
        WeightedTaps(
            places[:, axis, :length, :count], weights[:, axis, :length, :count], counts[:, axis]
        )
        for axis, (length, count) in enumerate(most)
    ]


def down(images: PackedImages, taps: WeightedTaps) -> torch.Tensor:
    device = images.device
    span = int(images.sides[:, 1].max() * images.channels)
    if device.fused:
        spans = images.sides[:, 1] * images.channels
        total = device.fused.weigh(device, images.data, images.starts, images.pitches, spans, taps)
    else:
        starts, pitches = device.send(np.array([images.starts, images.pitches]))[..., None, None]
        rows = images.data.unfold(0, span, 1)  # one from every value on, with no copy
        firsts = (starts + taps.places * pitches).unbind(2)
        total = _summed((rows[first] for first in firsts), taps.weights[:, :, None].unbind(3))
    return total.view(len(total), -1, span // images.channels, images.channels)


def along(
    values: torch.Tensor, axis: int, taps: WeightedTaps, device: Device, *, to_bytes: bool = False
) -> torch.Tensor:
    count = len(values)
    before = values.shape[1:axis]
    after = values.shape[axis + 1 :]
    lines = values.reshape(count, before.numel(), values.shape[axis], after.numel())
    if device.fused:
        spans = np.full(count, after.numel())
        starts = np.arange(count) * lines.shape[1:].numel()
        repeats = before.numel(), lines.shape[2:].numel()
        total = device.fused.weigh(device, lines, starts, spans, spans, taps, repeats, to_bytes)
    else:
        shape = count, before.numel(), taps.places.shape[1], after.numel()
        places, weights = (part[:, None, :, None].unbind(4) for part in taps[:2])
        total = _summed((lines.gather(2, place.expand(shape)) for place in places), weights)
        total = as_bytes(total) if to_bytes else total
    return total.view(count, *before, -1, *after)


def _summed(terms: Iterable[torch.Tensor], weights: Sequence[torch.Tensor]) -> torch.Tensor:
    products = (term * weight for term, weight in zip(terms, weights, strict=True))
    return reduce(torch.Tensor.add_, products)
