"""ADE20K as MosaicML's DeepLab benchmark trains on it, and as Sony's SPADE does."""

from collections.abc import Iterator, Sequence

from actors import operations as op
from actors.kinds.label_map import Indices
from actors.kinds.schema import LABEL
from actors.operations import Canvas, Operation
from ingest import arguments, transforms
from ingest.recipes.classification import IMAGENET_MEAN, IMAGENET_STD
from ingest.recipes.recipe import Layout, Recipe
from ingest.transforms.base import GeometryTransform, SampleTransform, Size, Transform
from ingest.transforms.geometry.basic import random_window
from ingest.transforms.rng import Rng

_MEAN_COLOUR = (123, 116, 103)
_MOST_OF_ONE_CLASS = 0.75
_CROP_TRIES = 10
_SPADE_SLACK = 30


def ade20k(
    *,
    train: bool = True,
    base_size: int = 512,
    final_size: int = 512,
    min_resize_scale: float = 0.5,
    max_resize_scale: float = 2.0,
    ignore_background: bool = True,
    exif: bool = True,
    layout: Layout = "channels_first",
) -> Recipe:
    """Returns the recipe of MosaicML's DeepLab benchmark, for any source with label maps.

    Training takes a random scale, a class-balanced crop, a flip, colour changes and padding.
    Evaluation only resizes.

    Args:
        train: Whether to augment, and to let a loader shuffle.
        base_size: The side of the square that training resizes to, before the random factor.
        final_size: The side of the result.
        min_resize_scale: The least such factor.
        max_resize_scale: The most such factor.
        ignore_background: Whether labels are one less than in the file, so that -1 is to be
            ignored.
        exif: Whether to apply the orientation that a photograph records.
        layout: "channels_first" or "channels_last".

    Raises:
        ConfigError: An argument is wrong.

    >>> pairs = ingest.open("data/ADEChallengeData2016", split="train")
    >>> sample = ingest.recipes.ade20k(base_size=64, final_size=64)(pairs[0])
    >>> sample["image"].shape, sample["label"].shape
    ((3, 64, 64), (64, 64))
    """
    base_size = arguments.integer("base_size", base_size, least=1)
    final_size = arguments.integer("final_size", final_size, least=1)
    scales = min_resize_scale, max_resize_scale
    scales = arguments.interval("min_resize_scale, max_resize_scale", scales, 1 / base_size)
    steps: list[Transform] = [transforms.Resize((final_size, final_size))]
    if train:
        steps = [
            RandomSquare(base_size, scales),
            ClassBalancedCrop(final_size),
            transforms.RandomHorizontalFlip(),
            PhotometricDistortion(),
            PadToSquare(final_size),
        ]
    steps.append(transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD))
    if arguments.flag("ignore_background", ignore_background):
        steps.append(transforms.ConvertLabelMap(offset=-1, ignore_index=-1))
    return Recipe(steps, train=train, exif=exif, layout=layout)


def spade(
    *,
    train: bool = True,
    image_shape: int | Sequence[int] = (256, 256),
    use_crop: bool = True,
    use_flip: bool = True,
    exif: bool = True,
    layout: Layout = "channels_first",
) -> Recipe:
    """Returns the recipe of SPADE, which makes images from label maps.

    Images are resized bicubically, and run from -1 to 1. Labels are uint8, as in the file.

    Args:
        train: Whether to augment, and to let a loader shuffle.
        image_shape: The height and width of the result.
        use_crop: Whether training resizes to 30 pixels more, and crops at random.
        use_flip: Whether training flips half of the samples.
        exif: Whether to apply the orientation that a photograph records.
        layout: "channels_first" or "channels_last".

    Raises:
        ConfigError: An argument is wrong.

    >>> pairs = ingest.open("data/ADEChallengeData2016", split="train")
    >>> ingest.recipes.spade(image_shape=(64, 64))(pairs[0])["label"].shape
    (64, 64)
    """
    height, width = arguments.size("image_shape", image_shape)
    slack = _SPADE_SLACK if arguments.flag("use_crop", use_crop) and train else 0
    steps: list[Transform] = [OpenCvBicubic(height + slack, width + slack)]
    if slack:
        steps.append(transforms.RandomCrop((height, width)))
    if arguments.flag("use_flip", use_flip) and train:
        steps.append(transforms.RandomHorizontalFlip())
    steps += [transforms.Normalize([0.5], [0.5]), transforms.ConvertLabelMap("uint8")]
    return Recipe(steps, train=train, exif=exif, layout=layout)


class RandomSquare(GeometryTransform):
    is_random = True

    def __init__(self, base_size: int, scales: tuple[float, float]) -> None:
        self.base_size, self.scales = base_size, scales

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        side = max(1, int(self.base_size * rng.uniform(*self.scales)))
        yield op.ResizeTo(side, side, "bilinear", antialias=True)


class ClassBalancedCrop(GeometryTransform):
    """Tries for a window in which no class has three quarters of the labelled pixels."""

    is_random = True

    def __init__(self, size: int) -> None:
        self.size = size

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        height, width = min(self.size, canvas.height), min(self.size, canvas.width)
        if (height, width) == (canvas.height, canvas.width):
            return
        labels = canvas.followers.get(LABEL)
        for _ in range(_CROP_TRIES if labels else 0):
            assert isinstance(labels, Indices)
            crop = random_window(canvas, height, width, rng)
            counts = labels.counts(crop.mapping(canvas.sides))[1:]
            if counts.max(initial=0) < _MOST_OF_ONE_CLASS * counts.sum():
                yield crop
                return
        yield random_window(canvas, height, width, rng)


class PhotometricDistortion(SampleTransform):
    is_random = True

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        operations = [
            op.Brightness(rng.uniform(1 - 32 / 255, 1 + 32 / 255)),
            op.Saturation(rng.uniform(0.5, 1.5)),
            op.Hue(rng.uniform(-18 / 255, 18 / 255)),
        ]
        operations.insert(1 if rng.happens(0.5) else 3, op.Contrast(rng.uniform(0.5, 1.5)))
        yield from (operation for operation in operations if rng.happens(0.5))


class PadToSquare(GeometryTransform):
    """Pads to a square of `size`, with the image in the middle. No side may be longer."""

    def __init__(self, size: int) -> None:
        self.size = size

    @property
    def fixed_size(self) -> Size:
        return self.size, self.size

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        rows, columns = max(0, self.size - canvas.height), max(0, self.size - canvas.width)
        if rows or columns:
            yield op.PadBy(
                rows // 2, (rows + 1) // 2, columns // 2, (columns + 1) // 2, _MEAN_COLOUR
            )


class OpenCvBicubic(GeometryTransform):
    def __init__(self, height: int, width: int) -> None:
        self.size = height, width

    @property
    def fixed_size(self) -> Size:
        return self.size

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        yield op.ResizeTo(*self.size, "bicubic", antialias=False, label_floors=True)
