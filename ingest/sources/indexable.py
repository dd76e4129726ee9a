"""A source over anything with `__len__` and `__getitem__`."""

import logging
import uuid
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from actors import blocks, kinds, user_functions
from actors.failures import BadSample
from actors.generators import generators_in
from actors.schema import IMAGE, LABEL, Schema, object_kinds
from actors.seeding import borrowed, seeded
from ingest.errors import ConfigError, SourceError
from ingest.sources import columns, items, known_datasets
from ingest.sources.catalog import Catalog, Load, Reader, load_now
from ingest.sources.labels import Labels, make_labels
from ingest.sources.request import Request
from ingest.sources.rows import read_rows
from ingest.sources.shipping import Shipment

_TRIES = 32
_ITEM = "__item"
_log = logging.getLogger("ingest")


@dataclass(frozen=True)
class _Layout:
    """From the name in a batch to the item's key."""

    images: dict[str, str]
    others: dict[str, str]
    types: dict[str, pa.DataType]
    labels: tuple[str, ...] = ()
    """If they are read from each item."""
    has_label_maps: bool = False
    class_ids: Mapping[Any, int] | None = None


class Indexable(Catalog):
    def __init__(self, request: Request, dataset: Any, more_images: Iterable[str] = ()) -> None:
        self.setup, self._title = request.setup, type(dataset).__name__
        self._dataset, self._length = known_datasets.undecoded(dataset), len(dataset)
        self._version = uuid.uuid4().hex  # nothing tells whether an object has changed
        first = self._first_item()
        layout = _choose(request, self._title, first, more_images)
        stored = known_datasets.class_names(dataset, layout.labels)
        self._labels = Labels(None, request.classes or stored)
        self._layout = self._with_labels(layout, first, request, stored)
        self.classes = self._labels.classes

    def __len__(self) -> int:
        return self._length

    def name(self, i: int) -> str:
        return f"{self._title}[{i}]"

    def locate(self, ids: np.ndarray, load: Load = load_now) -> pa.Table:
        if (length := len(self._dataset)) != self._length:
            raise SourceError(f"{self._title} had {self._length} items at open, and has {length}")
        return pa.table({_ITEM: np.asarray(ids, np.int64), **self._labels.column(ids)})

    def reader(self) -> Reader:
        return _ItemReader(Shipment(self._dataset), self._layout)

    def identify(self) -> Iterable[bytes | memoryview]:
        return self._title.encode(), str(self._length).encode(), *self._labels.identify()

    def version(self) -> str:
        return self._version

    def listed_labels(self) -> np.ndarray | None:
        return self._labels.values

    @cached_property
    def schema(self) -> Schema:
        stated: dict[str, kinds.Kind] = dict.fromkeys(self._layout.images, kinds.Image())
        if self._layout.has_label_maps:
            stated[LABEL] = kinds.LabelMap()
        return Schema.usual(self.read([]), **stated, **object_kinds(self._layout.others))

    def _first_item(self) -> Mapping[str, Any]:
        failures = ["it is empty"] * (not self._length)
        for i in range(min(self._length, _TRIES)):
            try:
                return _fetch(self._dataset, i, 0, generators_in(self._dataset))
            except BadSample as failure:
                failures.append(f"item {i}: {failure}")
        raise SourceError(f"{self._title} gives no sample: {failures[0]}")

    def _with_labels(
        self, layout: _Layout, first: Mapping[str, Any], request: Request, stored: list[str] | None
    ) -> _Layout:
        if not layout.labels:
            return layout
        value = first[layout.labels[0]]
        class_ids: dict[str | int, int] | None = None
        if len(layout.labels) == 1 and items.is_label_map(value):
            return replace(layout, types=layout.types | {LABEL: blocks.ARRAYS}, has_label_maps=True)
        if listed := known_datasets.label_columns(self._dataset, layout.labels):
            self._labels = make_labels(
                listed, request.classes, self.name, stored_classes=stored, tags=request.tags
            )
            return replace(layout, labels=())
        kind = items.type_of(value) if len(layout.labels) == 1 else blocks.ARRAYS
        if kind == items.TEXT and not self._labels.classes:
            raise ConfigError(f"{self._title}'s labels are names; list them in classes=")
        if kind == items.TEXT or (stored and request.classes):
            names = self._labels.classes or []
            class_ids = {name: label for label, name in enumerate(names)}
            class_ids |= {at: class_ids[n] for at, n in enumerate(stored or ()) if n in class_ids}
        if class_ids or pa.types.is_integer(kind) or pa.types.is_boolean(kind):
            kind = pa.int64()
        kind = pa.float32() if pa.types.is_floating(kind) else kind
        return replace(layout, types=layout.types | {LABEL: kind}, class_ids=class_ids)


def _choose(
    request: Request, where: str, first: Mapping[str, Any], more_images: Iterable[str]
) -> _Layout:
    names = [name for name in first if isinstance(name, str)]
    pictures = [name for name in names if items.could_be_image(first[name])]
    image, labels, others = columns.choose(request, where, names, pictures, (["pixel_values"], ()))
    if image is None and IMAGE not in first:
        raise SourceError(columns.no_image(where, names))
    images = {IMAGE: image or IMAGE}
    for name in more_images:
        images[name] = columns.choose(replace(request, image=name), where, names, ()).image or name
    if not request.columns:
        taken = {*images.values(), *labels, IMAGE, LABEL, "index"}
        others = {name: name for name in names if name not in taken and name[:2] != "__"}
        if "mask" in others:
            raise ConfigError(
                f"{where}: batches use the name 'mask' for their real rows. Pass label='mask', "
                "or choose the other fields with columns="
            )
    images |= {name: key for name, key in others.items() if items.is_surely_image(first[key])}
    others = {name: key for name, key in others.items() if name not in images}
    types = {name: items.type_of(first[key]) for name, key in others.items()}
    types |= dict.fromkeys(object_kinds(others), blocks.ARRAYS)
    if "boxes" in others and not object_kinds(others):
        _log.warning("%s: no transform moves 'boxes' unless 'box_labels' stands beside it", where)
    return _Layout(images, others, dict.fromkeys(images, blocks.ARRAYS) | types, labels)


def _fetch(dataset: Any, i: int, key: int, generators: list[Any] | None) -> Mapping[str, Any]:
    """Without `generators`, the dataset is known to draw nothing."""
    try:
        with nullcontext() if generators is None else seeded(key, generators):
            item = dataset[i]
    except Exception as error:
        raise user_functions.failure("__getitem__", error) from None
    return items.as_fields(item)


@dataclass(frozen=True)
class _ItemReader:
    dataset: Shipment
    layout: _Layout

    def __call__(self, ticket: pa.Table) -> pa.Table:
        dataset, ids = self.dataset.open(), ticket[_ITEM].to_pylist()
        keys = ticket[blocks.KEY].to_pylist() if blocks.KEY in ticket.column_names else ids
        own = None if known_datasets.is_plain_table(dataset) else generators_in(dataset)

        def read(row: int) -> dict[str, Any]:
            return self._values(_fetch(dataset, ids[row], keys[row], own))

        with borrowed:
            block = read_rows(ticket, read, self.layout.types, None)
        for name in self.layout.images:
            arrays = blocks.whole(block[name])
            if all(len(shape or "") < 2 for shape in arrays.field("shape").to_pylist()):
                at = block.column_names.index(name)
                block = block.set_column(at, name, arrays.field("data"))  # all are files
        return block

    def _values(self, item: Mapping[str, Any]) -> dict[str, Any]:
        layout = self.layout
        for key in (*layout.images.values(), *layout.others.values(), *layout.labels):
            if key not in item:
                raise BadSample(f"it lacks {key!r}, which the first sample has")
        values = {name: items.image_of(item[key]) for name, key in layout.images.items()}
        for name, key in layout.others.items():
            values[name] = items.fitted(key, item[key], layout.types[name])
        if layout.labels:
            values[LABEL] = self._label([item[key] for key in layout.labels])
        return values

    def _label(self, parts: list[Any]) -> Any:
        layout, label = self.layout, parts[0]
        if layout.has_label_maps:
            return items.label_map_of(label)
        if layout.types[LABEL] == blocks.ARRAYS:
            arrays = [items.fitted(LABEL, part, blocks.ARRAYS) for part in parts]
            return (arrays[0] if len(parts) == 1 else np.hstack(arrays)).astype(np.float32)
        if not (layout.class_ids and isinstance(label, str)):
            label = items.fitted(LABEL, label, layout.types[LABEL])
        if layout.class_ids and label not in layout.class_ids:
            raise BadSample(f"its class {label!r} is not in classes=")
        return layout.class_ids[label] if layout.class_ids else label
