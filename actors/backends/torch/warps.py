"""Kernels that take each pixel from a place of its own."""

from collections.abc import Callable
from itertools import product

import numpy as np
import torch

from actors.backends.plans.columns import Batched
from actors.backends.torch import taps
from actors.backends.torch.geometry import fill_for
from actors.backends.torch.stacks import Stack, as_bytes, padded

_Read = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""Returns the pixels at whole rows and columns, which may lie outside the image."""


def affine(affine: Batched, images: Stack, is_bicubic: bool = False) -> Stack:
    sides = np.column_stack([affine.height, affine.width])
    rows, columns = _grid(images, sides)
    xx, xy, x0, yx, yy, y0 = images.each(*np.reshape(affine.matrix, (-1, 6)).T)
    x, y = xx * columns + xy * rows + x0, yx * columns + yy * rows + y0
    return Stack(_sampled(affine, images, y, x, is_bicubic), sides, images.device)


def perspective(warp: Batched, images: Stack) -> Stack:
    rows, columns = _grid(images, images.sides)
    matrix = images.each(*np.reshape(warp.matrix, (-1, 9)).T)
    x, y, depth = (matrix[i] * columns + matrix[i + 1] * rows + matrix[i + 2] for i in (0, 3, 6))
    y, x = ((axis / depth).nan_to_num_(0, 0, 0).clamp_(-2, 2**24) for axis in (y, x))
    return images.having(_sampled(warp, images, y, x))


def displace(warp: Batched, images: Stack) -> Stack:
    rows, columns = _grid(images, images.sides)
    x, y = images.device.send(padded(warp.shifts, images.sides.max(0))).split(1, dim=3)
    return images.having(_sampled(warp, images, y + rows, x + columns))


def _grid(images: Stack, sides: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    rows, columns = (images.device.arange(side, torch.float32) for side in sides.max(0))
    return rows.view(-1, 1, 1), columns.view(-1, 1)


def _sampled(
    warp: Batched, images: Stack, y: torch.Tensor, x: torch.Tensor, is_bicubic: bool = False
) -> torch.Tensor:
    fill = fill_for(warp.fill, images)
    bottom, right = images.each(*images.sides.T - 1, dtype=np.int64)

    def read(row: torch.Tensor, column: torch.Tensor) -> torch.Tensor:
        near = row.clamp(min=0).minimum(bottom), column.clamp(min=0).minimum(right)
        return torch.where((near[0] == row) & (near[1] == column), _at(images, *near), fill)

    if not warp.bilinear:
        return read(y.round().long(), x.round().long())
    return _bicubic(read, y, x) if is_bicubic else _between(read, y, x)


def deform(deform: Batched, images: Stack) -> Stack:
    device = images.device
    grids = np.array([grid.shape[:2] for grid in deform.shifts])
    coarse, sides = padded(deform.shifts, grids.max(0)), images.sides
    down, across = taps.for_resizing(
        device, "bicubic", start=0 * grids, before=grids, after=sides, lengths=sides
    )
    shifts = taps.along(taps.along(device.send(coarse), 1, down, device), 2, across, device)
    rows, columns = (device.arange(side, torch.float32) for side in shifts.shape[1:3])
    x, y = shifts.split(1, dim=3)
    height, width = images.each(*sides.T, dtype=np.int64)

    def read(row: torch.Tensor, column: torch.Tensor) -> torch.Tensor:
        return _at(images, taps.mirror(row, height), taps.mirror(column, width))

    return images.having(_between(read, y + rows.view(-1, 1, 1), x + columns.view(-1, 1)))


def _at(images: Stack, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    count, _, width, channels = images.pixels.shape
    places = (rows * width + columns).view(count, -1, 1).expand(-1, -1, channels)
    found = images.pixels.reshape(count, -1, channels).gather(1, places)
    return found.view(*rows.shape[:3], channels)


def _between(read: _Read, y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    top, left = y.floor(), x.floor()
    down = y - top
    across = x - left
    top = top.long()
    left = left.long()
    upper, lower = (_mix(read(row, left), read(row, left + 1), across) for row in (top, top + 1))
    return as_bytes(_mix(upper, lower, down))


def _bicubic(read: _Read, y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    def neighbours(place: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
        wholes = [place.floor() + step for step in range(-1, 3)]
        return [(whole.long(), _cubic_weight((place - whole).abs_())) for whole in wholes]

    total = torch.zeros_like(y)
    for (row, down), (column, across) in product(neighbours(y), neighbours(x)):
        total = total + read(row, column) * (down * across)
    return as_bytes(total)


def _cubic_weight(distance: torch.Tensor) -> torch.Tensor:
    near = (1.25 * distance - 2.25) * distance * distance + 1
    return torch.where(distance < 1, near, -0.75 * (distance - 1) * (distance - 2) * (distance - 2))


def _mix(first: torch.Tensor, second: torch.Tensor, share: torch.Tensor) -> torch.Tensor:
    # Not torch.lerp, whose vector and scalar loops may round differently.
    return second.float().sub_(first).mul_(share).add_(first)
