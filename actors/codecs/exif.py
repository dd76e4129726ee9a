"""What a header says about an image's shape: its EXIF orientation."""

from collections.abc import Callable

import numpy as np

from actors.codecs.own_pillow import Image

ORIENTATION_TAG = 0x0112


def read_orientation(read_exif: Callable[[], Image.Exif]) -> int:
    """Returns the orientation, 1 to 8. Damaged metadata counts as upright, as in image viewers."""
    try:
        orientation = read_exif().get(ORIENTATION_TAG)
    except Exception:
        return 1
    return orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1


def swaps_axes(orientation: int) -> bool:
    return orientation >= 5


def inverse(orientation: int) -> int:
    return {6: 8, 8: 6}.get(orientation, orientation)


def turn_upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation == 1:
        return pixels
    if swaps_axes(orientation):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels)
