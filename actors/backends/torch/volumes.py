"""Kernels for N,D,H,W,C volumes. The volumes of one stack have the same sides."""

import numpy as np

from actors.backends.plans.columns import Batched
from actors.backends.torch import taps
from actors.backends.torch.stacks import Stack


def zoom(zoom: Batched, volumes: Stack) -> Stack:
    sides, part = volumes.sides, zoom.part
    by_axis = taps.for_resizing(
        volumes.device,
        "bicubic",
        start=(sides - part) // 2,
        before=part,
        after=sides,
        lengths=sides,
    )
    return _along_each(volumes, by_axis)


def smooth(smooth: Batched, volumes: Stack) -> Stack:
    reaches = np.ceil(3 * smooth.sigma).astype(np.int64)[:, None] * [not smooth.planar, 1, 1]
    by_axis = taps.for_blurring(volumes.device, smooth.sigma, reaches, volumes.sides, mirrored=True)
    return _along_each(volumes, by_axis)


def add(add: Batched, volumes: Stack) -> Stack:
    values = volumes.device.send_joined(add.values).view(volumes.pixels.shape)
    (scale,) = volumes.each(add.scale)
    return volumes.having(volumes.pixels.float().add_(values.mul_(scale)))


def intensity(intensity: Batched, volumes: Stack) -> Stack:
    brightness, contrast = intensity.brightness, intensity.contrast
    scale, offset = volumes.each(brightness * contrast, brightness * (1 - contrast) / 2)
    return volumes.having(volumes.pixels.float().mul_(scale).add_(offset))


def _along_each(volumes: Stack, by_axis: list[taps.WeightedTaps]) -> Stack:
    voxels = volumes.pixels.float()
    for axis, its_taps in enumerate(by_axis, 1):
        voxels = taps.along(voxels, axis, its_taps, volumes.device)
    return volumes.having(voxels)
