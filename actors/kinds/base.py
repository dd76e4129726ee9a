"""What a kind of field is, and what it is told by the recipe and the array library."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from actors.blocks import Cell
from actors.codecs import Picture
from actors.codecs.video import Clip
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
    normalisation: Callable[[int], Coefficients] | None = None
    float_dtype: str = "float32"
    as_stored: bool = False
    """Whether files keep their channels and number type, instead of becoming 8-bit RGB."""
    like_pillow: bool = False
    """Whether a file is refused if Pillow's `convert("RGB")` gives other pixels than we do."""
    finds_white: bool = False
    """Whether workers must scale images that are not 8-bit so that white is 255."""
    one_hot: Callable[[np.ndarray], np.ndarray] | None = None
    label_dtype: str = "int64"
    label_offset: int = 0
    ignore_index: int | None = None
    side_multiple: int | None = None
    """If set, a batch's images are padded to the largest, rounded up to a multiple of this."""
    max_boxes: int | None = None
    clips: int = 1
    """How many rows each video has, one after the other."""

    @property
    def label_fill(self) -> int:
        """The value in the borders that operations add to a label map, before the offset."""
        return 0 if self.ignore_index is None else self.ignore_index - self.label_offset


class ArrayLibrary(Protocol):
    """What finishing needs of an array library, on its device."""

    def send(self, array: np.ndarray) -> Any: ...

    def pixels(self, values: Any, coefficients: Coefficients | None, channel_axis: int) -> Any:
        """Returns channels-last values as a new array, normalised and in the recipe's layout."""

    def padded(
        self, images: Sequence[Any], sides: Sides, coefficients: Coefficients | None, axis: int
    ) -> Any:
        """Works like `pixels`, on H,W,C images that then get zeros below and to the right."""

    def floats(self, images: Any, dtype: str) -> Any:
        """Returns finished images in another floating-point type."""

    def indices(self, values: np.ndarray, offset: int, dtype: str) -> Any:
        """Returns `values + offset` as a new array of this type."""

    def channels_last(self, images: Any, channel_axis: int) -> Any:
        """Returns a view of the images with the channels last."""

    def blend(self, images: Any, share: float) -> None:
        """Keeps this share of each image, and takes the rest from the one before."""


class FieldRows(Protocol):
    """The rows of one field that go into a batch."""

    def stack(self, *, any_dtype: bool = False) -> Any:
        """Returns the rows as one array, or as a list if they are not numbers.

        Unequal shapes are an error. So are unequal types, unless `any_dtype` is true.
        """

    def split(self) -> Sequence["FieldRows"]:
        """Returns each row alone. Every field whose rows differ in shape is collated this way."""


@dataclass(frozen=True)
class Kind:
    """A kind of field.

    This base is a value that no operation changes, and that stays on the host.
    """

    name: ClassVar[str]
    """The kind's name in messages."""
    is_unmovable: bool = field(default=False, kw_only=True)
    """Whether it holds places in the image, but cannot follow when pixels move."""

    def collate(self, rows: FieldRows) -> Any:
        """Returns the values of a batch, before padding and finishing."""
        return np.require(rows.stack(), requirements="W")

    def pad(self, values: Any, missing: int) -> Any:
        return np.concatenate([values, np.zeros((missing, *values.shape[1:]), values.dtype)])

    def finish(self, values: Any, real: int, settings: Settings, library: ArrayLibrary) -> Any:
        """Returns the batch's field, or None to leave it out. Rows from `real` on are fillers."""
        return values


class RawArray(NamedTuple):
    values: np.ndarray
    applied: int = 0
    """How many of the sample's operations its reader has applied."""


Content = Picture | Clip | RawArray
"""A media field's value once it is opened."""


class Media(Kind, ABC):
    """A field that transforms work on, such as an image. Its channels come after its sides."""

    samples: ClassVar[str]
    """The word for several of these in messages, such as "images"."""
    axes: ClassVar[str]
    dimensions: ClassVar[int]
    is_large: ClassVar[bool] = False
    """Whether one may take hundreds of megabytes, so that few are read at once."""

    @abstractmethod
    def open(self, cell: Cell, settings: Settings) -> tuple[Content, Canvas]: ...

    def collate(self, rows: FieldRows) -> Any:
        return rows.stack()  # a view will do, since finishing copies

    def pad(self, values: Any, missing: int) -> Any:
        return values[[*range(len(values)), *[0] * missing]]  # as a device's tensor can do too

    def finish(self, values: Any, real: int, settings: Settings, library: ArrayLibrary) -> Any:
        coefficients = settings.normalisation and settings.normalisation(values.shape[-1])
        finished = library.pixels(values, coefficients or None, settings.channel_axis)
        finished[real:] = 0
        return finished


@dataclass(frozen=True)
class Attached(Kind, ABC):
    """A field that lies on a media field and follows its geometry, such as a label map or boxes."""

    attached_to: str | None = field(default=None, kw_only=True)
    """The media field that it lies on. The default is the schema's first."""
    is_stored: ClassVar[bool] = True
    """Whether the source holds it. Otherwise a recipe adds it."""
    opens_late: ClassVar[bool] = False
    """Whether it needs the other followers to be open."""

    @abstractmethod
    def open(self, cell: Cell, canvas: Canvas, settings: Settings) -> Follower: ...

    def packed(self, follower: Any) -> np.ndarray:
        """Returns what travels in the decoded block."""
        return np.asarray(follower.array())

    def unpacked(self, value: np.ndarray) -> np.ndarray:
        return value

    def fixed_shape(self, example: Sides, sides: list[int | None]) -> list[int | None] | None:
        """Returns the shape of a finished row, or None if that is the image's.

        `example` is the shape of one row, and `sides` are the image's.
        """
        return None
