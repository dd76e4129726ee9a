"""The `cpu` back end's kernels for float32 D,H,W,C volumes."""

import math

import cv2
import numpy as np

from actors import operations as op
from actors.blocks.buffers import BufferPool, copy_into
from actors.process.settings import opencv_without_threads

_CUBIC = -0.75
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
    depth, height, width, _ = image.shape
    part = _own(_centre(zoom.part, image))
    places = (np.arange(depth) + 0.5) * len(part) / depth - 0.5
    taps = np.floor(places).astype(np.int64)[:, None] + np.arange(-1, 3)
    weights = np.zeros((depth, len(part)), np.float32)
    inside = taps.clip(0, len(part) - 1)
    np.add.at(weights, (np.arange(depth)[:, None], inside), _cubic(np.abs(taps - places[:, None])))
    result, rows = _buffers.empty(image.shape, np.float32), part.reshape(len(part), -1)
    # Slice by slice, so that the second pass finds the first's result in the cache.
    for out, weight, (first, *_, last) in zip(result, weights, inside.tolist(), strict=True):
        plane = np.einsum("z,zv->v", weight[first : last + 1], rows[first : last + 1])
        with opencv_without_threads:
            resized = cv2.resize(
                plane.reshape(part.shape[1:]), (width, height), interpolation=cv2.INTER_CUBIC
            )
        out[...] = resized.reshape(out.shape)
    return result


def _cubic(distance: np.ndarray) -> np.ndarray:
    near = ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance**2 + 1
    return np.where(distance <= 1, near, _CUBIC * (distance - 1) * (distance - 2) ** 2)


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
    image = _own(image)
    kernel = cv2.getGaussianKernel(2 * math.ceil(3 * smooth.sigma) + 1, smooth.sigma, cv2.CV_32F)
    for plane in image:
        plane[...] = cv2.sepFilter2D(plane, -1, kernel, kernel).reshape(plane.shape)
    if not smooth.planar:
        for row in range(image.shape[1]):
            sheet = image[:, row].reshape(len(image), -1)
            sheet[...] = cv2.sepFilter2D(sheet, -1, np.ones(1, np.float32), kernel)
    return image


def intensity(intensity: op.Intensity, image: np.ndarray) -> np.ndarray:
    image = _own(image)
    for plane in image:
        plane *= intensity.brightness * intensity.contrast
        plane += intensity.brightness * (1 - intensity.contrast) / 2
    return image
