"""Concrete operations: this crop, that factor. Chance was spent before they were made."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from actors.label_maps import LabelMap

GREY_WEIGHTS = (0.299, 0.587, 0.114)

Kernel = Literal["nearest", "nearest-exact", "bilinear", "bicubic"]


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
    """Adds black borders."""

    top: int
    bottom: int
    left: int
    right: int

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

    def reshape(self, canvas: Canvas) -> None:
        canvas.height, canvas.width = self.height, self.width


@dataclass(slots=True)
class Flip(Operation):
    horizontal: bool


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
class UserFunction(Operation):
    """Runs on the host, on the whole sample. Its output's size is known only afterwards."""

    function: Callable[[dict[str, Any]], Any]
