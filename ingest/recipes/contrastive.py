"""SimCLR, as google-research/medical-ai-research-foundations defines it."""

import math
from collections.abc import Iterator
from typing import Literal

import numpy as np

from actors import operations as op
from actors.operations import Canvas, Operation
from ingest import arguments, transforms
from ingest.recipes.recipe import Layout, Recipe
from ingest.transforms.base import GeometryTransform, SampleTransform, Size, Transform
from ingest.transforms.geometry.basic import random_window
from ingest.transforms.rng import Rng

_LARGEST_UNCROPPED = 32
_EVALUATION_SHARE = 0.875
_GRID_POINTS = 5
_SHIFT_SHARE = 0.02


def simclr(
    *,
    train: bool = True,
    mode: Literal["pretrain", "finetune"] = "pretrain",
    size: int = 224,
    strength: float = 1.0,
    rotation: float = 0.0,
    max_brightness_distort: float = 0.8,
    max_contrast_distort: float = 0.8,
    max_saturation_distort: float = 0.8,
    max_hue_distort: float = 0.2,
    probability_color_jitter: float = 0.8,
    probability_to_grayscale: float = 0.2,
    use_blur: bool = True,
    equalize_histogram: bool = False,
    use_elastic_deform: bool = False,
    cache: bool = False,
    num_classes: int | None = None,
    exif: bool = True,
    layout: Layout = "channels_last",
) -> Recipe:
    """Returns SimCLR's recipe, whose images run from 0 to 1.

    Labels are one-hot, and all zeros in pre-training. Evaluation pads its last batch.

    Args:
        train: Whether to augment, and to let a loader shuffle.
        mode: "pretrain" gives two views as six channels, and "finetune" gives one.
        size: The side of each view.
        strength: It multiplies the four limits of the colour distortion.
        rotation: The largest angle in degrees by which fine-tuning turns an image.
        max_brightness_distort: The most by which the factor of brightness differs from 1.
        max_contrast_distort: The same for contrast.
        max_saturation_distort: The same for saturation.
        max_hue_distort: The largest change of hue, in turns.
        probability_color_jitter: The probability of that distortion in pre-training.
        probability_to_grayscale: The probability that a view is grey in pre-training.
        use_blur: Whether half of the views are blurred in pre-training.
        equalize_histogram: Whether half of the views are made grey and equalised.
        use_elastic_deform: Whether each view is deformed along a random grid.
        cache: Whether a rank keeps the encoded samples that it has read in its memory.
        num_classes: The length of the labels. The default is the number of the source's classes.
        exif: Whether to apply the orientation that a photograph records.
        layout: "channels_first" or "channels_last".

    Raises:
        ConfigError: An argument is wrong.

    >>> ingest.recipes.simclr(size=64)(source[0])["image"].shape  # two views
    (64, 64, 6)
    """
    pretrain = arguments.choice("mode", mode, ("pretrain", "finetune")) == "pretrain"
    size = arguments.integer("size", size, least=1)
    strength = arguments.number("strength", strength, 0)
    distort = ColourDistortion(
        strength * arguments.number("max_brightness_distort", max_brightness_distort, 0),
        strength * arguments.number("max_contrast_distort", max_contrast_distort, 0),
        strength * arguments.number("max_saturation_distort", max_saturation_distort, 0),
        strength * arguments.number("max_hue_distort", max_hue_distort, 0),
    )
    for name, probability in {
        "probability_color_jitter": probability_color_jitter,
        "probability_to_grayscale": probability_to_grayscale,
    }.items():
        arguments.number(name, probability, 0, 1)
    view: list[Transform] = []
    if arguments.flag("equalize_histogram", equalize_histogram):
        view.append(transforms.RandomApply([RandomEqualizeGrey()], p=0.5))
    if arguments.flag("use_elastic_deform", use_elastic_deform):
        view.append(ElasticDeformation())
    if arguments.number("rotation", rotation, 0) and not pretrain:
        view.append(transforms.RandomRotation(rotation, "bilinear"))
    view += [DistortedCrop(), LegacyBicubic(size), transforms.RandomHorizontalFlip()]
    if pretrain:
        view.append(transforms.RandomApply([distort], p=probability_color_jitter))
        view.append(transforms.RandomGrayscale(probability_to_grayscale))
    if arguments.flag("use_blur", use_blur) and pretrain:
        view.append(transforms.RandomApply([ZeroBorderBlur(size // 10 // 2 * 2 + 1)], p=0.5))

    steps: list[Transform]
    if train:
        steps = [transforms.Views([view, view])] if pretrain else view
    else:
        steps = [CentreSquare()] if size > _LARGEST_UNCROPPED else []
        steps.append(LegacyBicubic(size))
        if pretrain:
            steps.append(transforms.Views([[], []]))
    labels = BlankLabels if pretrain else transforms.OneHot
    steps += [transforms.Normalize([0], [1]), labels(num_classes)]
    recipe = Recipe(steps, train=train, exif=exif, layout=layout, cache=cache)
    if not train:
        recipe.usual_last = "pad"
    return recipe


class DistortedCrop(GeometryTransform):
    """Crops like `tf.image.sample_distorted_bounding_box`: the height is uniform, not the area."""

    is_random = True

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        area = canvas.height * canvas.width
        for _ in range(100):
            ratio = rng.uniform(3 / 4, 4 / 3)
            tallest = min(canvas.height, math.ceil((canvas.width + 0.5) / ratio) - 1)
            height = rng.integer(min(round(math.sqrt(0.08 * area / ratio)), tallest), tallest)
            width = min(round(height * ratio), canvas.width)
            if height * width >= 0.1 * area:
                yield random_window(canvas, height, width, rng)
                return


class CentreSquare(GeometryTransform):
    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        side = round(_EVALUATION_SHARE * min(canvas.height, canvas.width))
        yield op.Crop((canvas.height - side + 1) // 2, (canvas.width - side + 1) // 2, side, side)


class LegacyBicubic(GeometryTransform):
    """TensorFlow 1's `resize_bicubic`."""

    def __init__(self, size: int) -> None:
        self.size = size

    @property
    def fixed_size(self) -> Size:
        return self.size, self.size

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        yield op.ResizeTo(self.size, self.size, "bicubic", antialias=False, half_pixel=False)


class ColourDistortion(SampleTransform):
    """`tf.image`'s four adjustments, in random order."""

    is_random = True

    def __init__(self, brightness: float, contrast: float, saturation: float, hue: float) -> None:
        self.spreads = brightness, contrast, saturation
        self.hue = hue

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        kinds = op.Brightness, op.ChannelContrast, op.HsvSaturation
        operations: list[Operation] = [
            kind(rng.uniform(max(0, 1 - spread), 1 + spread))
            for kind, spread in zip(kinds, self.spreads, strict=True)
        ]
        operations.append(op.Hue(rng.uniform(-self.hue, self.hue)))
        rng.shuffle(operations)
        yield from operations


class ZeroBorderBlur(transforms.GaussianBlur):
    _mirrored = False


class RandomEqualizeGrey(SampleTransform):
    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        yield op.EqualizeGrey()


class ElasticDeformation(GeometryTransform):
    """Normal shifts on a 5×5 grid, whose deviation is 2% of the short side."""

    is_random = keeps_size = True

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        deviation = _SHIFT_SHARE * min(canvas.height, canvas.width)
        shifts = rng.generator().normal(0, deviation, (_GRID_POINTS, _GRID_POINTS, 2))
        yield op.Deform(shifts.astype(np.float32))


class BlankLabels(transforms.OneHot):
    def rows(self, ids: np.ndarray) -> np.ndarray:
        return np.zeros_like(super().rows(ids))
