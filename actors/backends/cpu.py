"""The `cpu` back end: libjpeg-turbo and OpenCV, one image at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np
from PIL import Image

from actors import operations as op
from actors.failures import BadRecipe
from actors.images import Picture

_OPENCV_KERNELS = {
    "nearest": cv2.INTER_NEAREST,
    "bilinear": cv2.INTER_LINEAR,
    "bicubic": cv2.INTER_CUBIC,
}
_PILLOW_KERNELS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
_TO_GREY = np.array([op.GREY_WEIGHTS] * 3)
_IDENTITY = np.eye(3)


def render(picture: Picture, operations: Sequence[op.Operation]) -> np.ndarray:
    first = operations[0] if operations else None
    image = picture.decode(first.top + first.height if type(first) is op.Crop else picture.height)
    for operation in operations:
        image = execute(operation, image)
    return image


def execute(operation: op.Operation, image: np.ndarray) -> np.ndarray:
    """H,W,C in and out. The input may be overwritten."""
    result = _KERNELS[type(operation)](operation, image)
    return result if result.ndim == 3 else result[..., None]  # OpenCV drops a lone channel


def _crop(crop: op.Crop, image: np.ndarray) -> np.ndarray:
    return image[crop.top : crop.top + crop.height, crop.left : crop.left + crop.width]


def _pad(pad: op.Pad, image: np.ndarray) -> np.ndarray:
    return np.pad(image, ((pad.top, pad.bottom), (pad.left, pad.right), (0, 0)))


def _resize(resize: op.Resize, image: np.ndarray) -> np.ndarray:
    height, width = image.shape[:2]
    if (height, width) == (resize.height, resize.width):
        return image
    if resize.kernel == "nearest-exact":
        rows = (2 * np.arange(resize.height) + 1) * height // (2 * resize.height)
        columns = (2 * np.arange(resize.width) + 1) * width // (2 * resize.width)
        return image.take(rows, axis=0).take(columns, axis=1)
    if image.dtype not in (np.uint8, np.float32, np.float64):
        raise BadRecipe(f"resizing needs uint8 or floats, but a Map returned {image.dtype}")
    size = (resize.width, resize.height)
    # Enlarging with the bilinear kernel is the same with and without antialiasing.
    shrinks = resize.height < height or resize.width < width
    if not (resize.antialias and resize.kernel in (_PILLOW_KERNELS if shrinks else ["bicubic"])):
        return cv2.resize(image, size, interpolation=_OPENCV_KERNELS[resize.kernel])
    kernel = _PILLOW_KERNELS[resize.kernel]
    if _is_rgb(image):
        return np.array(Image.fromarray(np.ascontiguousarray(image)).resize(size, kernel))
    planes = [Image.fromarray(plane).resize(size, kernel) for plane in np.moveaxis(image, 2, 0)]
    return np.dstack([np.asarray(plane) for plane in planes])


def _flip(flip: op.Flip, image: np.ndarray) -> np.ndarray:
    if image.dtype != np.uint8:  # OpenCV would convert some types
        return np.flip(image, int(flip.horizontal))
    return cv2.flip(image, int(flip.horizontal))


def _brightness(brightness: op.Brightness, image: np.ndarray) -> np.ndarray:
    return cv2.convertScaleAbs(_rgb(image), image, brightness.factor)


def _contrast(contrast: op.Contrast, image: np.ndarray) -> np.ndarray:
    red, green, blue, _ = cv2.sumElems(_rgb(image))
    to_red, to_green, to_blue = op.GREY_WEIGHTS
    mean = round((red * to_red + green * to_green + blue * to_blue) * 3 / image.size)
    return cv2.addWeighted(image, contrast.factor, image, 0, (1 - contrast.factor) * mean, image)


def _saturation(saturation: op.Saturation, image: np.ndarray) -> np.ndarray:
    return cv2.transform(_rgb(image), _TO_GREY + saturation.factor * (_IDENTITY - _TO_GREY))


def _hue(hue: op.Hue, image: np.ndarray) -> np.ndarray:
    # In floats: 8-bit HSV has only 180 hues.
    hsv = cv2.cvtColor(_rgb(image).astype(np.float32), cv2.COLOR_RGB2HSV)
    hsv[..., 0] = (hsv[..., 0] + 360 * hue.turns) % 360
    return cv2.convertScaleAbs(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB))


def _is_rgb(image: np.ndarray) -> bool:
    return image.dtype == np.uint8 and image.shape[2] == 3


def _rgb(image: np.ndarray) -> np.ndarray:
    if not _is_rgb(image):
        raise BadRecipe(
            f"colour transforms need uint8 RGB, but a Map returned {image.dtype} with "
            f"{image.shape[2]} channels; put the Map after them"
        )
    return image


_KERNELS: dict[type[op.Operation], Callable[[Any, np.ndarray], np.ndarray]] = {
    op.Crop: _crop,
    op.Pad: _pad,
    op.Resize: _resize,
    op.Flip: _flip,
    op.Brightness: _brightness,
    op.Contrast: _contrast,
    op.Saturation: _saturation,
    op.Hue: _hue,
}
