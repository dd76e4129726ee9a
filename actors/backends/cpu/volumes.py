"""The `cpu` back end's kernels for float32 D,H,W,C volumes."""

import math
from collections.abc import Sequence

import numpy as np

from actors import operations as op
from actors.blocks.buffers import BufferPool, copy_into
from actors.core.volumes import filter_into
from actors.operations.mappings import Filter

_buffers = BufferPool(spares=2)


def _own(image: np.ndarray) -> np.ndarray:
    if image.flags.writeable and image.flags.c_contiguous and image.dtype == np.float32:
        return image
    return copy_into(_buffers.empty(image.shape, np.float32), image)


def window(window: op.Window, volume: np.ndarray) -> np.ndarray:
    inside, target = window.overlap(volume.shape)
    if volume[inside].shape[:3] == window.sides:
        return volume[inside]
    padded = np.zeros((*window.sides, volume.shape[3]), volume.dtype)
    padded[target] = volume[inside]
    return padded


def _centre(part: op.Sides, volume: np.ndarray) -> np.ndarray:
    starts = ((whole - side) // 2 for whole, side in zip(volume.shape, part, strict=False))
    return volume[tuple(slice(at, at + side) for at, side in zip(starts, part, strict=True))]


def zoom(zoom: op.Zoom, image: np.ndarray) -> np.ndarray:
    part = _own(_centre(zoom.part, image))
    return filtered(part, [*map(Filter.cubic, part.shape[:3], image.shape[:3])])


def filtered(volume: np.ndarray, filters: Sequence[Filter]) -> np.ndarray:
    """Applies a filter along each axis. The core and NumPy give the same bits."""
    result = _buffers.empty((*(len(f.sources) for f in filters), volume.shape[3]), np.float32)
    if not filter_into(result, volume, filters):
        depth, down, across = filters
        for z, out in enumerate(result):  # slice by slice, which keeps it in the cache
            plane = Filter(depth.sources[z : z + 1], depth.weights[z : z + 1]).along(0, volume)[0]
            out[...] = across.along(0, down.along(0, plane).swapaxes(0, 1).copy()).swapaxes(0, 1)
    return result


def mirror(mirror: op.Mirror, volume: np.ndarray) -> np.ndarray:
    return np.flip(volume, mirror.axis)


def noise(noise: op.Noise, image: np.ndarray) -> np.ndarray:
    image = _own(image)
    drawn = np.empty(image.shape[1:], np.float32)
    for plane in image:
        noise.generator.standard_normal(dtype=np.float32, out=drawn)
        drawn *= noise.sigma
        plane += drawn
    return image


def smooth(smooth: op.Smooth, image: np.ndarray) -> np.ndarray:
    taps = 2 * math.ceil(3 * smooth.sigma) + 1
    lengths = 1 if smooth.planar else taps, taps, taps
    axes = zip(image.shape[:3], lengths, strict=True)
    return filtered(_own(image), [Filter.gaussian(*axis, smooth.sigma) for axis in axes])


def intensity(intensity: op.Intensity, image: np.ndarray) -> np.ndarray:
    image = _own(image)
    for plane in image:
        plane *= intensity.brightness * intensity.contrast
        plane += intensity.brightness * (1 - intensity.contrast) / 2
    return image
