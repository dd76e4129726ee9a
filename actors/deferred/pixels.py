"""Pixels that are made only when they are needed, and only as far as they are needed.

They take the place of Pillow's own storage inside an ordinary `Image`. They never change.
"""

from collections.abc import Callable
from math import ceil, floor
from typing import ClassVar

import numpy as np
from PIL import Image

from actors.deferred import kernels
from actors.deferred.kernels import Box, Declined, PillowSize, Surface
from actors.operations.mappings import pillow_starts_down

Render = Callable[[Box], Surface]

REACHES = {Image.Resampling.BILINEAR: 1, Image.Resampling.BICUBIC: 2, Image.Resampling.LANCZOS: 3}
_MOST_STEPS = 12  # that wait, since each will take some frames of the stack


class Pixels:
    """An image in mode RGB or L. It has three channels in both, so one set of kernels serves."""

    readonly = 0

    def __init__(self, mode: str, size: PillowSize, render: Render, steps: int = 0) -> None:
        self.mode, self.size, self._render, self._steps = mode, size, render, steps
        if steps > _MOST_STEPS:
            self._render, self._steps = self.whole().part, 0

    def whole(self) -> Surface:
        return self._render((0, 0, *self.size))

    def tobytes(self) -> bytes:
        array = np.asarray(self.whole())
        return (array if self.mode == "RGB" else array[..., 0]).tobytes()

    def as_mode(self, mode: str) -> "Pixels":
        return Pixels(mode, self.size, self._render, self._steps)

    def cropped(self, crop: Box) -> "Pixels":
        left, top, right, bottom = crop

        def render(box: Box) -> Surface:
            return self._render((box[0] + left, box[1] + top, box[2] + left, box[3] + top))

        return Pixels(self.mode, (right - left, bottom - top), render, self._steps + 1)

    def flipped(self, horizontal: bool) -> "Pixels":
        width, height = self.size

        def render(box: Box) -> Surface:
            left, top, right, bottom = box
            if horizontal:
                left, right = width - right, width - left
            else:
                top, bottom = height - bottom, height - top
            source = self._render((left, top, right, bottom))
            return kernels.run("flip", source, kernels.doubles(horizontal))

        return Pixels(self.mode, self.size, _Once(render, self.size), self._steps + 1)

    def resized(self, size: PillowSize, reach: int) -> "Pixels":
        (width, height), (new_width, new_height) = self.size, size
        down_first = pillow_starts_down((height, width), (new_height, new_width))
        if down_first is None:
            raise Declined

        def render(box: Box) -> Surface:
            left, right = _reached(box[0], box[2], width, new_width, reach)
            top, bottom = _reached(box[1], box[3], height, new_height, reach)
            rows, columns = (height, new_height, top, box[1]), (width, new_width, left, box[0])
            arguments = kernels.doubles(reach, down_first, *rows, *columns)
            source = self._render((left, top, right, bottom))
            try:
                return kernels.run("resize_antialiased_part", source, arguments, _size_of(box))
            except Declined:
                raise MemoryError from None

        return Pixels(self.mode, size, _Once(render, size), self._steps + 1)


def of_rgb(mode: str, image: Surface) -> Pixels:
    """Wraps memory that nothing will change."""
    return Pixels(mode, (image.width, image.height), image.part)


def of_level(mode: str, size: PillowSize, level: int) -> Pixels:
    """Returns an even grey, which takes the memory of one row."""
    row = Surface.empty(size[0], 1)
    row.owner.fill(level)
    return of_rgb(mode, Surface(row.address, 0, size[1], size[0], row))


def of_jpeg(
    file: bytes, mode: str, size: PillowSize, decode: Callable[[bytes], np.ndarray]
) -> Pixels:
    """Defers a JPEG whose markers are sound. If its scan proves irregular, `decode` is used."""

    def render(box: Box) -> Surface:
        part = Surface.empty(*_size_of(box))
        return (
            part
            if kernels.decode(file, box[0], box[1], part)
            else Surface.of(decode(file)).part(box)
        )

    return Pixels(mode, size, _Decoding(render, size))


class _Once:
    """Makes the part that is asked for. When another is asked for, it makes and keeps the whole."""

    starts_whole = False

    def __init__(self, render: Render, size: PillowSize) -> None:
        self._whole = 0, 0, *size
        self._state: tuple[Render | None, tuple[Box, Surface] | None] = render, None
        """The function and what it has made, in one attribute so that threads see both change."""

    def __call__(self, box: Box) -> Surface:
        render, made = self._state
        if render and not (made and _contains(made[0], box)):
            area = self._whole if made or self.starts_whole else box
            made = area, render(area)
            self._state = None if area == self._whole else render, made  # None frees the input
        assert made
        area, image = made
        if area == box:
            return image
        return image.part((box[0] - area[0], box[1] - area[1], box[2] - area[0], box[3] - area[1]))


class _Decoding(_Once):
    """Decodes a whole image at once if the image before had several views, as this one will."""

    starts_whole: ClassVar[bool] = False  # type: ignore[misc]
    _first: Box | None = None

    def __call__(self, box: Box) -> Surface:
        image = super().__call__(box)
        self._first = self._first or box
        if _Decoding.starts_whole != (has_views := box != self._first):
            _Decoding.starts_whole = has_views
        return image


def _reached(start: int, stop: int, before: int, after: int, reach: int) -> tuple[int, int]:
    """Returns the span of input pixels that these output pixels need, with a margin of one."""
    scale = before / after
    support = reach * max(scale, 1)
    first, last = (start + 0.5) * scale - support, (stop - 0.5) * scale + support
    return max(floor(first) - 1, 0), min(ceil(last) + 1, before)


def _contains(outer: Box, box: Box) -> bool:
    return outer[0] <= box[0] and outer[1] <= box[1] and box[2] <= outer[2] and box[3] <= outer[3]


def _size_of(box: Box) -> PillowSize:
    return box[2] - box[0], box[3] - box[1]
