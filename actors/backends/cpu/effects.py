"""The `cpu` back end's kernels for the rarer transforms of torchvision and timm."""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np

from actors import operations as op
from actors.backends.cpu.geometry import fill_for
from actors.blocks.failures import BadRecipe

_LEVELS = np.arange(256)


def bytes_of(image: np.ndarray) -> np.ndarray:
    if image.dtype != np.uint8 or image.shape[2] not in (1, 3):
        raise BadRecipe(
            f"colour transforms need uint8 RGB or grey, not {image.dtype} with "
            f"{image.shape[2]} channels"
        )
    return image


def remap(warp: op.Perspective | op.Displace, image: np.ndarray) -> np.ndarray:
    places = warp.mapping(image.shape[:2]).sources
    fill = fill_for(warp.fill, image)
    kernel = cv2.INTER_LINEAR if warp.bilinear else cv2.INTER_NEAREST
    return cv2.remap(image, places, None, kernel, None, cv2.BORDER_CONSTANT, fill)


def lift_shadows(lift: op.LiftShadows, image: np.ndarray) -> np.ndarray:
    return cv2.LUT(bytes_of(image), (_LEVELS + lift.amount * (_LEVELS < 128)).astype(np.uint8))


def permute(permute: op.Permute, image: np.ndarray) -> np.ndarray:
    planes = cv2.split(bytes_of(image))
    return cv2.merge([planes[at] for at in permute.order]) if planes[1:] else image


def rgb(rgb: op.Rgb, image: np.ndarray) -> np.ndarray:
    return image.repeat(3, axis=2) if image.shape[2] == 1 else image


def pixel_noise(noise: op.PixelNoise, image: np.ndarray) -> np.ndarray:
    if image.dtype.kind == "f":
        noisy, white = image + noise.values(image.shape), 1
    elif image.dtype == np.uint8:
        noisy, white = image + noise.levels(image.shape), 255
    else:
        raise BadRecipe(f"GaussianNoise needs uint8 or floats, not {image.dtype}")
    return np.asarray(noisy.clip(0, white) if noise.clip else noisy).astype(image.dtype)


def recompress(jpeg: op.Recompress, image: np.ndarray) -> np.ndarray:
    settings = cv2.IMWRITE_JPEG_QUALITY, jpeg.quality
    file = cv2.imencode(".jpg", bytes_of(image)[..., ::-1], settings)[1]
    return np.atleast_3d(cv2.imdecode(file, cv2.IMREAD_UNCHANGED))[..., ::-1].copy()


KERNELS: dict[type[op.Operation], Callable[[Any, np.ndarray], np.ndarray]] = {
    op.Perspective: remap,
    op.Displace: remap,
    op.LiftShadows: lift_shadows,
    op.Permute: permute,
    op.Rgb: rgb,
    op.PixelNoise: pixel_noise,
    op.Recompress: recompress,
}
