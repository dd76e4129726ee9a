"""Lets kernels that interpolate take any number type and any number of channels."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from actors.blocks.failures import BadRecipe

_MOST_CHANNELS = 4
"""OpenCV's warps take no more channels than this."""


def is_usual(image: np.ndarray) -> bool:
    return image.dtype in (np.uint8, np.float32) and image.shape[2] <= _MOST_CHANNELS


def interpolated(
    kernel: Callable[[Any, np.ndarray], np.ndarray], operation: Any, image: np.ndarray
) -> np.ndarray:
    """Runs a kernel on floats, a few channels at a time, and converts back to the image's type."""
    channels, fill = image.shape[2], getattr(operation, "fill", (0,))
    if len(fill) not in (1, channels):
        raise BadRecipe(f"the fill {fill} does not fit an image of {channels} channels")
    working = np.uint8 if image.dtype == np.uint8 else np.promote_types(image.dtype, np.float32)
    parts = []
    for first in range(0, channels, _MOST_CHANNELS):
        some = slice(first, first + _MOST_CHANNELS)
        own = replace(operation, fill=fill[some]) if len(fill) > 1 else operation
        parts.append(np.atleast_3d(kernel(own, np.ascontiguousarray(image[..., some], working))))
    result = np.concatenate(parts, axis=2)
    if image.dtype.kind != "f" and result.dtype.kind == "f":
        limits = np.iinfo(np.uint8 if image.dtype == np.bool_ else image.dtype)
        result = result.round().clip(limits.min, limits.max)
    return result.astype(image.dtype, copy=False)
