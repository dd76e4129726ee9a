"""nnU-Net's steps from a raw C,D,H,W volume to the arrays that it trains on."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from actors.operations import Window
from ingest.medical.config import Config

ANISOTROPY = 3
_LEAST_STD = 1e-7


class CtRange(NamedTuple):
    least: float
    most: float
    mean: float
    std: float


def box_of(image: np.ndarray) -> tuple[slice, ...]:
    """Returns the box around the voxels above 0 in any channel, or around all if there are none."""
    positive: Any = (image > 0).any(0)
    if not positive.any():
        return tuple(slice(0, side) for side in positive.shape)
    lines = (np.flatnonzero(positive.any(others)) for others in ((1, 2), (0, 2), (0, 1)))
    return tuple(slice(int(line[0]), int(line[-1]) + 1) for line in lines)


def resampled_sides(
    sides: Sequence[int], spacing: Sequence[float], target: Sequence[float]
) -> tuple[int, ...]:
    """Returns the sides at the `target` spacing. A 2D target, of two values, changes nothing."""
    if len(target) == 2:
        return tuple(sides)
    return tuple(max(1, int(s / t * n)) for n, s, t in zip(sides, spacing, target, strict=True))


def is_anisotropic(*spacings: Sequence[float] | np.ndarray) -> bool:
    return any(max(spacing) / min(spacing) >= ANISOTROPY for spacing in spacings)


def resample(volume: np.ndarray, sides: Sequence[int], order: int, by_slice: bool) -> np.ndarray:
    """Resamples one channel, by a spline that stays within the values that it had."""
    if by_slice:
        planes = np.stack([_resized(plane, sides[1:], order) for plane in volume])
        return _resized(planes, sides, 0)
    return _resized(volume, sides, order)


def resample_labels(labels: np.ndarray, sides: Sequence[int], by_slice: bool) -> np.ndarray:
    if labels.shape == tuple(sides):
        return labels
    result = np.zeros(sides, labels.dtype)
    for label in np.unique(labels[labels > 0]):
        result[resample((labels == label).astype(float), sides, 1, by_slice) >= 0.5] = label
    return result


def _resized(array: np.ndarray, sides: Sequence[int], order: int) -> np.ndarray:
    if array.shape == tuple(sides):
        return array
    from scipy.ndimage import zoom

    factors = 1 / np.divide(array.shape, sides)
    result: np.ndarray = zoom(array, factors, order=order, mode="nearest", grid_mode=True)
    return result.clip(array.min(), array.max(), result)


def normalise(channel: np.ndarray, ct: CtRange | None) -> np.ndarray:
    if ct is not None:
        return (channel.clip(ct.least, ct.most) - ct.mean) / (ct.std or _LEAST_STD)
    inside = channel != 0
    if inside.any():
        values = channel[inside].astype(np.float64)
        channel[inside] = (values - values.mean()) / (values.std() or _LEAST_STD)
    return channel


def training_window(sides: Sequence[int], patch: Sequence[int]) -> Window:
    """Returns the window that pads to the patch.

    In 2D it also crops to it, and keeps all slices.
    """
    depth, height, width = map(max, sides, patch) if len(patch) == 3 else (sides[0], *patch)
    z, y, x = (int((n - side) / 2) for n, side in zip(sides, (depth, height, width), strict=True))
    return Window((z, y, x), (depth, height, width))


def prepare(
    image: np.ndarray,
    labels: np.ndarray | None,
    spacing: Sequence[float],
    config: Config,
    ranges: Sequence[CtRange | None],
) -> dict[str, np.ndarray]:
    """Returns a case's arrays, by the ends of their files' names.

    Without labels, nothing is padded.
    """
    box = box_of(image)
    sides = resampled_sides(image[0][box].shape, spacing, config.spacings)
    by_slice = is_anisotropic(spacing, config.spacings)
    window = Window((0, 0, 0), sides)
    if labels is not None:
        window = training_window(sides, config.patch_size)
    inside, target = window.overlap(sides)
    x = np.zeros((*window.sides, len(image)), np.float32)
    for number, (channel, ct) in enumerate(zip(image, ranges, strict=True)):
        x[..., number][target] = normalise(resample(channel[box], sides, 3, by_slice), ct)[inside]
    if labels is None:
        meta = [[axis.start for axis in box], [axis.stop for axis in box], image.shape[1:]]
        return {"x": x, "meta": np.array(meta, np.int64)}
    y = np.zeros((*window.sides, 1), np.uint8)
    y[..., 0][target] = resample_labels(labels[box], sides, by_slice)[inside]
    return {"x": x, "y": y}
