"""Kernels that move pixels along the axes, or cover them."""

from functools import reduce

import numpy as np
import torch

from actors.backends.plans.columns import Batched
from actors.backends.torch import taps
from actors.backends.torch.stacks import DecodedImages, Stack
from actors.blocks.failures import BadRecipe


def resample(resample: Batched, images: DecodedImages) -> Stack:
    source, lengths = images.packed(), resample.kept
    down, across = taps.for_resizing(
        source.device,
        resample.kernel,
        start=resample.start,
        before=resample.before,
        after=resample.after,
        first=resample.first,
        direction=resample.direction,
        lengths=lengths,
        antialias=resample.antialias,
        half_pixel=resample.half_pixel,
    )
    pixels = taps.along(taps.down(source, down), 2, across, source.device, to_bytes=True)
    return Stack(pixels, lengths, source.device)


def blur(blur: Batched, images: Stack) -> Stack:
    # Taps beyond four sigmas weigh under a hundredth of a grey level.
    reach = (4 * blur.sigma + 0.5).astype(np.int64)[:, None]
    reaches = np.minimum(np.column_stack([blur.height, blur.width]) // 2, reach)
    device = images.device
    down, across = taps.for_blurring(
        device, blur.sigma, reaches, images.sides, mirrored=blur.mirrored
    )
    rows = taps.along(images.pixels, 1, down, device)
    return images.having(taps.along(rows, 2, across, device, to_bytes=True))


def pick(pick: Batched, stack: Stack) -> Stack:
    device, (count, axes) = stack.device, pick.sides.shape
    joined = device.send_joined(pick.taps)
    ends = pick.sides.cumsum().reshape(count, axes)
    firsts, lasts = device.send(np.array([ends - pick.sides, ends - 1]))
    by_axis = []
    for axis, side in enumerate(pick.sides.max(0).tolist()):
        at = torch.minimum(firsts[:, axis, None] + device.arange(side), lasts[:, axis, None])
        shape = (side if other == axis else 1 for other in range(axes))
        by_axis.append(joined.take(at).view(count, *shape).long())
    samples = device.arange(count).view(-1, *[1] * axes)
    pixels = stack.pixels[samples, *by_axis]  # -1 reads the last, and the fill then covers it
    if pick.fill.size:
        outside = reduce(torch.minimum, by_axis) < 0
        pixels = torch.where(outside[..., None], fill_for(pick.fill, stack), pixels)
    return Stack(pixels, pick.sides, device)


def check_fill(fills: np.ndarray, stack: Stack) -> np.ndarray:
    if fills.shape[1] not in (1, stack.channels):
        fill = tuple(fills[0].tolist())
        raise BadRecipe(f"the fill {fill} does not fit an image of {stack.channels} channels")
    return fills


def fill_for(fills: np.ndarray, stack: Stack) -> torch.Tensor:
    """Returns each sample's colour, in the stack's type and shaped to broadcast."""
    sent = stack.device.send(check_fill(fills, stack)).to(stack.pixels.dtype)
    return sent.view(len(fills), *[1] * (stack.pixels.ndim - 2), -1)


def erase(erase: Batched, images: Stack) -> Stack:
    shapes = np.array([(1, 1, 1, *values.shape)[-3:] for values in erase.values])
    if not np.isin(shapes[:, 2], (1, images.channels)).all():
        raise BadRecipe(f"RandomErasing's value does not fit {images.channels} channels")
    sizes, area = shapes.prod(1), erase.area
    strides = sizes[:, None] // shapes.cumprod(1) * (shapes > 1)  # zero where they broadcast
    numbers = area.top, area.left, area.height, area.width, sizes.cumsum() - sizes, *strides.T
    top, left, height, width, start, down, across, deep = images.each(*numbers, dtype=np.int64)
    rows, columns = images.places()
    rows, columns = rows - top, columns - left
    in_rows, in_columns = (rows >= 0) & (rows < height), (columns >= 0) & (columns < width)
    in_row = columns * in_columns * across + images.device.arange(images.channels) * deep
    values = images.device.send_joined(erase.values).take(start + rows * in_rows * down + in_row)
    values = values.to(images.pixels.dtype)
    return images.having(torch.where(in_rows & in_columns, values, images.pixels))
