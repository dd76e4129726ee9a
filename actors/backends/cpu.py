"""The `cpu` back end: libjpeg-turbo and OpenCV, one image at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from actors import operations as op
from actors.backends import cpu_colour, cpu_geometry
from actors.images import Picture

_SHRINKS = 1, 2, 4, 8
_KERNELS: dict[type[op.Operation], Callable[[Any, np.ndarray], np.ndarray]] = {
    op.Crop: cpu_geometry.crop,
    op.Pad: cpu_geometry.pad,
    op.Resize: cpu_geometry.resize,
    op.Flip: cpu_geometry.flip,
    op.Rotate: cpu_geometry.rotate,
    op.Affine: cpu_geometry.affine,
    op.Erase: cpu_geometry.erase,
    op.Deform: cpu_geometry.deform,
    op.Blur: cpu_geometry.blur,
    op.Brightness: cpu_colour.brightness,
    op.Contrast: cpu_colour.contrast,
    op.ChannelContrast: cpu_colour.channel_contrast,
    op.Saturation: cpu_colour.saturation,
    op.HsvSaturation: cpu_colour.hsv_saturation,
    op.Hue: cpu_colour.hue,
    op.Grey: cpu_colour.grey,
    op.EqualizeGrey: cpu_colour.equalize_grey,
    op.Solarize: cpu_colour.solarize,
    op.Posterize: cpu_colour.posterize,
    op.Autocontrast: cpu_colour.autocontrast,
    op.Equalize: cpu_colour.equalize,
    op.Sharpness: cpu_colour.sharpness,
}


def render(picture: Picture, operations: Sequence[op.Operation]) -> np.ndarray:
    image, rest = decode(picture, operations)
    return run(rest, image)


def decode(
    picture: Picture, operations: Sequence[op.Operation], reduced: bool = False
) -> tuple[np.ndarray, Sequence[op.Operation]]:
    """What a leading crop keeps, and the operations that are left."""
    crop = first_crop(picture, operations)
    rest = operations[1:] if operations and operations[0] is crop else operations
    if reduced and rest and type(resize := rest[0]) is op.Resize:
        room = min(crop.height // resize.height, crop.width // resize.width)
        return picture.decode(crop, max(n for n in _SHRINKS if n <= max(room, 1))), rest
    return picture.decode(crop), rest


def first_crop(picture: Picture, operations: Sequence[op.Operation]) -> op.Crop:
    first = operations[0] if operations else None
    return first if type(first) is op.Crop else op.Crop(0, 0, picture.height, picture.width)


def run(operations: Sequence[op.Operation], image: np.ndarray) -> np.ndarray:
    """H,W,C in and out. The input may be overwritten, unless it is read-only."""
    rest = list(reversed(operations))
    while rest:
        operation = rest.pop()
        if type(operation) is op.Resize and operation.partial and _is_rgb(image):
            kept = rest.pop() if rest and type(rest[-1]) is op.Crop else None
            assert kept is None or type(kept) is op.Crop
            image = cpu_geometry.resize(operation, image, kept)
            continue
        if not image.flags.writeable and type(operation) in (op.Brightness, op.Contrast, op.Erase):
            image = image.copy()
        image = execute(operation, image)
    return image


def execute(operation: op.Operation, image: np.ndarray) -> np.ndarray:
    kernel = _KERNELS[type(operation)]
    if image.shape[2] == 1 and kernel.__module__ == cpu_colour.__name__:
        result = kernel(operation, image.repeat(3, axis=2))
        result = result if type(operation) is op.Grey else result[..., 0].copy()
    else:
        result = kernel(operation, image)
    return result if result.ndim == 3 else result[..., None]  # OpenCV drops a lone channel


def _is_rgb(image: np.ndarray) -> bool:
    return image.dtype == np.uint8 and image.shape[2] == 3
