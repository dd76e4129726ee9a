"""Converts decoded pixels to 8-bit RGB, as a person sees them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from actors.blocks.failures import BadSample
from actors.codecs.own_pillow import Image

REMEDY = (
    "a recipe with pixels='stored' keeps the values, and Normalize(max_value=…) says which is white"
)
_WHITE = 0xFFFF
# A picture that stays below the first, or spans less than the second, has at most 14 or 13 bits.
_LEAST_PEAK, _LEAST_SPAN = 1 << 14, 1 << 13
_BAND_VALUES = 1 << 21


def over_white(image: Image.Image) -> np.ndarray:
    """Returns an 8-bit image as H,W,3, with any transparency laid over white."""
    if not image.has_transparency_data:
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    ground = Image.new("RGB", image.size, (255, 255, 255))
    rgba = image.convert("RGBA")
    ground.paste(rgba, mask=rgba)
    return np.asarray(ground)


def may_have_few_bits(high_bytes: np.ndarray) -> bool:
    """Whether `white_level` needs to see the low bytes of this H,W,C picture."""
    colours = high_bytes[..., :3]
    unsaturated = colours < 255
    least = colours.min()
    most = colours.max(initial=0, where=unsaturated)
    return _is_narrow(256 * int(least) + 255, 256 * int(most))


def white_level(values: np.ndarray, depth: int | None, *, may_be_stretched: bool) -> int:
    """Returns the value that stands for white in a whole picture of 16-bit or 32-bit integers.

    It follows from the `depth` that the file states, or else from the size of 16 bits. It is never
    the picture's own maximum, which would make a dark picture and a bright one look alike.

    Raises:
        BadSample: If no depth is stated and 8 bits would keep only a few of the picture's levels.
    """
    if values.dtype != np.uint16 and (values.min() < 0 or values.max() > _WHITE):
        raise BadSample(f"its pixel values do not fit 16 unsigned bits; {REMEDY}")
    is_used = np.zeros(_WHITE + 1, bool)
    for band in _bands(values):
        is_used[band] = True
    levels = np.flatnonzero(is_used)
    if depth and may_be_stretched and _is_stretched(levels, depth):
        return _WHITE
    if depth and levels[-1] < 1 << depth:
        return (1 << depth) - 1
    # Burnt-in text and missing data are often pure white, whatever the depth of the rest.
    levels = levels[levels < _WHITE]
    left = len(np.unique(_to_8_bits(levels, _WHITE)))
    if left < len(levels) and _is_narrow(levels[0], levels[-1]):
        raise BadSample(
            f"its values run only from {levels[0]} to {levels[-1]} of {_WHITE}, and the file does "
            f"not say which is white, so 8 bits would keep {left} of its {len(levels)} levels; "
            f"{REMEDY}"
        )
    return _WHITE


def from_16_bits(values: np.ndarray, white: int, colour_key: Any) -> np.ndarray:
    """Converts grey, RGB or RGBA values to 8-bit H,W,3. The colour key marks transparency."""
    table = _to_8_bits(np.arange(_WHITE + 1), white)
    pixels = np.concatenate([table[band] for band in _bands(values)])
    if colour_key is not None:
        pixels[(values[..., :3] == colour_key).all(axis=2)] = 255
    if pixels.shape[2] == 1:
        return pixels.repeat(3, axis=2)
    return over_white(Image.fromarray(pixels))


def _is_narrow(least: int, most: int) -> bool:
    return most < _LEAST_PEAK or most - least < _LEAST_SPAN


def _is_stretched(levels: np.ndarray, depth: int) -> bool:
    """Whether the bits in use are the high ones, as PNG prescribes. Many files use the low ones."""
    if depth >= 16:
        return True
    own = levels >> (16 - depth)
    is_shifted = levels == own << (16 - depth)
    is_scaled = np.abs(levels - own * _WHITE / (2**depth - 1)) <= 1
    return bool(is_shifted.all() or is_scaled.all())


def _to_8_bits(levels: np.ndarray, white: int) -> np.ndarray:
    return np.minimum((255 * levels + white // 2) // white, 255).astype(np.uint8)


def _bands(values: np.ndarray) -> Iterator[np.ndarray]:
    rows = max(1, _BAND_VALUES // values[0].size)
    return (values[top : top + rows] for top in range(0, len(values), rows))
