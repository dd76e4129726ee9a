"""Recipes for image classification."""

from collections.abc import Sequence

from ingest import arguments, transforms
from ingest.recipes.recipe import Layout, Recipe

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def imagenet(
    *,
    train: bool = True,
    size: int | Sequence[int] = 224,
    keep_aspect: bool = False,
    exif: bool = True,
    layout: Layout = "channels_first",
) -> Recipe:
    """Random resized crop, flip and colour jitter; for evaluation, resize and centre crop.

    Evaluation squeezes the image to 256/224 of `size`. With `keep_aspect` it resizes the short
    side instead, antialiased, as most pretrained models expect. Training ignores `keep_aspect`.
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
    return Recipe(steps, train=train, exif=exif, layout=layout)
