"""Operations that move an image's pixels."""

from dataclasses import dataclass

import cv2
import numpy as np

from actors.operations.base import Geometry
from actors.operations.mappings import (
    Axes,
    Axis,
    Border,
    Displaced,
    Kernel,
    Linear,
    Sides,
    check_warpable,
    nearest_taps,
)

Colour = tuple[int, ...]
"""One value for all channels, or one for each."""


@dataclass(slots=True)
class Crop(Geometry):
    top: int
    left: int
    height: int
    width: int

    def sides_after(self, sides: Sides) -> Sides:
        return self.height, self.width

    def mapping(self, sides: Sides) -> Axes:
        return Axes(map(Axis.window, sides, (self.top, self.left), (self.height, self.width)))


@dataclass(slots=True)
class PadBy(Geometry):
    top: int
    bottom: int
    left: int
    right: int
    fill: Colour = (0,)
    border: Border = "constant"

    def sides_after(self, sides: Sides) -> Sides:
        return self.top + sides[0] + self.bottom, self.left + sides[1] + self.right

    def mapping(self, sides: Sides) -> Axes:
        starts, borders = (-self.top, -self.left), (self.border, self.border)
        return Axes(map(Axis.window, sides, starts, self.sides_after(sides), borders))


@dataclass(slots=True)
class ResizeTo(Geometry):
    """Resizes. Pixel centres lie at halves, except for "nearest", which takes floor(i * scale).

    The bicubic kernel has a = -0.75, or -0.5 with antialiasing, as in torch.
    """

    height: int
    width: int
    kernel: Kernel
    antialias: bool
    half_pixel: bool = True
    """Whether pixel centres lie at halves.

    Otherwise pixel i lies at i * scale, as in TensorFlow 1.
    """
    label_floors: bool = False
    """Whether label maps take the pixels that OpenCV's "nearest" would, whatever the kernel."""

    def sides_after(self, sides: Sides) -> Sides:
        return self.height, self.width

    def mapping(self, sides: Sides) -> Axes:
        kernel = "nearest" if self.label_floors or not self.half_pixel else self.kernel

        def axis(before: int, after: int) -> Axis:
            shift = 0 if self.half_pixel else (1 - after / before) / 2
            return Axis(nearest_taps(before, after, kernel), after / before, shift)

        return Axes(map(axis, sides, (self.height, self.width)))


@dataclass(slots=True)
class Flip(Geometry):
    horizontal: bool

    def mapping(self, sides: Sides) -> Axes:
        return Axes(map(Axis.whole, sides, (not self.horizontal, self.horizontal)))


@dataclass(slots=True)
class Affine(Geometry):
    matrix: np.ndarray
    """The 2×3 matrix from the result's (x, y, 1) to the source. Pixel centres are whole."""
    height: int
    width: int
    bilinear: bool
    fill: Colour = (0,)

    def sides_after(self, sides: Sides) -> Sides:
        return self.height, self.width

    def mapping(self, sides: Sides) -> Linear:
        check_warpable(*sides)
        return Linear(self.matrix, (self.height, self.width))


@dataclass(slots=True)
class BicubicAffine(Affine):
    """An affine warp with the bicubic kernel of a = -0.75."""


@dataclass(slots=True)
class Rotate(Geometry):
    """Rotates anticlockwise about the centre, on the same canvas."""

    degrees: float
    bilinear: bool
    fill: Colour = (0,)

    def as_affine(self, height: int, width: int) -> Affine:
        matrix = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), -self.degrees, 1)
        return Affine(matrix, height, width, self.bilinear, self.fill)

    def mapping(self, sides: Sides) -> Linear:
        return self.as_affine(*sides).mapping(sides)


@dataclass(slots=True)
class Deform(Geometry):
    """Takes each pixel from its own place plus a shift. Borders are mirrored."""

    shifts: np.ndarray
    """A coarse grid of (x, y) in pixels, which is enlarged bicubically over the image."""

    def mapping(self, sides: Sides) -> Displaced:
        return Displaced(self.shifts, sides)
