"""The recipe for training models that make images."""

from typing import Any

from ingest import transforms as T
from ingest.recipes.recipe import Layout, Recipe


def text_to_image(
    train: bool = True,
    *,
    interpolation: Any = "bilinear",
    exif: bool = True,
    layout: Layout = "channels_first",
) -> Recipe:
    """Fits each image to its bucket, with values from -1 to 1. It needs `Loader(buckets=…)`.

    It adds `original_size` and `crop_corner`, which SDXL is conditioned on. Nothing is flipped,
    since captions tell left from right.

    Args:
        train: Whether to crop at random. Otherwise the centre is kept.
        interpolation: "bilinear" or "bicubic".
        exif: Whether to apply the orientation that a photograph records.
        layout: "channels_first" or "channels_last".

    >>> centre = text_to_image(train=False)
    >>> with ingest.Loader(source, centre, batch_size=4, buckets=[(64, 96)]) as loader:
    ...     batch = next(iter(loader))
    >>> batch["image"].shape, batch["original_size"].shape, batch["crop_corner"].shape
    ((4, 3, 64, 96), (4, 2), (4, 2))
    """
    steps = [T.FitBucket(interpolation, track=True), T.Normalize([0.5], [0.5])]
    return Recipe(steps, train=train, exif=exif, layout=layout)
