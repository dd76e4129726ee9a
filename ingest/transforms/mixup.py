"""Transforms that mix each row of a rank's batch with the row before it."""

import copy
import math
from abc import ABC, abstractmethod
from typing import Self

import numpy as np

from actors.kinds import Settings
from actors.kinds.schema import Schema
from ingest import arguments
from ingest.errors import ConfigError
from ingest.transforms.base import Batch, TrainerTransform
from ingest.transforms.labels import OneHot
from ingest.transforms.rng import Rng


class _Mixing(TrainerTransform, ABC):
    mixes = is_random = True

    def __init__(self, *, alpha: float = 1.0, num_classes: int | None = None) -> None:
        self.alpha = arguments.number("alpha", alpha, 1e-6)
        self._one_hot = OneHot(num_classes)

    def bound(self, schema: Schema, classes: int) -> Self:
        if schema.followers:
            raise ConfigError(f"{type(self).__name__} mixes classes or numbers, not label maps")
        bound = copy.copy(self)
        bound._one_hot = self._one_hot.bound(schema, classes)
        return bound

    def configure(self, settings: Settings) -> Settings:
        return settings if settings.one_hot else self._one_hot.configure(settings)

    def on_batch(self, batch: Batch, rng: Rng) -> None:
        share = self._mix(batch, float(rng.generator().beta(self.alpha, self.alpha)), rng)
        if (labels := batch.labels) is not None:
            labels[...] = share * labels + (1 - share) * np.roll(labels, 1, axis=0)

    @abstractmethod
    def _mix(self, batch: Batch, share: float, rng: Rng) -> float:
        """Returns the share of each image that is its own."""


class MixUp(_Mixing):
    """Blends each image and label with those of the row before. Classes become float32 rows.

    Args:
        alpha: Each image's own share is drawn from Beta(alpha, alpha), once for a batch.
        num_classes: The number of classes. The default is the source's.

    >>> mixing = ingest.Recipe([T.CenterCrop(32), T.Normalize([0] * 3, [1] * 3), T.MixUp()])
    >>> with ingest.Loader(source, mixing, batch_size=4) as loader:
    ...     next(iter(loader))["label"].shape
    (4, 8)
    """

    def _mix(self, batch: Batch, share: float, rng: Rng) -> float:
        batch.blend(share)
        return share


class CutMix(_Mixing):
    """Pastes in a rectangle from the row before, and mixes the labels by its area.

    Classes become float32 rows.

    Args:
        alpha: Each image's own share is drawn from Beta(alpha, alpha), once for a batch.
        num_classes: The number of classes. The default is the source's.

    >>> mixing = ingest.Recipe([T.CenterCrop(32), T.Normalize([0] * 3, [1] * 3), T.CutMix()])
    >>> with ingest.Loader(source, mixing, batch_size=4) as loader:
    ...     next(iter(loader))["label"].shape
    (4, 8)
    """

    def _mix(self, batch: Batch, share: float, rng: Rng) -> float:
        rows, *_, height, width, _ = batch.images.shape
        spans = []
        for side in (height, width):
            centre = rng.integer(0, side - 1)
            reach = int(math.sqrt(1 - share) / 2 * side)
            spans.append(slice(max(0, centre - reach), centre + reach))
        box = batch.images[..., spans[0], spans[1], :]
        box[...] = box[[rows - 1, *range(rows - 1)]]
        return float(1 - box.shape[-3] * box.shape[-2] / (height * width))
