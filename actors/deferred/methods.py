"""Pillow's methods on deferred pixels. Each takes the usual arguments, and declines the others."""

import ctypes
from math import isfinite
from operator import index
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from actors.deferred import examples, kernels, pixels
from actors.deferred.examples import agreement
from actors.deferred.kernels import Declined, Surface, doubles
from actors.deferred.patches import patch
from actors.deferred.pixels import REACHES, Pixels
from actors.deferred.storage import any_pixels, deferred_pixels, has_pixels

NEAREST, BILINEAR, BICUBIC = (Image.Resampling[name] for name in ("NEAREST", "BILINEAR", "BICUBIC"))
_AFFINE = Image.Transform.AFFINE
_FLIPS = {Image.Transpose.FLIP_LEFT_RIGHT: True, Image.Transpose.FLIP_TOP_BOTTOM: False}
_LARGEST_FACTOR = 1000  # so that no sum leaves the range of an integer


def copy(self: Any) -> Any:
    return self._new(deferred_pixels(self))


def convert(self: Any, mode: str | None = None) -> Any:
    if mode not in ("RGB", "L") or "transparency" in self.info:
        raise Declined
    source = deferred_pixels(self)
    if mode == "L" and source.mode == "RGB":
        return self._new(pixels.of_rgb(mode, kernels.run("pillow_grey", source.whole())))
    return self._new(source.as_mode(mode))


def crop(self: Any, box: Any) -> Any:
    left, top, right, bottom = (int(round(box[at])) for at in range(len(box)))  # noqa: RUF046
    if not (0 <= left < right <= self.width and 0 <= top < bottom <= self.height):
        raise Declined
    return self._new(deferred_pixels(self).cropped((left, top, right, bottom)))


def resize(
    self: Any, size: Any, resample: Any = None, box: Any = None, reducing_gap: Any = None
) -> Any:
    reach = REACHES.get(BICUBIC if resample is None else index(resample))  # type: ignore[call-overload]
    if not reach or box is not None or reducing_gap is not None:
        raise Declined
    if (size := _size(size)) == self.size:
        return copy(self)
    return self._new(any_pixels(self).resized(size, reach))


def transpose(self: Any, method: Any) -> Any:
    if index(method) not in _FLIPS:
        raise Declined
    return self._new(deferred_pixels(self).flipped(_FLIPS[method]))


def tobytes(self: Any) -> bytes:
    return deferred_pixels(self).tobytes()


def histogram(self: Any, mask: Any = None) -> list[int]:
    if mask is not None:
        raise Declined
    source = deferred_pixels(self)
    counts = np.empty(256 * len(source.mode), np.uint32)
    kernels.write("pillow_histogram", source.whole(), counts.ctypes.data, doubles(len(source.mode)))
    return counts.tolist()


def point(self: Any, lut: Any) -> Any:
    source = deferred_pixels(self)
    if type(lut) is not list or len(lut) != 256 * len(source.mode):
        raise Declined
    try:
        tables = bytes(lut)
    except ValueError:  # `equalize` goes a little beyond 255
        tables = bytes(min(level, 255) if level < 1 << 31 else -1 for level in lut)
    return _through(self, source, "pillow_point", tables * (3 // len(source.mode)))


def filter(self: Any, filter: Any) -> Any:
    if filter is ImageFilter.SMOOTH:
        _, divisor, offset, weights = filter.filterargs
        return _through(self, any_pixels(self), "pillow_filter", doubles(divisor, offset, *weights))
    if type(filter) is not ImageFilter.GaussianBlur or not isinstance(filter.radius, int | float):
        raise Declined
    return _through(self, any_pixels(self), "pillow_blur", doubles(filter.radius, filter.radius))


def transform(
    self: Any,
    size: Any,
    method: Any,
    data: Any,
    resample: Any = NEAREST,
    fill: int = 1,
    fillcolor: Any = None,
) -> Any:
    if index(method) != _AFFINE or index(resample) not in (NEAREST, BILINEAR, BICUBIC):
        raise Declined
    if type(data) not in (tuple, list) or len(data) != 6 or not all(map(isfinite, data)):
        raise Declined
    size = _size(size)
    arguments = doubles(*data, resample, _word(fillcolor, self.mode))
    source = (deferred_pixels if resample == NEAREST else any_pixels)(self)
    result = kernels.run("pillow_affine", source.whole(), arguments, size)
    return self._new(pixels.of_rgb(source.mode, result))


def blend(im1: Any, im2: Any, alpha: float) -> Any:
    base, target = deferred_pixels(im1), any_pixels(im2)
    if (base.mode, base.size) != (target.mode, target.size) or not abs(alpha) < _LARGEST_FACTOR:
        raise Declined
    start = base.whole()
    return _through(im1, target, "pillow_blend", doubles(alpha) + start.pack())


def start_brightness(self: Any, image: Any) -> None:
    if not has_pixels(image):
        raise Declined
    _start_from_level(self, image, 0)


def start_contrast(self: Any, image: Any) -> None:
    if "transparency" in image.info:
        raise Declined
    grey = kernels.run("pillow_grey", any_pixels(image).whole())
    total = ctypes.c_uint64()
    kernels.write("sum", grey, ctypes.addressof(total))
    _start_from_level(self, image, int(total.value // 3 / (grey.width * grey.height) + 0.5))


def turn_hue(image: Any, shift: int) -> Any:
    """Converts to HSV, adds `shift` to the hue modulo 256, and converts back."""
    if image.mode != "RGB" or "transparency" in image.info:
        raise Declined
    return _through(image, any_pixels(image), "pillow_hue", doubles(shift % 256))


def _start_from_level(enhancer: Any, image: Any, level: int) -> None:
    enhancer.image = image
    enhancer.degenerate = Image.Image()._new(pixels.of_level(image.mode, image.size, level))  # type: ignore[arg-type]


def _through(image: Any, source: Pixels, kernel: str, arguments: bytes) -> Any:
    return image._new(pixels.of_rgb(source.mode, kernels.run(kernel, source.whole(), arguments)))


def _size(size: Any) -> tuple[int, int]:
    if type(size) not in (tuple, list):
        raise Declined
    width, height = map(index, size)
    if not kernels.fits((width, height)):
        raise Declined
    return width, height


def _word(colour: Any, mode: str) -> int:
    """Packs a fill colour's three levels into an integer, the first in the lowest byte."""
    if colour is None or (type(colour) is int and colour == 0):
        return 0
    levels = (colour,) if type(colour) is int else colour
    if type(levels) is not tuple or [*map(type, levels)] != [int] * len(mode):
        raise Declined
    return int.from_bytes(bytes(levels) * (3 // len(mode)), "little")


def _degenerate_of(start: Any, image: Image.Image) -> Any:
    start(enhancer := ImageEnhance._Enhance(), image)
    return enhancer.degenerate


def _blending(alpha: float) -> Any:
    other = pixels.of_rgb("RGB", Surface.of(examples.array()[::-1].copy()))
    return lambda blend, image: blend(image, image._new(other), alpha)


def install() -> None:
    sizes = (31, 29), (90, 67), (66, 20), (50, 7)  # Pillow starts the last two downwards, or not
    slants = (0.9, 0.3, -4.1, -0.1, 1.1, 0.7), (1, 0.1, 0, 0, 1, 0), (1, 0, 0, -0.3, 1, 2.2)
    checks = {
        copy: agreement(()),
        convert: agreement(("L",), ("RGB",)),
        crop: agreement(((0.5, 1.5, 30.5, 21),)),
        resize: agreement(*((size, filter) for size in sizes for filter in REACHES)),
        transpose: agreement(*((flip,) for flip in _FLIPS)),
        tobytes: agreement(()),
        histogram: agreement(()),
        point: agreement(([level // 2 for level in range(768)],)),
        filter: agreement(
            (ImageFilter.SMOOTH,), *((ImageFilter.GaussianBlur(r),) for r in (0.7, 1.9))
        ),
        transform: agreement(
            *(
                ((60, 40), _AFFINE, m, f, 1, (1, 2, 3))
                for m in slants
                for f in (NEAREST, BILINEAR, BICUBIC)
            )
        ),
    }
    for method, check in checks.items():
        patch(Image.Image, method.__name__, method, check)  # type: ignore[arg-type]
    patch(Image, "blend", blend, agreement(*map(_blending, (0.1, 0.3, 0.7, 1.2, 1.9))))
    patch(ImageEnhance.Brightness, "__init__", start_brightness, agreement(_degenerate_of))
    patch(ImageEnhance.Contrast, "__init__", start_contrast, agreement(_degenerate_of))
