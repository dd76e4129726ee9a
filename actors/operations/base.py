"""What an operation is, and the canvas on which a sample's operations are drawn."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from actors.blocks.failures import check_size
from actors.operations.mappings import Mapping, Sides
from actors.operations.timeline import Timeline


class Operation:
    """One concrete change of a sample, such as this crop or that factor. It holds no randomness.

    A subclass from outside defines its kernel as `run`. Every back end then runs it on the host.
    """

    __slots__ = ()

    def run(self, image: np.ndarray) -> np.ndarray:
        """Returns the changed pixels of one H,W,C image, which may be read-only."""
        raise NotImplementedError(f"{type(self).__name__} defines no method run")


class Geometry(Operation):
    """Moves pixels. Every other field of the sample follows its `mapping`."""

    __slots__ = ()

    def sides_after(self, sides: Sides) -> Sides:
        return sides

    def mapping(self, sides: Sides) -> Mapping:
        raise NotImplementedError  # an abstract class would slow every `isinstance` down


@dataclass(slots=True)
class PickFrames(Operation):
    """A video's first operation. All later ones apply to each of these frames."""

    numbers: Sequence[int]


class Follower(Protocol):
    """A field that lies on the image, as the operations so far leave it."""

    def follow(self, mapping: Mapping) -> None: ...

    def array(self) -> np.ndarray: ...

    def assign(self, value: Any, sides: Sides) -> None:
        """Takes what a user's function returned beside an image of these sides."""


class Partner(NamedTuple):
    """Another sample, which a transform may take pixels and objects from."""

    canvas: "Canvas"
    decode: Callable[[Any], np.ndarray | None]
    """Returns what a `Crop` keeps of the image, or None if the image proves bad."""


class Canvas:
    """The sample as the operations drawn so far leave it."""

    __slots__ = (
        "bucket",
        "followers",
        "is_normalised",
        "orientation",
        "partners",
        "planar",
        "sides",
        "timeline",
        "white",
    )

    def __init__(self, *sides: int, orientation: int = 1) -> None:
        self.sides = sides
        self.orientation = orientation
        """The EXIF orientation by which the image was turned when it was opened."""
        self.followers: dict[str, Follower] = {}
        self.partners: Sequence[Partner | None] = ()
        self.bucket: int | None = None
        """The number of the shape that the sample's step has."""
        self.timeline: Timeline | None = None
        """The frames to choose from, if the sample is a video."""
        self.planar = False
        """Whether a volume's slices are images of their own, which no operation may mix."""
        self.white: float | None = None
        """The value that stands for white, where a user's function has left it open to doubt."""
        self.is_normalised = False
        """Whether a `Normalize` will follow that takes 255 for white."""

    @property
    def height(self) -> int:
        return self.sides[-2]

    @property
    def width(self) -> int:
        return self.sides[-1]

    def apply(self, operation: Operation) -> None:
        if not isinstance(operation, Geometry):
            return
        before, self.sides = self.sides, operation.sides_after(self.sides)
        # A thin strip, resized by its short side, can become enormous.
        check_size(*self.sides[-2:])
        if self.followers:
            mapping = operation.mapping(before)
            for follower in self.followers.values():
                follower.follow(mapping)


Draw = Callable[[int, Canvas], Iterator[Operation]]
"""Yields the operations of the sample with this key. The caller applies each to the canvas."""
