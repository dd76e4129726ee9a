"""Where each pixel of a resized, rotated or deformed picture comes from."""

from functools import lru_cache

import cv2
import numpy as np
from PIL import Image

from actors import operations as op
from actors.failures import BadSample

_MOST_SIDE = 32766


@lru_cache(maxsize=1024)
def nearest_taps(before: int, after: int, kernel: op.Kernel) -> np.ndarray:
    """Along one axis. Beside a smooth kernel, a label map takes Pillow's nearest neighbours."""
    if kernel == "nearest-exact":
        return (2 * np.arange(after) + 1) * before // (2 * after)
    # Asked of the libraries themselves, whose rounding differs from any formula's at ties.
    line = np.arange(before, dtype=np.int32)[None]
    if kernel == "nearest":
        return cv2.resize(line, (after, 1), interpolation=cv2.INTER_NEAREST)[0]
    return np.asarray(Image.fromarray(line).resize((after, 1), Image.Resampling.NEAREST))[0]


def as_affine(rotate: op.Rotate, height: int, width: int) -> op.Affine:
    matrix = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), -rotate.degrees, 1)
    return op.Affine(matrix, height, width, rotate.bilinear, rotate.fill)


def sources(operation: op.Affine | op.Deform, height: int, width: int) -> np.ndarray:
    """float32 H,W,2 of (x, y), for a picture of this size."""
    check(height, width)
    if isinstance(operation, op.Affine):
        check(operation.height, operation.width)
        return cv2.transform(_places(operation.height, operation.width), operation.matrix)
    shifts = cv2.resize(operation.shifts, (width, height), interpolation=cv2.INTER_CUBIC)
    return _places(height, width) + shifts


@lru_cache(maxsize=1)
def _places(height: int, width: int) -> np.ndarray:
    places = np.empty((height, width, 2), np.float32)
    places[..., 0], places[..., 1] = np.arange(width), np.arange(height)[:, None]
    return places


def check(height: int, width: int) -> None:
    if max(height, width) > _MOST_SIDE:
        raise BadSample(f"only sides of up to {_MOST_SIDE:,} pixels can be rotated or deformed")
