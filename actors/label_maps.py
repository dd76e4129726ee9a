"""A sample's label map. It follows the image's geometry on the host, whatever the back end."""

from functools import lru_cache

import cv2
import numpy as np
from PIL import Image

from actors import operations as op

_OUTSIDE = -1


class LabelMap:
    """Crops, resizes, flips and borders only choose rows and columns; pixels are copied once."""

    def __init__(self, pixels: np.ndarray, fill: int) -> None:
        self.fill = fill
        self._start_from(pixels)

    def _start_from(self, pixels: np.ndarray) -> None:
        self._pixels = pixels
        self._rows, self._columns = map(np.arange, pixels.shape)

    def array(self) -> np.ndarray:
        rows, columns = self._rows, self._columns
        pixels = self._pixels.take(rows, axis=0).take(columns, axis=1)
        if min(rows.min(), columns.min()) == _OUTSIDE:
            pixels = self._with_room_for_fill(pixels)
            pixels[rows == _OUTSIDE] = pixels[:, columns == _OUTSIDE] = self.fill
        return pixels

    def follow(self, operation: op.Operation) -> None:
        rows, columns = self._rows, self._columns
        match operation:
            case op.Crop(top, left, height, width):
                rows, columns = rows[top : top + height], columns[left : left + width]
            case op.Pad():
                rows = _bordered(rows, operation.top, operation.bottom)
                columns = _bordered(columns, operation.left, operation.right)
            case op.Resize(height, width):
                floors = operation.kernel == "nearest"
                rows = rows[_nearest(len(rows), height, floors)]
                columns = columns[_nearest(len(columns), width, floors)]
            case op.Flip(horizontal):
                rows, columns = (rows, columns[::-1]) if horizontal else (rows[::-1], columns)
        self._rows, self._columns = rows, columns

    def _with_room_for_fill(self, pixels: np.ndarray) -> np.ndarray:
        return pixels.astype(np.promote_types(pixels.dtype, np.min_scalar_type(self.fill)))


def _bordered(taps: np.ndarray, before: int, after: int) -> np.ndarray:
    return np.concatenate([np.full(before, _OUTSIDE), taps, np.full(after, _OUTSIDE)])


@lru_cache(maxsize=1024)
def _nearest(before: int, after: int, floors: bool) -> np.ndarray:
    """Asked of OpenCV and Pillow themselves, whose rounding differs from any formula's at ties."""
    line = np.arange(before, dtype=np.int32)[None]
    if floors:
        return cv2.resize(line, (after, 1), interpolation=cv2.INTER_NEAREST)[0]
    return np.asarray(Image.fromarray(line).resize((after, 1), Image.Resampling.NEAREST))[0]
