"""Finishes each field as its kind says, then erases and mixes."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import xxhash

from actors.blocks.failures import BadRecipe
from actors.kinds import ArrayLibrary, Attached, Kind, LabelMap, Media, Ragged, Settings
from actors.kinds.objects import PerObject
from actors.kinds.schema import LABEL
from ingest.errors import ConfigError
from ingest.order import hashing
from ingest.pipeline.collate import RawBatch
from ingest.transforms.base import Batch, Transform
from ingest.transforms.rng import Rng


@dataclass(frozen=True)
class Finisher:
    settings: Settings
    steps: Sequence[Transform]
    library: ArrayLibrary
    media: Sequence[str]
    """The media fields, which mixing applies to. Erasing applies only to the first."""

    def __call__(self, raw: RawBatch, *, mixes: bool = True) -> dict[str, Any]:
        """Finishes a batch. Only images and their followers go to the library's device."""
        batch: dict[str, Any] = {}
        last: dict[str, Any] = {"index": raw.index // self.settings.clips, "mask": raw.index >= 0}
        for name, kind in raw.kinds.items():
            if (values := self._finished(kind, raw.fields[name], len(raw.keys))) is not None:
                (last if isinstance(_of_rows(kind), Attached) else batch)[name] = values
        if self.steps and len(raw.keys):
            if isinstance(raw.kinds[lead := self.media[0]], Ragged):
                for row, image in enumerate(batch[lead][: len(raw.keys)]):
                    self._erase_and_mix({lead: image[None]}, raw.keys[row : row + 1], False)
            else:
                self._erase_and_mix(batch, raw.keys, mixes)
        batch |= last
        self._unlabel_skipped(batch, raw)
        if self.settings.float_dtype != "float32":  # last, so that values are rounded only once
            for name, kind in raw.kinds.items():
                if isinstance(_of_rows(kind), Media):
                    batch[name] = self._narrowed(batch[name])
        return batch

    def _narrowed(self, images: Any) -> Any:
        if isinstance(images, list):
            return [*map(self._narrowed, images)]
        is_float = "float" in str(images.dtype)
        return self.library.floats(images, self.settings.float_dtype) if is_float else images

    def _finished(self, kind: Kind, values: Any, real: int) -> Any:
        try:
            return kind.finish(values, real, self.settings, self.library)
        except BadRecipe as failure:
            raise ConfigError(str(failure)) from None

    def _unlabel_skipped(self, batch: dict[str, Any], raw: RawBatch) -> None:
        """Gives filler labels to a bad sample's row, which is a copy of a good one."""
        skipped = np.flatnonzero(raw.index[: len(raw.keys)] < 0).tolist()
        for name, kind in raw.kinds.items() if skipped else ():
            if name == LABEL or isinstance(_of_rows(kind), LabelMap | PerObject):
                filler = self._finished(kind, kind.pad(raw.fields[name], 1), len(raw.keys))[-1]
                for row in skipped:
                    batch[name][row] = filler

    def _erase_and_mix(self, batch: dict[str, Any], keys: np.ndarray, mixes: bool) -> None:
        labels, library = None, self.library
        if any(step.mixes for step in self.steps) and isinstance(batch.get(LABEL), np.ndarray):
            batch[LABEL] = batch[LABEL].astype(np.float32)
            labels = batch[LABEL][: len(keys)]

        def rngs(step: int) -> list[Rng]:
            return [Rng(hashing.key(key, step)) for key in keys.tolist()]

        def rows(name: str, labels: Any, step: int) -> Batch:
            images = batch[name][: len(keys)]
            view = library.channels_last(images, self.settings.channel_axis)
            blend = partial(library.blend, images)
            return Batch(view, labels, library.send, blend, partial(rngs, step))

        shared = Rng(xxhash.xxh3_64_intdigest(keys.astype("<u8").tobytes()))
        for number, step in enumerate(self.steps):
            if mixes and step.mixes:
                for name in self.media[1:]:
                    step.on_batch(rows(name, None, number), copy.copy(shared))
            if mixes or not step.mixes:
                step.on_batch(rows(self.media[0], labels, number), shared)


def _of_rows(kind: Kind) -> Kind:
    return kind.inner if isinstance(kind, Ragged) else kind
