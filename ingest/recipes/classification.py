"""Recipes for image classification."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ingest import arguments, transforms
from ingest.errors import ConfigError
from ingest.recipes.recipe import Layout, Recipe

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def imagenet(
    *,
    train: bool = True,
    size: int | Sequence[int] = 224,
    keep_aspect: bool = False,
    reduced_decode: bool = False,
    exif: bool = True,
    layout: Layout = "channels_first",
) -> Recipe:
    """Returns the usual recipe for classifying photographs.

    Training takes a random resized crop, a flip and colour jitter. Evaluation squeezes the image to
    256/224 of `size`, and crops the centre.

    Args:
        train: Whether to augment, and to let a loader shuffle.
        size: The side of the result, or its height and width.
        keep_aspect: Whether evaluation resizes the short side instead, antialiased, as most
            pretrained models expect. Training ignores it.
        reduced_decode: Whether large JPEGs are decoded at a smaller size, as in `Recipe`.
        exif: Whether to apply the orientation that a photograph records.
        layout: "channels_first" or "channels_last".

    Raises:
        ConfigError: An argument is wrong.

    >>> image = ingest.recipes.imagenet(size=64)(source[0])["image"]
    >>> print(image.shape, image.dtype)
    (3, 64, 64) float32
    """
    size = arguments.size("size", size)
    enlarged = [round(side * 256 / 224) for side in size]
    steps: list[transforms.Transform]
    if train:
        steps = [
            transforms.RandomResizedCrop(size, ratio=(0.75, 1.333), antialias=False),
            transforms.RandomHorizontalFlip(),
            transforms.ColorJitter(brightness=0.4, contrast=0.4, saturation=0.4),
        ]
    elif keep_aspect:
        steps = [transforms.Resize(max(enlarged)), transforms.CenterCrop(size)]
    else:
        steps = [transforms.Resize(enlarged, antialias=False), transforms.CenterCrop(size)]
    steps.append(transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD))
    return Recipe(steps, train=train, exif=exif, layout=layout, reduced_decode=reduced_decode)


def pretrained(
    model: Any, *, train: bool = False, exif: bool = True, layout: Layout = "channels_first"
) -> Recipe:
    """Returns the preprocessing that a classifier was trained with.

    Args:
        model: A timm model or its data config, or torchvision's weights, such as
            `ResNet50_Weights.DEFAULT`.
        train: Whether a random resized crop and a flip take the place of the resize and centre
            crop.
        exif: Whether to apply the orientation that a photograph records.
        layout: "channels_first" or "channels_last".

    Raises:
        ConfigError: The model states no preprocessing that is known.

    >>> from torchvision.models import ResNet50_Weights
    >>> ingest.recipes.pretrained(ResNet50_Weights.DEFAULT)(source[0])["image"].shape
    (3, 224, 224)
    """
    size, enlarged, kernel, normalize = _preprocessing(model)
    steps = [transforms.Resize(enlarged, kernel), transforms.CenterCrop(size)]
    if train:
        crop = transforms.RandomResizedCrop(size, interpolation=kernel)
        steps = [crop, transforms.RandomHorizontalFlip()]
    return Recipe([*steps, normalize], train=train, exif=exif, layout=layout)


def _preprocessing(model: Any) -> tuple[Sequence[int], Sequence[int], Any, transforms.Normalize]:
    preset = model.transforms() if callable(getattr(model, "transforms", None)) else model
    if hasattr(preset, "crop_size") and len(preset.mean) == 3:
        normalize = transforms.Normalize(preset.mean, preset.std)
        return preset.crop_size, preset.resize_size, preset.interpolation, normalize
    config = getattr(model, "pretrained_cfg", model)
    if not isinstance(config, Mapping) or not {"input_size", "mean", "std"} <= config.keys():
        raise ConfigError(
            "pretrained takes a timm model, or the weights of a torchvision classifier such as "
            f"ResNet50_Weights.DEFAULT, not {type(model).__name__}"
        )
    channels, *size = config["input_size"]
    arguments.choice("the model's channels", channels, [3])
    mode = arguments.choice("crop_mode", config.get("crop_mode") or "center", ("center", "squash"))
    enlarged = [math.floor(side / (config.get("crop_pct") or 0.875)) for side in size]
    normalize = transforms.Normalize(config["mean"], config["std"])
    kernel = config.get("interpolation", "bilinear")
    return size, enlarged if mode == "squash" else [max(enlarged)], kernel, normalize
