"""What all frameworks do alike with a raw batch: sorting its fields, erasing and mixing."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xxhash

from actors import blocks
from ingest.batches import RawBatch
from ingest.order import hashing
from ingest.recipes import Recipe
from ingest.transforms.base import Batch
from ingest.transforms.chance import Chance


class Sorted(NamedTuple):
    images: dict[str, Any]
    """B,H,W,C, before normalisation."""
    label_map: np.ndarray | None
    """As narrow as the files' own, before the offset."""
    done: dict[str, Any]


def sort_fields(raw: RawBatch, recipe: Recipe) -> Sorted:
    done = {name: value for name, value in raw.fields.items() if not name.startswith("__")}
    views = {n.removeprefix(blocks.VIEW): v for n, v in raw.fields.items() if blocks.VIEW in n}
    if recipe._one_hot and isinstance(done.get("label"), np.ndarray):
        done["label"] = recipe._one_hot._apply(done["label"])
    if (label_map := raw.fields.get(blocks.LABEL_MAP)) is not None:
        recipe._label_maps._check(label_map[: raw.blank_from])
    if recipe._takes == "volumes":
        label_map = None if label_map is None else np.moveaxis(label_map, -1, recipe._channel_axis)
        if recipe.train:  # so that a training batch is all tensors
            done.pop("case", None)
    return Sorted({"image": raw.image, **views}, label_map, done)


def erase_and_mix(
    raw: RawBatch,
    recipe: Recipe,
    images: Any,
    done: dict[str, Any],
    send: Callable[[np.ndarray], Any],
    blend: Callable[[Any, float], None],
) -> None:
    """On the normalised B,H,W,C `images`, and on the label in `done`."""
    if not recipe._on_batches or not raw.blank_from:
        return
    keys, labels = raw.fields[blocks.KEY][: raw.blank_from], None
    if any(step._mixes for step in recipe._on_batches) and isinstance(
        done.get("label"), np.ndarray
    ):
        done["label"] = done["label"].astype(np.float32)
        labels = done["label"][: len(keys)]

    def chances(step: int) -> list[Chance]:
        return [Chance(hashing.key(key, step)) for key in keys.tolist()]

    shared = Chance(xxhash.xxh3_64_intdigest(keys.astype("<u8").tobytes()))
    for number, step in enumerate(recipe._on_batches):
        batch = Batch(images[: len(keys)], labels, send, blend, partial(chances, number))
        step._on_batch(batch, shared)
