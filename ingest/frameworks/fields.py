"""Sorts a raw batch into what each framework converts on its device, and what is done."""

from typing import Any, NamedTuple

import numpy as np

from actors import blocks
from ingest.batches import RawBatch
from ingest.recipes import Recipe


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
