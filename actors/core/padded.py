"""The core's normalising pass, for images of several sizes."""

from collections.abc import Sequence

import numpy as np

from actors.core import library
from actors.core.tasks import pointer


def normalize_padded(
    images: Sequence[np.ndarray], offset: np.ndarray, scale: np.ndarray, out: np.ndarray
) -> bool:
    """Normalises H,W,3 images of any size into B,3,H,W, with zeros where they do not reach."""
    core = library.load()
    if not core or any(image.dtype != np.uint8 or image.shape[2] != 3 for image in images):
        return False
    assert out.dtype == np.float32 and out.shape[1] == 3 and out.flags.c_contiguous
    coefficients = np.array([offset, scale], np.float32).reshape(2, 3)
    for image, planes in zip(map(np.ascontiguousarray, images), out, strict=True):
        height, width, _ = image.shape
        assert height <= out.shape[2] and width <= out.shape[3]
        core.normalize_padded(
            pointer(image),
            height,
            width,
            pointer(planes),
            *out.shape[2:],
            *map(pointer, coefficients),
        )
    return True
