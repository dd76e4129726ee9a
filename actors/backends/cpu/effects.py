"""The `cpu` back end's kernels for the rarer transforms of torchvision and timm."""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np

from actors import operations as op
from actors.failures import BadRecipe

_LEVELS = np.arange(256)


def _bytes(image: np.ndarray) -> np.ndarray:
    if image.dtype != np.uint8:
        raise BadRecipe(f"colour transforms need uint8 pixels, not {image.dtype}")
    return image


def lift_shadows(lift: op.LiftShadows, image: np.ndarray) -> np.ndarray:
    return cv2.LUT(_bytes(image), (_LEVELS + lift.amount * (_LEVELS < 128)).astype(np.uint8))


KERNELS: dict[type[op.Operation], Callable[[Any, np.ndarray], np.ndarray]] = {
    op.LiftShadows: lift_shadows,
}
