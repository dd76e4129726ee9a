"""Resizing, cropping, padding and flipping."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, cast, get_args

from actors import operations as op
from actors.blocks.failures import BadRecipe
from actors.operations import Canvas, Operation
from ingest import arguments
from ingest.errors import ConfigError
from ingest.transforms.base import GeometryTransform, ProbabilisticTransform, Size
from ingest.transforms.rng import Rng

Fill = float | Sequence[float]

PILLOW_KERNELS = {0: "nearest", 2: "bilinear", 3: "bicubic"}


def kernel_of(interpolation: Any) -> op.Kernel:
    """Returns the kernel for a name, torchvision's `InterpolationMode` or Pillow's constant."""
    value = getattr(interpolation, "value", interpolation)
    name = PILLOW_KERNELS.get(value, value) if isinstance(value, int) else value
    return cast(op.Kernel, arguments.choice("interpolation", name, get_args(op.Kernel)))


def colour_of(fill: Fill | None) -> op.Colour:
    values = fill if isinstance(fill, Sequence) and fill else [0 if fill is None else fill]
    return tuple(round(arguments.number("fill", value, 0, 255)) for value in values)


class Resizing(GeometryTransform):
    label_floors = False
    """Whether a label map takes pixel floor(i * scale), as in torchvision v2 and OpenCV."""

    def __init__(self, interpolation: Any, antialias: bool | None) -> None:
        self.interpolation = kernel_of(interpolation)
        self.antialias = bool(antialias)

    def _resize(self, height: int, width: int) -> op.ResizeTo:
        floors = self.label_floors and self.interpolation != "nearest-exact"
        return op.ResizeTo(height, width, self.interpolation, self.antialias, label_floors=floors)


class Resize(Resizing):
    """Resizes the image.

    Args:
        size: (height, width), or the length of the short side, or None to go by `max_size` alone.
        interpolation: "bilinear", "bicubic", "nearest" or "nearest-exact".
        max_size: The most that the long side may have. It does not go with (height, width).
        antialias: Whether shrinking averages over all pixels, as Pillow does.

    >>> ingest.Recipe([T.Resize((48, 64))])(source[0])["image"].shape
    (3, 48, 64)
    """

    def __init__(
        self,
        size: int | Sequence[int] | None,
        interpolation: Any = "bilinear",
        max_size: int | None = None,
        antialias: bool | None = True,
    ) -> None:
        self.size: int | tuple[int, int] | None = None
        if size is not None:
            sides = arguments.size("size", size)
            self.size = sides if isinstance(size, Sequence) and len(size) == 2 else sides[0]
        super().__init__(interpolation, antialias)
        self.max_size = None
        if isinstance(self.size, tuple):
            if max_size is not None:
                raise ConfigError("max_size goes with one number as size, not with (height, width)")
        elif max_size is not None or self.size is None:
            self.max_size = arguments.integer("max_size", max_size, least=(self.size or 0) + 1)

    @property
    def fixed_size(self) -> Size | None:
        return self.size if isinstance(self.size, tuple) else None

    def size_after(self, size: Size) -> Size:
        height, width = size
        return self._target(Canvas(height, width)) if height and width else super().size_after(size)

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        yield self._resize(*self._target(canvas))

    def _target(self, canvas: Canvas) -> tuple[int, int]:
        if isinstance(self.size, tuple):
            return self.size
        return _keeping_aspect(canvas, self.size, self.max_size)


def _keeping_aspect(canvas: Canvas, size: int | None, max_size: int | None) -> tuple[int, int]:
    short, long = sorted((canvas.height, canvas.width))
    if size is not None:
        short, long = size, int(size * long / short)
    if max_size is not None and (size is None or long > max_size):
        short, long = max(1, int(max_size * short / long)), max_size
    return (long, short) if canvas.width <= canvas.height else (short, long)


class RandomResize(Resizing):
    """Resizes the short side to a random length.

    Args:
        min_size: The least length.
        max_size: One more than the greatest length.
        interpolation: "bilinear", "bicubic", "nearest" or "nearest-exact".
        antialias: Whether shrinking averages over all pixels, as Pillow does.

    >>> steps = [T.RandomResize(64, 96), T.RandomCrop(64)]
    >>> ingest.Recipe(steps)(source[0])["image"].shape
    (3, 64, 64)
    """

    is_random = True

    def __init__(
        self,
        min_size: int,
        max_size: int,
        interpolation: Any = "bilinear",
        antialias: bool | None = True,
    ) -> None:
        self.min_size = arguments.integer("min_size", min_size, least=1)
        self.max_size = arguments.integer("max_size", max_size, least=min_size + 1)
        super().__init__(interpolation, antialias)

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        size = rng.integer(self.min_size, self.max_size - 1)
        yield self._resize(*_keeping_aspect(canvas, size, None))


class CenterCrop(GeometryTransform):
    """Crops the middle of the image. An image that is too small is padded with black.

    Args:
        size: The side of a square, or (height, width).

    >>> sample = {"image": np.dstack([np.uint8([[1, 2, 3, 4]])] * 3), "index": 0}
    >>> ingest.Recipe([T.CenterCrop((1, 2))])(sample)["image"][0].tolist()
    [[2, 3]]
    """

    def __init__(self, size: int | Sequence[int]) -> None:
        self.size = arguments.size("size", size)

    @property
    def fixed_size(self) -> Size:
        return self.size

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        height, width = self.size
        rows, columns = max(height - canvas.height, 0), max(width - canvas.width, 0)
        if rows or columns:
            yield op.PadBy(rows // 2, (rows + 1) // 2, columns // 2, (columns + 1) // 2)
        top, left = round((canvas.height - height) / 2), round((canvas.width - width) / 2)
        yield op.Crop(top, left, height, width)


class RandomResizedCrop(Resizing):
    """Crops a random part of the image, and resizes it.

    Args:
        size: The side of a square, or (height, width).
        scale: The least and the most share of the image's area.
        ratio: The least and the most ratio of the crop's width to its height.
        interpolation: "bilinear", "bicubic", "nearest" or "nearest-exact".
        antialias: Whether shrinking averages over all pixels, as Pillow does.

    >>> ingest.Recipe([T.RandomResizedCrop(64, scale=(0.5, 1))])(source[0])["image"].shape
    (3, 64, 64)
    """

    is_random = True

    def __init__(
        self,
        size: int | Sequence[int],
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        interpolation: Any = "bilinear",
        antialias: bool | None = True,
    ) -> None:
        self.size = arguments.size("size", size)
        self.scale = arguments.interval("scale", scale, 0)
        self.ratio = arguments.interval("ratio", ratio, 1e-6)
        super().__init__(interpolation, antialias)

    @property
    def fixed_size(self) -> Size:
        return self.size

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        yield self._crop(canvas.height, canvas.width, rng)
        yield self._resize(*self.size)

    def _crop(self, rows: int, columns: int, rng: Rng) -> op.Crop:
        narrowest, widest = self.ratio
        for _ in range(10):
            area = rows * columns * rng.uniform(*self.scale)
            ratio = math.exp(rng.uniform(math.log(narrowest), math.log(widest)))
            width = round(math.sqrt(area * ratio))
            height = round(width / ratio)
            if 0 < width <= columns and 0 < height <= rows:
                top, left = rng.integer(0, rows - height), rng.integer(0, columns - width)
                return op.Crop(top, left, height, width)
        height = max(1, min(rows, round(columns / narrowest)))
        width = max(1, min(columns, round(rows * widest)))
        return op.Crop((rows - height) // 2, (columns - width) // 2, height, width)


class Pad(GeometryTransform):
    """Adds borders to the image.

    Args:
        padding: One number, (left and right, top and bottom), or (left, top, right, bottom).
        fill: The colour of new pixels, as one byte or one for each channel.
        padding_mode: "constant", "edge", "reflect" or "symmetric".

    >>> sample = {"image": np.dstack([np.uint8([[1, 2]])] * 3), "index": 0}
    >>> ingest.Recipe([T.Pad((1, 0), fill=9)])(sample)["image"][0].tolist()
    [[9, 1, 2, 9]]
    """

    def __init__(
        self, padding: int | Sequence[int], fill: Fill = 0, padding_mode: op.Border = "constant"
    ) -> None:
        sides = list(padding) if isinstance(padding, Sequence) else [padding]
        if len(sides) not in (1, 2, 4):
            raise ConfigError(f"padding must be 1, 2 or 4 numbers, not {padding!r}")
        self.padding = tuple(arguments.integer("padding", n, least=0) for n in (sides * 4)[:4])
        self.fill = colour_of(fill)
        self.padding_mode = arguments.choice("padding_mode", padding_mode, get_args(op.Border))

    def size_after(self, size: Size) -> Size:
        (height, width), (left, top, right, bottom) = size, self.padding
        return height and height + top + bottom, width and width + left + right

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        left, top, right, bottom = self.padding
        yield op.PadBy(top, bottom, left, right, self.fill, self.padding_mode)


class RandomCrop(GeometryTransform):
    """Crops the image at a random place.

    Args:
        size: The side of a square, or (height, width).
        padding: Borders to add first, as `Pad` takes them.
        pad_if_needed: Whether a side that is too short gets what it lacks at both ends. Otherwise
            such an image is a `ConfigError`.
        fill: The colour of new pixels, as one byte or one for each channel.
        padding_mode: "constant", "edge", "reflect" or "symmetric".

    >>> ingest.Recipe([T.RandomCrop(64, padding=4)])(source[0])["image"].shape
    (3, 64, 64)
    """

    is_random = True

    def __init__(
        self,
        size: int | Sequence[int],
        padding: int | Sequence[int] | None = None,
        pad_if_needed: bool = False,
        fill: Fill = 0,
        padding_mode: op.Border = "constant",
    ) -> None:
        self.size = arguments.size("size", size)
        self.padding = Pad(0 if padding is None else padding, fill, padding_mode)
        self.pad_if_needed = bool(pad_if_needed)

    @property
    def fixed_size(self) -> Size:
        return self.size

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        (height, width), pad = self.size, self.padding
        left, top, right, bottom = pad.padding
        rows = max(height - canvas.height - top - bottom, 0)
        columns = max(width - canvas.width - left - right, 0)
        if (rows or columns) and not self.pad_if_needed:
            raise BadRecipe(
                f"RandomCrop cannot take {width}×{height} from {canvas.width}×{canvas.height}; "
                "pass pad_if_needed=True"
            )
        if any(sides := (top + rows, bottom + rows, left + columns, right + columns)):
            yield op.PadBy(*sides, pad.fill, pad.padding_mode)
        yield random_window(canvas, height, width, rng)


def random_window(canvas: Canvas, height: int, width: int, rng: Rng) -> op.Crop:
    top, left = rng.integer(0, canvas.height - height), rng.integer(0, canvas.width - width)
    return op.Crop(top, left, height, width)


class _RandomFlip(ProbabilisticTransform, GeometryTransform):
    keeps_size = True
    _horizontal: bool

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        if rng.happens(self.p):
            yield op.Flip(self._horizontal)


class RandomHorizontalFlip(_RandomFlip):
    """Sometimes swaps left and right.

    Args:
        p: The probability that it is applied.

    >>> sample = {"image": np.dstack([np.uint8([[1, 2]])] * 3), "index": 0}
    >>> ingest.Recipe([T.RandomHorizontalFlip(p=1)])(sample)["image"][0].tolist()
    [[2, 1]]
    """

    _horizontal = True


class RandomVerticalFlip(_RandomFlip):
    """Sometimes swaps top and bottom.

    Args:
        p: The probability that it is applied.

    >>> sample = {"image": np.dstack([np.uint8([[1], [2]])] * 3), "index": 0}
    >>> ingest.Recipe([T.RandomVerticalFlip(p=1)])(sample)["image"][0].tolist()
    [[2], [1]]
    """

    _horizontal = False
