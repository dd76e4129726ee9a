"""Which value stands for white in an image that is not 8-bit, as `Normalize` must know."""

import numpy as np

from actors.failures import BadRecipe

_MOST_OF_UNIT_FLOATS = 4
"""Floats from 0 to 1 overshoot with noise or a factor, but not this far."""


def white_of(dtype: np.dtype) -> float | None:
    """None for wide integers, whose values are never meant to span their type."""
    if dtype.kind in "bf":
        return 1
    return np.iinfo(dtype).max if dtype.itemsize <= 2 else None


def peak(image: np.ndarray) -> float:
    return max(float(np.nanmax(image)), -float(np.nanmin(image)))


def white_after_map(image: np.ndarray, white: float | None, peak_before: float) -> float | None:
    """A `Map` keeps its input's range, unless it returns bytes, or has scaled to floats of 0..1."""
    if image.dtype in (np.uint8, np.bool_) or white in (None, 1):
        return white_of(image.dtype)
    if image.dtype.kind == "f" and (most := peak(image)) <= _MOST_OF_UNIT_FLOATS:
        was_as_dark = 0 < peak_before <= 2 * most
        return white if was_as_dark else 1
    return white


def with_white_at_255(image: np.ndarray, white: float | None) -> np.ndarray:
    if white is None:
        raise BadRecipe(
            f"Normalize cannot tell the range of {image.dtype} pixels; give it max_value, "
            "the value that stands for 1"
        )
    return image if white == 255 else np.multiply(image, 255 / white, dtype=np.float32)
