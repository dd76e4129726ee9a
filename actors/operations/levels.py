"""Which value stands for white in an image that is not 8-bit, as `Normalize` must know."""

import numpy as np

from actors.blocks.failures import BadRecipe

_MOST_OF_UNIT_FLOATS = 2
"""The largest value that still counts as 0 to 1, since noise or a factor may overshoot."""
_LEAST_OF_WIDE_FLOATS = 16


def white_of(dtype: np.dtype) -> float | None:
    """Returns the value of white, or None for wide integers, which never span their type."""
    if dtype.kind in "bf":
        return 1
    return np.iinfo(dtype).max if dtype.itemsize <= 2 else None


def peak(image: np.ndarray) -> float:
    return max(float(np.nanmax(image)), -float(np.nanmin(image)))


class MapRange:
    """Learns whether a `Map` that makes floats of integers scales them to 0..1, or not.

    There is one answer for all samples. The first that is clear gives it, and a sample that
    contradicts it is refused.
    """

    def __init__(self) -> None:
        self._scales: bool | None = None

    def white(self, image: np.ndarray, before: float | None, peak_before: float) -> float | None:
        """Returns the white of the `Map`'s result, given the white and the peak of its input."""
        if image.dtype in (np.uint8, np.bool_) or before is None or before == 1:
            return white_of(image.dtype)
        if image.dtype.kind != "f" or not (most := peak(image)):
            return before
        is_kept = most >= _LEAST_OF_WIDE_FLOATS or most == peak_before
        is_scaled = most <= _MOST_OF_UNIT_FLOATS and 2 * most < peak_before
        if self._scales is None and (is_kept or is_scaled):
            self._scales = is_scaled
        if self._scales is None or (is_kept if self._scales else is_scaled):
            raise BadRecipe(
                f"Normalize cannot tell whether a Map's floats run from 0 to 1 or to {before:g}: "
                f"here they reach {most:.3g}. Give Normalize max_value=1 or max_value={before:g}"
            )
        return 1 if self._scales else before


def with_white_at_255(image: np.ndarray, white: float | None) -> np.ndarray:
    if white is None:
        raise BadRecipe(
            f"Normalize cannot tell the range of {image.dtype} pixels; give it max_value, "
            "the value that stands for 1"
        )
    return image if white == 255 else np.multiply(image, 255 / white, dtype=np.float32)
