"""Detection, as DETR, YOLO and large-scale jitter train it."""

from collections.abc import Iterator
from typing import Literal, get_args

from actors.operations import Canvas, Operation
from ingest import arguments
from ingest import transforms as T
from ingest.recipes.classification import IMAGENET_MEAN, IMAGENET_STD
from ingest.recipes.recipe import Layout, Recipe
from ingest.transforms.base import GeometryTransform, Transform
from ingest.transforms.geometry.basic import random_window
from ingest.transforms.rng import Rng

DetectionStyle = Literal["detr", "yolo", "lsj"]
_USUAL_SIZES = {"detr": 800, "yolo": 640, "lsj": 1024}
_MEAN_COLOUR = (124, 116, 104)


def detection(
    *,
    train: bool = True,
    size: int | None = None,
    style: DetectionStyle = "detr",
    normalize: bool | None = None,
    exif: bool = True,
    layout: Layout = "channels_first",
) -> Recipe:
    """Returns a recipe for a source with boxes, and any masks and keypoints.

    Args:
        train: Whether to augment, and to let a loader shuffle.
        size: The side that the style works to. The default is the style's own.
        style: "detr" (800) resizes the short side to at most `size`, and pads each batch to its
            largest image. "yolo" (640) makes mosaics, and "lsj" (1024) jitters the scale, both to
            squares of `size`.
        normalize: Whether ImageNet's mean and deviation are taken out. Otherwise images run from 0
            to 1. It is off by default only for "yolo".
        exif: Whether to apply the orientation that a photograph records.
        layout: "channels_first" or "channels_last".

    Raises:
        ConfigError: An argument is wrong.

    >>> recipe = detection(train=True, size=640, style="yolo")
    """
    arguments.choice("style", style, get_args(DetectionStyle))
    size = arguments.integer("size", _USUAL_SIZES[style] if size is None else size, least=8)
    steps = {"detr": _detr, "yolo": _yolo, "lsj": _lsj}[style](size, arguments.flag("train", train))
    steps += [] if train else [T.TrackOriginal()]
    if arguments.flag("normalize", style != "yolo" if normalize is None else normalize):
        steps.append(T.Normalize(IMAGENET_MEAN, IMAGENET_STD))
    else:
        steps.append(T.Normalize([0], [1]))
    return Recipe(steps, train=train, exif=exif, layout=layout)


def _detr(size: int, train: bool) -> list[Transform]:
    def scaled(*usual: int) -> list[int]:
        return [round(side * size / 800) for side in usual]

    (longest,) = scaled(1333)
    if not train:
        return [T.Resize(size, max_size=longest), T.PadToLargest()]
    crop = [T.RandomShortestSize(scaled(400, 500, 600)), RandomSizeCrop(*scaled(384, 600))]
    return [
        T.RandomApply(crop),
        T.RandomShortestSize(scaled(*range(480, 801, 32)), longest),
        T.RandomHorizontalFlip(),
        T.PadToLargest(),
    ]


def _yolo(size: int, train: bool) -> list[Transform]:
    if not train:
        return [T.Letterbox(size, antialias=False)]
    return [
        T.Mosaic(size, antialias=False),
        T.SanitizeBoundingBoxes(min_size=2),
        T.ColorJitter(brightness=0.4, saturation=0.7, hue=0.015),
        T.RandomHorizontalFlip(),
    ]


def _lsj(size: int, train: bool) -> list[Transform]:
    if not train:
        return [T.Letterbox(size, _MEAN_COLOUR, center=False)]
    return [
        T.LargeScaleJitter(size, fill=_MEAN_COLOUR),
        T.SanitizeBoundingBoxes(),
        T.RandomHorizontalFlip(),
    ]


class RandomSizeCrop(GeometryTransform):
    is_random = True

    def __init__(self, least: int, most: int) -> None:
        self.least, self.most = least, most

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        height, width = (
            rng.integer(min(side, self.least), min(side, self.most)) for side in canvas.sides
        )
        yield random_window(canvas, height, width, rng)
