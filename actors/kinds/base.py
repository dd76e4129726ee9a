"""What a kind of field is, and what it is told by the recipe and the array library."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from actors.blocks import Cell
from actors.media import Picture
from actors.operations import Canvas, Follower, Sides

Coefficients = tuple[np.ndarray, np.ndarray]
"""float32 `offset` and `scale` for each channel, for (x - offset) * scale."""


@dataclass(frozen=True)
class Settings:
    """What a recipe says besides its operations."""

    train: bool = False
    exif: bool = True
    reduced: bool = False
    """Whether a JPEG may be decoded at a smaller scale."""
    channel_axis: int = -1
    """In a finished batch."""
    normalisation: Callable[[int], Coefficients] | None = None
    """For so many channels."""
    float_dtype: str = "float32"
    """Of finished images that hold floats."""
    as_stored: bool = False
    """Whether files keep their channels and number type, instead of becoming 8-bit RGB."""
    like_pillow: bool = False
    """Whether a file is refused if Pillow's `convert("RGB")` gives other pixels than we do."""
    finds_white: bool = False
    """Whether workers must bring white to 255 for it, in images that are not 8-bit."""
    one_hot: Callable[[np.ndarray], np.ndarray] | None = None
    label_dtype: str = "int64"
    label_offset: int = 0
    ignore_index: int | None = None
    side_multiple: int | None = None
    """If set, a batch's images are padded to the largest, rounded up to this."""
    max_boxes: int | None = None

    @property
    def label_fill(self) -> int:
        """In the borders that operations add to a label map, before the offset."""
        return 0 if self.ignore_index is None else self.ignore_index - self.label_offset


class Library(Protocol):
    """What finishing needs of an array library, on its device."""

    def send(self, array: np.ndarray) -> Any: ...

    def pixels(self, values: Any, coefficients: Coefficients | None, channel_axis: int) -> Any:
        """A new array from channels-last values, which may lie on a device."""

    def padded(
        self, images: Sequence[Any], sides: Sides, coefficients: Coefficients | None, axis: int
    ) -> Any:
        """As `pixels`, of H,W,C images that then get zeros below and to the right."""

    def floats(self, images: Any, dtype: str) -> Any:
        """Finished images in another floating-point type."""

    def indices(self, values: np.ndarray, offset: int, dtype: str) -> Any:
        """A new array."""

    def channels_last(self, images: Any, channel_axis: int) -> Any:
        """A view."""

    def blend(self, images: Any, share: float) -> None:
        """Keeps this share of each image, and takes the rest from the one before."""


KINDS: dict[str, type["Kind"]] = {}


@dataclass(frozen=True)
class Kind:
    """As such, a value that no operation changes and that stays on the host."""

    name: ClassVar[str]
    """By which a decoded block says what its column holds."""
    is_listed: ClassVar[bool] = False
    """Whether rows differ in shape, so that `collate` is given a list of them."""
    is_unmovable: bool = field(default=False, kw_only=True)
    """Whether it holds places in the image, but cannot follow when pixels move."""

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            KINDS[cls.name] = cls

    def collate(self, take: Callable[[bool], Any]) -> Any:
        """A batch's values. `take(alike)` stacks them, and can insist on one shape and type."""
        return np.require(take(True), requirements="W")

    def pad(self, values: Any, missing: int) -> Any:
        return np.concatenate([values, np.zeros((missing, *values.shape[1:]), values.dtype)])

    def finish(self, values: Any, real: int, settings: Settings, library: Library) -> Any:
        """What the user gets, or None to leave it out. Rows from `real` on are fillers."""
        return values


class Decoded(NamedTuple):
    values: np.ndarray
    applied: int = 0
    """How many of the sample's operations its reader has applied."""


class Leading(Kind, ABC):
    """What operations work on. It gives the canvas its sides, and has channels after them."""

    samples: ClassVar[str]
    """What a source of these is said to hold."""
    axes: ClassVar[str]
    dimensions: ClassVar[int]
    is_large: ClassVar[bool] = False
    """Whether one may take hundreds of megabytes, so that few are read at once."""

    @abstractmethod
    def open(self, cell: Cell, settings: Settings) -> tuple[Picture | Decoded, Canvas]: ...

    def collate(self, take: Callable[[bool], Any]) -> Any:
        return take(True)  # a view will do, since finishing copies

    def pad(self, values: Any, missing: int) -> Any:
        return values[[*range(len(values)), *[0] * missing]]  # as a device's tensor can do too

    def finish(self, values: Any, real: int, settings: Settings, library: Library) -> Any:
        coefficients = settings.normalisation and settings.normalisation(values.shape[-1])
        finished = library.pixels(values, coefficients or None, settings.channel_axis)
        finished[real:] = 0
        return finished


class Following(Kind, ABC):
    """What lies on the leading field, and follows the mappings of its geometry."""

    is_stored: ClassVar[bool] = True
    """Otherwise a recipe adds it, and it has no cell."""
    opens_late: ClassVar[bool] = False
    """Whether it needs the other followers to be open."""

    @abstractmethod
    def open(self, cell: Cell, canvas: Canvas, settings: Settings) -> Follower: ...

    def packed(self, follower: Any) -> np.ndarray:
        """What travels in the decoded block."""
        return np.asarray(follower.array())

    def unpacked(self, value: np.ndarray) -> np.ndarray:
        return value

    def fixed_shape(self, example: Sides, sides: list[int | None]) -> list[int | None] | None:
        """Of every finished row, given one and the image's sides. None if it is like an image."""
        return None
