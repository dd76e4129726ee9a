"""Concrete operations: this crop, that factor. Chance was spent before they were made."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

if TYPE_CHECKING:
    from actors.label_maps import LabelMap

GREY_WEIGHTS = (0.299, 0.587, 0.114)

Kernel = Literal["nearest", "nearest-exact", "bilinear", "bicubic"]
Border = Literal["constant", "edge", "reflect", "symmetric"]
Colour = tuple[int, ...]
"""One value for all channels, or one for each."""


@dataclass(slots=True)
class Canvas:
    """The sample as the operations drawn so far leave it."""

    height: int
    width: int
    labels: "LabelMap | None" = None


class Operation:
    __slots__ = ()

    def reshape(self, canvas: Canvas) -> None:
        """Record on `canvas` what this operation does to the image's size."""


Draw = Callable[[int, Canvas], Iterator[Operation]]
"""Yields the operations of the sample with this key. The caller keeps the canvas current."""


@dataclass(slots=True)
class Crop(Operation):
    top: int
    left: int
    height: int
    width: int

    def reshape(self, canvas: Canvas) -> None:
        canvas.height, canvas.width = self.height, self.width


@dataclass(slots=True)
class Pad(Operation):
    top: int
    bottom: int
    left: int
    right: int
    fill: Colour = (0,)
    border: Border = "constant"

    def reshape(self, canvas: Canvas) -> None:
        canvas.height += self.top + self.bottom
        canvas.width += self.left + self.right


@dataclass(slots=True)
class Resize(Operation):
    """Pixel centres lie at halves, except for "nearest", which takes floor(i * scale).

    The bicubic kernel has a = -0.75, or -0.5 with antialiasing, as in torch.
    """

    height: int
    width: int
    kernel: Kernel
    antialias: bool
    half_pixel: bool = True
    """Otherwise output pixel i lies at i * scale, as in TensorFlow 1."""
    label_floors: bool = False
    """Whether a label map takes "nearest", as OpenCV does, instead of "nearest-exact"."""
    partial: bool = False
    """Whether only what a following crop keeps may be resampled, which can move a value by 1."""

    def reshape(self, canvas: Canvas) -> None:
        canvas.height, canvas.width = self.height, self.width


@dataclass(slots=True)
class Flip(Operation):
    horizontal: bool


@dataclass(slots=True)
class Rotate(Operation):
    """Anticlockwise about the centre, on the same canvas."""

    degrees: float
    bilinear: bool
    fill: Colour = (0,)


@dataclass(slots=True)
class Affine(Operation):
    matrix: np.ndarray
    """2×3, from (x, y, 1) of the result to the source, with pixel centres at whole numbers."""
    height: int
    width: int
    bilinear: bool
    fill: Colour = (0,)

    def reshape(self, canvas: Canvas) -> None:
        canvas.height, canvas.width = self.height, self.width


@dataclass(slots=True)
class Deform(Operation):
    """Each pixel comes from its own place plus a shift. Borders are mirrored."""

    shifts: np.ndarray
    """A coarse grid of (x, y) in pixels, which is enlarged bicubically over the image."""


@dataclass(slots=True)
class Brightness(Operation):
    """f * x. Like every colour operation, it rounds and clips to uint8."""

    factor: float


@dataclass(slots=True)
class Contrast(Operation):
    """f * x + (1 - f) * round(mean grey)."""

    factor: float


@dataclass(slots=True)
class Saturation(Operation):
    """f * x + (1 - f) * grey."""

    factor: float


@dataclass(slots=True)
class Hue(Operation):
    turns: float


@dataclass(slots=True)
class ChannelContrast(Operation):
    """f * x + (1 - f) * the channel's mean."""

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
    """Each channel's histogram, by Pillow's rule."""


@dataclass(slots=True)
class Sharpness(Operation):
    """f * x + (1 - f) * a 3×3 mean that counts its centre five times. The border stays."""

    factor: float


@dataclass(slots=True)
class Erase(Operation):
    area: Crop
    values: np.ndarray
    """They broadcast to the area."""


@dataclass(slots=True)
class EqualizeGrey(Operation):
    """Grey level v becomes 255 * (pixels up to v - pixels of the lowest level) / (pixels - 1)."""


@dataclass(slots=True)
class Blur(Operation):
    """Gaussian, over a kernel of odd sides."""

    sigma: float
    height: int
    width: int
    mirrored: bool
    """Otherwise the image is black beyond its borders."""


@dataclass(slots=True)
class Fork(Operation):
    """The last operation: several views go on from here, each with operations of its own."""

    views: Mapping[str, Sequence[Callable[[Canvas], Iterator[Operation]]]]
    """Those of one name are joined along the channels."""


@dataclass(slots=True)
class UserFunction(Operation):
    """Runs on the host, on the whole sample. Its output's size is known only afterwards."""

    function: Callable[[dict[str, Any]], Any]
