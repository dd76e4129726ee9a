"""Operations that leave every pixel of an image in its place."""

from dataclasses import dataclass

import numpy as np

from actors.operations.base import Operation
from actors.operations.geometry import Crop

GREY_WEIGHTS = (0.299, 0.587, 0.114)


@dataclass(slots=True)
class Brightness(Operation):
    """Turns x into f * x. Like every colour operation, it rounds and clips to uint8."""

    factor: float


@dataclass(slots=True)
class Contrast(Operation):
    """Turns x into f * x + (1 - f) * the image's mean grey, rounded."""

    factor: float


@dataclass(slots=True)
class Saturation(Operation):
    """Turns x into f * x + (1 - f) * the pixel's grey."""

    factor: float


@dataclass(slots=True)
class Hue(Operation):
    turns: float


@dataclass(slots=True)
class ChannelContrast(Operation):
    """Turns x into f * x + (1 - f) * the channel's mean."""

    factor: float


@dataclass(slots=True)
class HsvSaturation(Operation):
    """Multiplies S of HSV, up to 1."""

    factor: float


@dataclass(slots=True)
class Grey(Operation):
    channels: int = 3


@dataclass(slots=True)
class Solarize(Operation):
    """Inverts the values from `threshold` up."""

    threshold: float


@dataclass(slots=True)
class Posterize(Operation):
    bits: int


@dataclass(slots=True)
class Autocontrast(Operation):
    """Stretches each channel to the whole range."""


@dataclass(slots=True)
class Equalize(Operation):
    """Equalises each channel's histogram, by Pillow's rule."""


@dataclass(slots=True)
class Sharpness(Operation):
    """Blends x with a 3×3 mean that counts its centre five times. The border stays as it is."""

    factor: float


@dataclass(slots=True)
class Erase(Operation):
    area: Crop
    values: np.ndarray


@dataclass(slots=True)
class EqualizeGrey(Operation):
    """Grey level v becomes 255 * (pixels up to v - pixels of the lowest level) / (pixels - 1)."""


@dataclass(slots=True)
class Blur(Operation):
    """A Gaussian blur, over a kernel of odd sides."""

    sigma: float
    height: int
    width: int
    mirrored: bool
    """Whether borders are mirrored. Otherwise the image is black beyond them."""
