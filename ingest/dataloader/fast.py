"""Recognises the datasets whose whole work we have, and gives their batches in torch's form."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate

from actors.schema import IMAGE, LABEL, Schema
from actors.seeding import seeded
from ingest import opening
from ingest.batches.assembly import RawBatch, Rows
from ingest.batches.finishing import Finisher
from ingest.dataloader import tracing
from ingest.dataloader.tracing import Obstacle
from ingest.order import hashing
from ingest.recipes import Recipe
from ingest.recipes.bound import BoundRecipe
from ingest.recipes.probing import fixed_sides
from ingest.sources import known_datasets
from ingest.sources.source import Source
from ingest.transforms.foreign import translate

Collate = Callable[[Any], Any]
MakeBatch = Callable[[torch.Tensor, dict[str, Any], np.ndarray], Any]
"""From the images, our whole batch, and the rows' ids."""


class Recognised(NamedTuple):
    source: Source
    recipe: Recipe
    make_batch: MakeBatch

    def finish(self, finisher: Finisher, raw: RawBatch) -> Any:
        batch, is_good = finisher(raw), raw.index >= 0
        ids = np.where(is_good, raw.index, raw.index[is_good.argmax()])
        with seeded(hashing.key(int(raw.keys[0]))):
            return self.make_batch(torch.from_numpy(batch[IMAGE]), batch, ids)


def recognise(dataset: Any, collate: Collate, train: bool) -> Recognised:
    inner, ids = known_datasets.without_subsets(dataset)
    if known_datasets.is_hugging_face(inner):
        found = _hugging_face(inner if ids is None else _selected(inner, ids), collate, train)
    elif known_datasets.is_exactly(inner, "torchvision.datasets", "ImageFolder"):
        recipe = _recipe(inner.transform, train, exif=False)
        if (files := known_datasets.files_of(inner)) is None:
            raise Obstacle("the ImageFolder has a loader, a target_transform or labels of its own")
        source = opening.open(files.paths, labels=files.labels, format="images")
        source = source if ids is None else source.select(ids)
        found = Recognised(source, recipe, partial(_pairs, collate))
    else:
        raise Obstacle(f"{type(inner).__name__} is no plain ImageFolder or Hugging Face Dataset")
    if collate is not default_collate:
        sides = fixed_sides(found.recipe.bind(found.source.catalog.schema))
        if None in sides.get(IMAGE, [None]):
            raise Obstacle("collate_fn gets images of several sizes")
    return found


def _recipe(transform: Any, train: bool, *, exif: bool) -> Recipe:
    if transform is None:
        raise Obstacle("the dataset has no transform")
    translation = translate(transform, given="pil")
    if translation.untranslated:
        raise Obstacle("; ".join(map(str, translation.untranslated)))
    if translation.returns != "tensor" or any(step.mixes for step in translation.steps):
        raise Obstacle("the transform does not end in one tensor")
    return _Repeating(translation.steps, train=train, exif=exif)


def _pairs(collate: Collate, images: torch.Tensor, batch: dict[str, Any], ids: np.ndarray) -> Any:
    if collate is default_collate:
        return [images, torch.from_numpy(batch[LABEL])]
    return collate([*zip(images, batch[LABEL].tolist(), strict=True)])


def _selected(dataset: Any, ids: np.ndarray) -> Any:
    return dataset.select(ids, keep_in_memory=True)


def _hugging_face(dataset: Any, collate: Collate, train: bool) -> Recognised:
    format, pictures = dataset.format, known_datasets.image_columns(dataset)
    if format["type"] != "custom" or format["output_all_columns"]:
        raise Obstacle("the dataset has no transform over its columns")
    found = tracing.trace(format["format_kwargs"]["transform"], format["columns"])
    plain, feature = dataset.with_format(None), dataset.features[found.column]
    if found.column not in pictures or not feature.decode or feature.mode not in (None, "RGB"):
        raise Obstacle(f"{found.column!r} is no column of colour images")
    recipe = _recipe(found.transform, train, exif=True)
    images = plain.select_columns([found.column])
    passed = [column for column in found.fields.values() if column not in (None, *pictures)]
    others = plain.select_columns([*dict.fromkeys(passed)]) if passed else None
    try:
        with seeded(0):
            mode, first = images[0][found.column].mode, dataset[0]
    except Exception as error:
        raise Obstacle(f"its first item cannot be made: {error}") from None
    if not found.is_converted and mode != "RGB":
        raise Obstacle(f"its images reach the transform in the mode {mode}, not RGB")
    unused = {k: tracing.StandIn(c, 0) for k, c in found.fields.items() if c and c in pictures}
    if unused and not tracing.ignores(collate, first | unused):
        raise Obstacle(
            f"its items keep the PIL image {next(iter(unused))!r}, and collate_fn uses it"
        )
    fields = {key: column for key, column in found.fields.items() if key not in unused}
    source = opening.open(images, image=found.column, label=False)
    return Recognised(source, recipe, partial(_dicts, collate, others, fields, unused))


def _dicts(
    collate: Collate,
    others: Any,
    fields: dict[str, str | None],
    unused: dict[str, Any],
    images: torch.Tensor,
    batch: dict[str, Any],
    ids: np.ndarray,
) -> Any:
    cells = {} if others is None else others[ids.tolist()]
    if collate is default_collate:
        return {key: default_collate(cells[c]) if c else images for key, c in fields.items()}
    columns = {key: cells[column] if column else images for key, column in fields.items()}
    return collate([{k: v[row] for k, v in columns.items()} | unused for row in range(len(ids))])


class _Repeating(Recipe):
    def bind(self, schema: Schema, classes: int = 0, max_boxes: int | None = None) -> BoundRecipe:
        return _BoundRepeating(**vars(super().bind(schema, classes, max_boxes)))


@dataclass(frozen=True)
class _BoundRepeating(BoundRecipe):
    def assemble(
        self, rows: Rows, size: int, name_of: Callable[[int], str], example: Callable[[], RawBatch]
    ) -> RawBatch:
        """torch's batches cannot mark a filler, so a rank with no sample repeats one."""
        return super().assemble(rows, size, name_of, example) if rows.good() else example()
