"""The `cpu` back end's table of kernels. Each takes an operation and one sample's array."""

from collections.abc import Callable
from typing import Any

import numpy as np

from actors import operations as op
from actors.backends.cpu import any_type, colour, effects, geometry, volumes

KERNELS: dict[type[op.Operation], Callable[[Any, np.ndarray], np.ndarray]] = {
    op.Crop: geometry.crop,
    op.PadBy: geometry.pad,
    op.ResizeTo: geometry.resize,
    op.Flip: geometry.flip,
    op.Rotate: geometry.rotate,
    op.Affine: geometry.affine,
    op.BicubicAffine: geometry.affine,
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
    **effects.KERNELS,
}
_INTERPOLATING = {
    op.ResizeTo,
    op.Rotate,
    op.Affine,
    op.BicubicAffine,
    op.Deform,
    op.Blur,
    op.Perspective,
    op.Displace,
}


def execute(operation: op.Operation, image: np.ndarray) -> np.ndarray:
    kernel = KERNELS.get(type(operation)) or type(operation).run
    if image.shape[2] == 1 and kernel.__module__ == colour.__name__:
        result = kernel(operation, image.repeat(3, axis=2))
        result = result if type(operation) is op.Grey else result[..., 0].copy()
    elif type(operation) in _INTERPOLATING and not any_type.is_usual(image):
        result = any_type.interpolated(kernel, operation, image)
    else:
        result = kernel(operation, image)
    return result[..., None] if result.ndim == 2 else result  # OpenCV drops a lone channel
