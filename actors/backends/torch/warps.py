"""Kernels that take each pixel from a place of its own."""

from collections.abc import Callable

import numpy as np
import torch

from actors.backends.plans.columns import Batched
from actors.backends.torch import taps
from actors.backends.torch.geometry import fill_for
from actors.backends.torch.stacks import Stack, as_bytes

_Read = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""The pixels at whole rows and columns, which may lie outside."""


def affine(affine: Batched, images: Stack) -> Stack:
    sides, device = np.column_stack([affine.height, affine.width]), images.device
    rows, columns = (device.arange(side, torch.float32) for side in sides.max(0))
    rows, columns = rows.view(-1, 1, 1), columns.view(-1, 1)
    xx, xy, x0, yx, yy, y0 = images.each(*np.reshape(affine.matrix, (-1, 6)).T)
    x, y = xx * columns + xy * rows + x0, yx * columns + yy * rows + y0
    fill = fill_for(affine.fill, images)
    bottom, right = images.each(*images.sides.T - 1, dtype=np.int64)

    def read(row: torch.Tensor, column: torch.Tensor) -> torch.Tensor:
        near = row.clamp(min=0).minimum(bottom), column.clamp(min=0).minimum(right)
        return torch.where((near[0] == row) & (near[1] == column), _at(images, *near), fill)

    pixels = _between(read, y, x) if affine.bilinear else read(y.round().long(), x.round().long())
    return Stack(pixels, sides, device)


def deform(deform: Batched, images: Stack) -> Stack:
    device, grids = images.device, np.array([grid.shape[:2] for grid in deform.shifts])
    coarse = np.zeros((len(grids), *grids.max(0), 2), np.float32)
    for padded, grid in zip(coarse, deform.shifts, strict=True):
        padded[: grid.shape[0], : grid.shape[1]] = grid
    sides = images.sides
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
    down, across, top, left = y - top, x - left, top.long(), left.long()
    upper, lower = (_mix(read(row, left), read(row, left + 1), across) for row in (top, top + 1))
    return as_bytes(_mix(upper, lower, down))


def _mix(first: torch.Tensor, second: torch.Tensor, share: torch.Tensor) -> torch.Tensor:
    # Not torch.lerp, whose vector and scalar loops may round differently.
    return second.float().sub_(first).mul_(share).add_(first)
