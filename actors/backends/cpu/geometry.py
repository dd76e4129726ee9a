"""The `cpu` back end's kernels that move pixels."""

from contextlib import AbstractContextManager, nullcontext
from typing import Literal

import cv2
import numpy as np
from PIL import Image

from actors import operations as op
from actors.blocks.failures import BadRecipe
from actors.operations.mappings import nearest_taps
from actors.process.settings import opencv_without_threads

_OPENCV_KERNELS = {
    "nearest": cv2.INTER_NEAREST,
    "bilinear": cv2.INTER_LINEAR,
    "bicubic": cv2.INTER_CUBIC,
}
_PILLOW_KERNELS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}


def crop(crop: op.Crop, image: np.ndarray) -> np.ndarray:
    return image[crop.top : crop.top + crop.height, crop.left : crop.left + crop.width]


def pad(pad: op.PadBy, image: np.ndarray) -> np.ndarray:
    if pad.border != "constant":
        return np.pad(image, [(pad.top, pad.bottom), (pad.left, pad.right), (0, 0)], pad.border)
    if image.dtype == np.uint8 and image.shape[2] == 3:
        sides = pad.top, pad.bottom, pad.left, pad.right
        return cv2.copyMakeBorder(
            image, *sides, cv2.BORDER_CONSTANT, value=fill_for(pad.fill, image)
        )
    height, width, channels = image.shape
    shape = pad.top + height + pad.bottom, pad.left + width + pad.right, channels
    padded = np.full(shape, fill_for(pad.fill, image), image.dtype)
    padded[pad.top : pad.top + height, pad.left : pad.left + width] = image
    return padded


def resize(resize: op.ResizeTo, image: np.ndarray) -> np.ndarray:
    height, width = image.shape[:2]
    method = resize_method(resize, (height, width))
    if method == "none":
        return image
    if resize.kernel == "nearest-exact":
        rows = nearest_taps(height, resize.height, resize.kernel)
        columns = nearest_taps(width, resize.width, resize.kernel)
        return image.take(rows, axis=0).take(columns, axis=1)
    if method == "antialiased":
        return _antialiased(resize, image)
    if method == "sampled":
        return _sampled(resize, image)
    size = resize.width, resize.height
    with _repeatably(resize, image):
        return cv2.resize(image, size, interpolation=_OPENCV_KERNELS[resize.kernel])


def _repeatably(resize: op.ResizeTo, image: np.ndarray) -> AbstractContextManager[None]:
    """Runs without OpenCV's threads, because its rounding depends on how they divide the image."""
    is_exact = image.dtype == np.uint8 and resize.kernel != "bicubic"
    return nullcontext() if is_exact else opencv_without_threads


def resize_method(
    resize: op.ResizeTo, sides: op.Sides
) -> Literal["none", "antialiased", "plain", "sampled"]:
    height, width = sides
    if (height, width) == (resize.height, resize.width):
        return "none"
    # Enlarging with the bilinear kernel is the same with and without antialiasing.
    shrinks = resize.height < height or resize.width < width
    if resize.antialias and resize.kernel in (_PILLOW_KERNELS if shrinks else ["bicubic"]):
        return "antialiased"
    return "plain" if resize.half_pixel else "sampled"


def _antialiased(resize: op.ResizeTo, image: np.ndarray) -> np.ndarray:
    kernel = _PILLOW_KERNELS[resize.kernel]
    size = resize.width, resize.height
    if image.dtype == np.uint8 and image.shape[2] == 3:
        return np.array(Image.fromarray(np.ascontiguousarray(image)).resize(size, kernel))
    planes = [Image.fromarray(plane).resize(size, kernel) for plane in np.moveaxis(image, 2, 0)]
    return np.dstack([np.asarray(plane) for plane in planes])


def _sampled(resize: op.ResizeTo, image: np.ndarray) -> np.ndarray:
    """Resizes by an affine warp, since `cv2.resize` has no choice of pixel centres."""
    matrix = np.array([[image.shape[1] / resize.width, 0, 0], [0, len(image) / resize.height, 0]])
    size = resize.width, resize.height
    flags = _OPENCV_KERNELS[resize.kernel] | cv2.WARP_INVERSE_MAP
    with opencv_without_threads:
        return cv2.warpAffine(image, matrix, size, None, flags, cv2.BORDER_REPLICATE)


def flip(flip: op.Flip, image: np.ndarray) -> np.ndarray:
    if image.dtype != np.uint8:  # OpenCV would convert some types
        return np.flip(image, int(flip.horizontal))
    return cv2.flip(image, int(flip.horizontal))


def rotate(rotate: op.Rotate, image: np.ndarray) -> np.ndarray:
    return affine(rotate.as_affine(*image.shape[:2]), image)


def affine(affine: op.Affine, image: np.ndarray) -> np.ndarray:
    mapping = affine.mapping(image.shape[:2])
    fill = fill_for(affine.fill, image)
    if not affine.bilinear:  # by the label map's own way, so that the two agree at ties
        places = mapping.sources
        return cv2.remap(image, places, None, cv2.INTER_NEAREST, None, cv2.BORDER_CONSTANT, fill)
    kernel = cv2.INTER_CUBIC if type(affine) is op.BicubicAffine else cv2.INTER_LINEAR
    size = affine.width, affine.height
    flags = kernel | cv2.WARP_INVERSE_MAP
    with opencv_without_threads:
        return cv2.warpAffine(image, affine.matrix, size, None, flags, cv2.BORDER_CONSTANT, fill)


def erase(erase: op.Erase, image: np.ndarray) -> np.ndarray:
    if erase.values.shape[-1] not in (1, image.shape[2]):
        raise BadRecipe(f"RandomErasing's value does not fit {image.shape[2]} channels")
    crop(erase.area, image)[...] = erase.values
    return image


def deform(deform: op.Deform, image: np.ndarray) -> np.ndarray:
    places = deform.mapping(image.shape[:2]).sources
    return cv2.remap(image, places, None, cv2.INTER_LINEAR, None, cv2.BORDER_REFLECT_101)


def blur_weights(blur: op.Blur) -> list[np.ndarray]:
    """Returns the horizontal and the vertical kernel, each as a column."""
    # Taps beyond four sigmas weigh under a hundredth of a grey level.
    reach = 2 * int(4 * blur.sigma + 0.5) + 1
    return [cv2.getGaussianKernel(min(n, reach), blur.sigma) for n in (blur.width, blur.height)]


def blur(blur: op.Blur, image: np.ndarray) -> np.ndarray:
    across, down = blur_weights(blur)
    border = cv2.BORDER_REFLECT_101 if blur.mirrored else cv2.BORDER_CONSTANT
    return cv2.sepFilter2D(image, -1, across, down, borderType=border)


def fill_for(fill: op.Colour, image: np.ndarray) -> op.Colour:
    if len(fill) not in (1, image.shape[2]):
        raise BadRecipe(f"the fill {fill} does not fit an image of {image.shape[2]} channels")
    return fill * (image.shape[2] // len(fill))
