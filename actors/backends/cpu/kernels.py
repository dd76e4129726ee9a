"""The `cpu` back end's table of kernels. Each takes an operation and one sample's array."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from actors import operations as op
from actors.backends.cpu import colour, geometry, volumes

KERNELS: dict[type[op.Operation], Callable[[Any, np.ndarray], np.ndarray]] = {
    op.Crop: geometry.crop,
    op.Pad: geometry.pad,
    op.Resize: geometry.resize,
    op.Flip: geometry.flip,
    op.Rotate: geometry.rotate,
    op.Affine: geometry.affine,
    op.Erase: geometry.erase,
    op.Deform: geometry.deform,
    op.Blur: geometry.blur,
    op.Brightness: colour.brightness,
    op.Contrast: colour.contrast,
    op.ChannelContrast: colour.channel_contrast,
    op.Saturation: colour.saturation,
    op.HsvSaturation: colour.hsv_saturation,
    op.Hue: colour.hue,
    op.Grey: colour.grey,
    op.EqualizeGrey: colour.equalize_grey,
    op.Solarize: colour.solarize,
    op.Posterize: colour.posterize,
    op.Autocontrast: colour.autocontrast,
    op.Equalize: colour.equalize,
    op.Sharpness: colour.sharpness,
    op.Window: volumes.window,
    op.Zoom: volumes.zoom,
    op.Mirror: volumes.mirror,
    op.Noise: volumes.noise,
    op.Smooth: volumes.smooth,
    op.Intensity: volumes.intensity,
}


def run(operations: Sequence[op.Operation], image: np.ndarray) -> np.ndarray:
    """The input may be overwritten, unless it is read-only."""
    rest = list(reversed(operations))
    while rest:
        operation = rest.pop()
        if type(operation) is op.Resize and operation.partial and _is_rgb(image):
            kept = rest.pop() if rest and type(rest[-1]) is op.Crop else None
            assert kept is None or type(kept) is op.Crop
            image = geometry.resize(operation, image, kept)
            continue
        if not image.flags.writeable and type(operation) in (op.Brightness, op.Contrast, op.Erase):
            image = image.copy()
        image = execute(operation, image)
    return image


def execute(operation: op.Operation, image: np.ndarray) -> np.ndarray:
    kernel = KERNELS[type(operation)]
    if image.shape[2] == 1 and kernel.__module__ == colour.__name__:
        result = kernel(operation, image.repeat(3, axis=2))
        result = result if type(operation) is op.Grey else result[..., 0].copy()
    else:
        result = kernel(operation, image)
    return result[..., None] if result.ndim == 2 else result  # OpenCV drops a lone channel


def _is_rgb(image: np.ndarray) -> bool:
    return image.dtype == np.uint8 and image.shape[2] == 3
