"""Transforms that change an image's scale and keep its proportions, as detectors need."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from actors import operations as op
from actors.kinds import ImageOfAnySize, PixelMask, Settings
from actors.kinds.any_size import PIXEL_MASK
from actors.kinds.objects import PerObject
from actors.kinds.schema import IMAGE, Schema
from actors.operations import Canvas, Operation, Sides
from ingest import arguments
from ingest.errors import ConfigError
from ingest.transforms.base import GeometryTransform, Size, TrainerTransform
from ingest.transforms.geometry.basic import Fill, Resizing, colour_of
from ingest.transforms.rng import Rng


class Scaling(Resizing):
    def _resize(self, height: float, width: float) -> op.ResizeTo:
        return super()._resize(max(1, int(height)), max(1, int(width)))

    def _placed(
        self, before: Sides, after: Sides, corner: Sides, frame: Sides, fill: op.Colour
    ) -> list[Operation]:
        """Yields the operations that resize to `after`, and put its corner at `corner` of a frame.

        What the frame would cut off is cropped first, and so neither decoded nor resized.
        """
        rows, columns = map(_visible, before, after, corner, frame)
        (top, height, above, below), (left, width, ahead, behind) = rows, columns
        steps: list[Operation] = [
            op.Crop(top, left, height, width),
            self._resize(frame[0] - above - below, frame[1] - ahead - behind),
        ]
        if above or below or ahead or behind:
            steps.append(op.PadBy(above, below, ahead, behind, fill))
        return steps


def _visible(before: int, after: int, corner: int, frame: int) -> tuple[int, int, int, int]:
    """Returns the visible part's start and length along one axis, and the two borders."""
    first, last = max(corner, 0), min(corner + after, frame)
    length = max(1, round((last - first) * before / after))
    start = min(round((first - corner) * before / after), before - length)
    return start, length, first, frame - last


def fitted(sides: Sides, frame: Sides, scale: float = 1) -> Sides:
    """Returns the largest sides in the same proportion that fit the frame, times `scale`."""
    ratio = scale * min(frame[0] / sides[0], frame[1] / sides[1])
    return tuple(max(1, round(side * ratio)) for side in sides)


class RandomShortestSize(Scaling):
    """Resizes the short side to one of several lengths.

    Args:
        min_size: The lengths to choose from.
        max_size: The most that the long side may have.
        interpolation: "bilinear", "bicubic", "nearest" or "nearest-exact".
        antialias: Whether shrinking averages over all pixels, as Pillow does.

    >>> step = RandomShortestSize([480, 640, 800], max_size=1333)
    """

    def __init__(
        self,
        min_size: int | Sequence[int],
        max_size: int | None = None,
        interpolation: Any = "bilinear",
        antialias: bool | None = True,
    ) -> None:
        sizes = min_size if isinstance(min_size, Sequence) and min_size else [min_size]
        self.min_size = [arguments.integer("min_size", size, least=1) for size in sizes]
        self.max_size = max_size
        if max_size is not None:
            self.max_size = arguments.integer("max_size", max_size, least=1)
        super().__init__(interpolation, antialias)

    @property
    def is_random(self) -> bool:
        return len(self.min_size) > 1

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        ratio = self.min_size[rng.integer(0, len(self.min_size) - 1)] / min(canvas.sides)
        if self.max_size:
            ratio = min(ratio, self.max_size / max(canvas.sides))
        yield self._resize(canvas.height * ratio, canvas.width * ratio)


class ScaleJitter(Scaling):
    """Resizes the image to what fits a size, times a random factor. Nothing is cropped.

    Args:
        target_size: The side of a square, or (width, height), as torchvision reads it.
        scale_range: The least and the most factor.
        interpolation: "bilinear", "bicubic", "nearest" or "nearest-exact".
        antialias: Whether shrinking averages over all pixels, as Pillow does.

    >>> step = ScaleJitter((1024, 1024), scale_range=(0.1, 2.0))
    """

    is_random = True

    def __init__(
        self,
        target_size: int | Sequence[int],
        scale_range: tuple[float, float] = (0.1, 2.0),
        interpolation: Any = "bilinear",
        antialias: bool | None = True,
    ) -> None:
        self.target_size = arguments.size("target_size", target_size)
        self.scale_range = arguments.interval("scale_range", scale_range, 1e-6)
        super().__init__(interpolation, antialias)

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        across, down = self.target_size  # in this order, as torchvision reads it
        ratio = min(down / canvas.height, across / canvas.width) * rng.uniform(*self.scale_range)
        yield self._resize(canvas.height * ratio, canvas.width * ratio)


class LargeScaleJitter(Scaling):
    """Runs `ScaleJitter`, and then crops at random or pads below and to the right, to one size.

    Args:
        size: The side of a square, or (height, width).
        scale_range: The least and the most factor.
        fill: The colour of new pixels, as one byte or one for each channel.
        interpolation: "bilinear", "bicubic", "nearest" or "nearest-exact".
        antialias: Whether shrinking averages over all pixels, as Pillow does.

    >>> step = LargeScaleJitter(1024, scale_range=(0.1, 2.0))
    """

    is_random = True

    def __init__(
        self,
        size: int | Sequence[int],
        scale_range: tuple[float, float] = (0.1, 2.0),
        fill: Fill = 0,
        interpolation: Any = "bilinear",
        antialias: bool | None = True,
    ) -> None:
        self.size = arguments.size("size", size)
        self.fill = colour_of(fill)
        self.scale_range = arguments.interval("scale_range", scale_range, 1e-6)
        super().__init__(interpolation, antialias)

    @property
    def fixed_size(self) -> Size:
        return self.size

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        after = fitted(canvas.sides, self.size, rng.uniform(*self.scale_range))
        corner = tuple(-rng.integer(0, max(0, after[i] - self.size[i])) for i in (0, 1))
        yield from self._placed(canvas.sides, after, corner, self.size, self.fill)


class Letterbox(Scaling):
    """Resizes the image to the largest that fits a size, and pads the rest.

    Args:
        size: The side of a square, or (height, width).
        fill: The colour of new pixels, as one byte or one for each channel.
        center: Whether the borders lie around the image. Otherwise they lie below and to the right.
        interpolation: "bilinear", "bicubic", "nearest" or "nearest-exact".
        antialias: Whether shrinking averages over all pixels, as Pillow does.

    >>> step = Letterbox(640, fill=114, center=True)
    """

    def __init__(
        self,
        size: int | Sequence[int],
        fill: Fill = 114,
        center: bool = True,
        interpolation: Any = "bilinear",
        antialias: bool | None = True,
    ) -> None:
        self.size = arguments.size("size", size)
        self.fill = colour_of(fill)
        self.center = arguments.flag("center", center)
        super().__init__(interpolation, antialias)

    @property
    def fixed_size(self) -> Size:
        return self.size

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        after = fitted(canvas.sides, self.size)
        corner = tuple((self.size[i] - after[i]) // 2 if self.center else 0 for i in (0, 1))
        yield from self._placed(canvas.sides, after, corner, self.size, self.fill)


class RandomZoomOut(GeometryTransform):
    """Sometimes puts the image at a random place on a larger canvas.

    Args:
        fill: The colour of new pixels, as one byte or one for each channel.
        side_range: The least and the most factor by which the canvas is higher and wider.
        p: The probability that it is applied.

    >>> step = RandomZoomOut(fill=(123, 117, 104), side_range=(1.0, 4.0))
    """

    is_random = True

    def __init__(
        self, fill: Fill = 0, side_range: Sequence[float] = (1.0, 4.0), p: float = 0.5
    ) -> None:
        self.fill = colour_of(fill)
        self.side_range = arguments.interval("side_range", side_range, 1)
        self.p = arguments.number("p", p, 0, 1)

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        if rng.happens(self.p):
            factor = rng.uniform(*self.side_range)
            rows, columns = (int(side * factor) - side for side in canvas.sides)
            top, left = int(rng.uniform(0, rows)), int(rng.uniform(0, columns))
            yield op.PadBy(top, rows - top, left, columns - left, self.fill)


class PadToLargest(TrainerTransform):
    """Lets a batch's images differ in size, and pads them and their masks to the largest.

    The zeros go below and to the right. The batch's `pixel_mask` is false on them.

    Args:
        multiple: Sides are rounded up to a multiple of this.

    >>> step = PadToLargest(multiple=32)
    """

    is_single, works_on_frames = True, False

    def __init__(self, multiple: int = 1) -> None:
        self.multiple = arguments.integer("multiple", multiple, least=1)

    def extended(self, schema: Schema) -> Schema:
        if any(k.is_stored and not isinstance(k, PerObject) for k in schema.followers.values()):
            raise ConfigError("PadToLargest cannot pad label maps; resize, or pass ragged=")
        return Schema({**schema, IMAGE: ImageOfAnySize(), PIXEL_MASK: PixelMask()})

    def configure(self, settings: Settings) -> Settings:
        return replace(settings, side_multiple=self.multiple)
