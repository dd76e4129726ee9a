"""Kernels that compute each pixel's new colour."""

from collections.abc import Callable
from functools import wraps

import numpy as np
import torch

from actors.backends.plans.columns import Batched
from actors.backends.torch.stacks import Stack, as_bytes, padded
from actors.operations import GREY_WEIGHTS

StackKernel = Callable[[Batched, Stack], Stack]


def on_rgb(kernel: StackKernel) -> StackKernel:

    @wraps(kernel)
    def run(operations: Batched, images: Stack) -> Stack:
        if images.channels != 1:
            return kernel(operations, images)
        done = kernel(operations, images.having(images.pixels.repeat(1, 1, 1, 3)))
        return done.having(done.pixels.narrow(3, 0, 1).contiguous())

    return run


def grey_of(pixels: torch.Tensor) -> torch.Tensor:
    red, green, blue = pixels.float().split(1, dim=-1)  # whatever torch's default type is
    return (red * GREY_WEIGHTS[0]).add_(green * GREY_WEIGHTS[1]).add_(blue * GREY_WEIGHTS[2])


@on_rgb
def blend(blend: Batched, images: Stack) -> Stack:
    numbers = blend.own, blend.grey, blend.mean_grey, blend.mean_channel, images.sides.prod(1)
    own, grey, mean_grey, mean_channel, area = images.each(*numbers)
    # Sums of integers are exact, however the device divides the work.
    columns = images.padded_with(0).sum(1, keepdim=True, dtype=torch.int32)
    means = columns.sum(2, keepdim=True) / area
    offsets = grey_of(means).round_() * mean_grey + means * mean_channel
    if fused := images.device.fused:
        return images.having(fused.blend(images.pixels, own, grey, offsets))
    values = (images.pixels * own).add_(grey_of(images.pixels).mul_(grey))
    return images.having(as_bytes(values.add_(offsets)))


@on_rgb
def hsv(hsv: Batched, images: Stack) -> Stack:
    turn, factor = images.each(6 * (hsv.turns % 1), hsv.saturation)
    if fused := images.device.fused:
        return images.having(fused.hsv(images.pixels, turn, factor))
    red, green, blue = (plane.float() for plane in images.pixels.split(1, dim=3))
    value = red.maximum(green).maximum(blue)
    spread = value - red.minimum(green).minimum(blue)
    # In sixths of a turn, times the spread.
    hue = torch.where(green == value, blue - red + 2 * spread, red - green + 4 * spread)
    hue = torch.where(red == value, green - blue + 6 * spread, hue)
    hue = hue.div_(spread.clamp(min=1)).add_(turn)
    spread = spread.mul_(factor).round_().minimum(value)
    # How far each channel lies below the largest, as a share of the spread.
    phases = (hue + (5 - 2 * images.device.arange(3, torch.float32))).fmod_(6)
    shares = phases.minimum(4 - phases).clamp_(0, 1)
    return images.having(as_bytes(value - shares.mul_(spread)))


def levels(levels: Batched, images: Stack) -> Stack:
    grey = images.pixels if images.channels == 1 else as_bytes(grey_of(images.pixels))
    return images.having(grey.repeat(1, 1, 1, levels.channels))


def solarize(solarize: Batched, images: Stack) -> Stack:
    (least,) = images.each(np.ceil(solarize.threshold))
    return images.having(torch.where(images.pixels < least, images.pixels, ~images.pixels))


def posterize(posterize: Batched, images: Stack) -> Stack:
    (kept,) = images.each(0xFF00 >> posterize.bits & 0xFF, dtype=np.uint8)
    return images.having(images.pixels & kept)


def sharpness(sharpness: Batched, images: Stack) -> Stack:
    share = (1 - sharpness.factor) / 13
    around, centre = images.each(share, 4 * share + sharpness.factor)
    sums = images.pixels.short()
    for axis in (1, 2):  # what wraps around lands on the border, which stays
        sums = sums + sums.roll(1, axis) + sums.roll(-1, axis)
    sharp = as_bytes((sums * around).add_(images.pixels * centre))
    return images.having(torch.where(images.inside(margin=1), sharp, images.pixels))


def lift_shadows(lift: Batched, images: Stack) -> Stack:
    (amount,) = images.each(lift.amount, dtype=np.uint8)
    return images.having(torch.where(images.pixels < 128, images.pixels + amount, images.pixels))


@on_rgb
def permute(permute: Batched, images: Stack) -> Stack:
    order = images.device.send(permute.order, np.int64).view(-1, 1, 1, 3)
    return images.having(images.pixels.gather(3, order.expand_as(images.pixels)))


def add_levels(add: Batched, images: Stack) -> Stack:
    total = images.pixels + images.device.send(padded(add.values, images.pixels.shape[1:3]))
    return images.having((total.clamp_(0, 255) if add.clip else total).to(torch.uint8))
