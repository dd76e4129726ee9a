"""Fitting a sample to the shape of its step."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from actors import operations as op
from actors.kinds.placement import CropCorner, OriginalSize
from actors.kinds.schema import Schema
from actors.operations import Canvas, Operation
from ingest import arguments
from ingest.errors import ConfigError
from ingest.order.buckets import BucketShape, nearest
from ingest.transforms.base import Transform, all_steps
from ingest.transforms.geometry.basic import Resizing, random_window
from ingest.transforms.rng import Rng

_CORNER = "crop_corner"


class FitBucket(Resizing):
    """Resizes to cover the step's shape, and crops: at random in training, else the centre.

    It needs `Loader(buckets=…)`.

    Args:
        interpolation: "bilinear", "bicubic", "nearest" or "nearest-exact".
        antialias: Whether shrinking averages over all pixels, as Pillow does.
        track: Adds the fields that SDXL is conditioned on. `original_size` is the upright image's
            height and width, and `crop_corner` is the crop's top and left in the resized image.

    >>> fit = ingest.Recipe([T.FitBucket()])
    >>> with ingest.Loader(source, fit, batch_size=8, buckets=[(48, 64), (64, 48)]) as loader:
    ...     sorted({batch["image"].shape for batch in loader})
    [(8, 3, 48, 64), (8, 3, 64, 48)]
    """

    is_random = is_single = True
    _shapes: Sequence[BucketShape] = ()
    _train = True

    def __init__(
        self, interpolation: Any = "bilinear", antialias: bool | None = True, *, track: bool = False
    ) -> None:
        super().__init__(interpolation, antialias)
        self.track = arguments.flag("track", track)

    def extended(self, schema: Schema) -> Schema:
        added = {"original_size": OriginalSize(), _CORNER: CropCorner()}
        return Schema({**schema, **added}) if self.track else schema

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        sides, bucket = (canvas.height, canvas.width), canvas.bucket
        if bucket is None:  # a sample alone, outside any step
            bucket = nearest(self._shapes, np.array([sides]))[0]
        height, width = self._shapes[bucket]
        scale = max(height / sides[0], width / sides[1])
        yield self._resize(round(sides[0] * scale), round(sides[1] * scale))
        if self._train:
            crop = random_window(canvas, height, width, rng)
        else:
            top, left = round((canvas.height - height) / 2), round((canvas.width - width) / 2)
            crop = op.Crop(top, left, height, width)
        if self.track:
            canvas.followers[_CORNER].array()[:] = crop.top, crop.left
        yield crop


def with_buckets(
    steps: Sequence[Transform], shapes: Sequence[BucketShape], train: bool
) -> list[Transform]:
    """Returns the steps with a `FitBucket` that knows the shapes, or raises which one lacks."""
    fits = [step for step in all_steps(steps) if isinstance(step, FitBucket)]
    if any(fit not in steps for fit in fits):
        raise ConfigError("FitBucket must be a step of the recipe itself, and not inside another")
    if fits and not shapes:
        raise ConfigError("FitBucket needs shapes, such as Loader(buckets=ingest.buckets(512))")
    if shapes and not fits:
        raise ConfigError(
            "with buckets, the recipe must bring each sample to its step's shape. "
            "Use recipes.text_to_image(), or transforms.FitBucket() in place of resizing"
        )
    if not fits:
        return [*steps]
    fitted = copy.copy(fits[0])
    fitted._shapes, fitted._train = shapes, train
    return [fitted if step is fits[0] else step for step in steps]
