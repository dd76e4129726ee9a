"""Kernels that map each level through a table made from the image's own histogram."""

import torch

from actors.backends.plans.columns import Batched
from actors.backends.torch.colour import grey_of, on_rgb
from actors.backends.torch.stacks import Stack, as_bytes


def autocontrast(_: Batched, images: Stack) -> Stack:
    least = images.padded_with(255).amin((1, 2))[..., None]
    spread = images.padded_with(0).amax((1, 2))[..., None] - least
    levels = images.device.arange(256)
    tables = (levels - least) * 255 // spread.clamp(min=1)
    return _through(torch.where(spread > 0, tables, levels), images, _bins(images))


def equalize(_: Batched, images: Stack) -> Stack:
    bins, levels = _bins(images), images.device.arange(256)
    counts = _counts(images, bins)
    up_to = counts.cumsum(2)
    below_top = (up_to * (up_to < up_to[..., -1:])).amax(2, keepdim=True)
    step = below_top // 255
    tables = (up_to - counts + step // 2) // step.clamp(min=1)
    return _through(torch.where(step > 0, tables, levels), images, bins)


@on_rgb
def equalize_grey(_: Batched, images: Stack) -> Stack:
    grey = images.having(as_bytes(grey_of(images.pixels)))
    bins = _bins(grey)
    up_to = _counts(grey, bins).cumsum(2)
    area = up_to[..., -1:]
    lowest = torch.where(up_to > 0, up_to, area).amin(2, keepdim=True)
    tables = ((up_to - lowest).double() * 255 / (area - 1).clamp(min=1)).round_()
    return images.having(_through(tables, grey, bins).pixels.repeat(1, 1, 1, 3))


def _bins(images: Stack) -> torch.Tensor:
    """Returns each value's place among the levels of all samples and channels."""
    firsts = 256 * images.device.arange(len(images.pixels) * images.channels)
    return images.pixels + firsts.view(-1, 1, 1, images.channels)


def _counts(images: Stack, bins: torch.Tensor) -> torch.Tensor:
    """Returns N,C,256 counts. It avoids bincount, which waits for the device."""
    counts = images.device.empty(len(bins) * images.channels * 256, dtype=torch.int32).zero_()
    counts.scatter_add_(0, bins.reshape(-1), images.inside().int().expand_as(bins).reshape(-1))
    return counts.view(len(bins), images.channels, 256)


def _through(tables: torch.Tensor, images: Stack, bins: torch.Tensor) -> Stack:
    return images.having(tables.clamp(0, 255).to(torch.uint8).take(bins))
