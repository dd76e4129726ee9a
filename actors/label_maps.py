"""A sample's label map. It follows the image's geometry on the host, whatever the back end."""

import copy

import cv2
import numpy as np

from actors import operations as op
from actors import warps
from actors.warps import nearest_taps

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
                rows = _bordered(rows, operation.top, operation.bottom, operation.border)
                columns = _bordered(columns, operation.left, operation.right, operation.border)
            case op.Resize(height, width):
                floors = operation.label_floors or not operation.half_pixel
                kernel = "nearest" if floors else operation.kernel
                rows = rows[nearest_taps(len(rows), height, kernel)]
                columns = columns[nearest_taps(len(columns), width, kernel)]
            case op.Flip(horizontal):
                rows, columns = (rows, columns[::-1]) if horizontal else (rows[::-1], columns)
            case op.Rotate():
                self._warp(warps.as_affine(operation, len(rows), len(columns)))
                return
            case op.Affine() | op.Deform():
                self._warp(operation)
                return
        self._rows, self._columns = rows, columns

    def counts(self, crop: op.Crop) -> np.ndarray:
        """How often each value from 0 up occurs in this window."""
        window = copy.copy(self)
        window.follow(crop)
        pixels = window.array()
        if pixels.dtype == np.uint8:
            return cv2.calcHist([pixels], [0], None, [256], [0, 256]).ravel()
        return np.bincount(pixels[pixels >= 0].astype(np.int64), minlength=1)

    def _warp(self, operation: op.Affine | op.Deform) -> None:
        pixels = self.array()
        places = warps.sources(operation, *pixels.shape)
        border = cv2.BORDER_CONSTANT if isinstance(operation, op.Affine) else cv2.BORDER_REFLECT_101
        # float32 holds every class index, and is the one type that each OpenCV can remap.
        moved = cv2.remap(
            pixels.astype(np.float32), places, None, cv2.INTER_NEAREST, None, border, self.fill
        )
        self._start_from(moved.astype(self._with_room_for_fill(pixels[:0]).dtype))

    def _with_room_for_fill(self, pixels: np.ndarray) -> np.ndarray:
        return pixels.astype(np.promote_types(pixels.dtype, np.min_scalar_type(self.fill)))


def _bordered(taps: np.ndarray, before: int, after: int, border: op.Border) -> np.ndarray:
    if border != "constant":
        return np.pad(taps, (before, after), border)
    return np.concatenate([np.full(before, _OUTSIDE), taps, np.full(after, _OUTSIDE)])
