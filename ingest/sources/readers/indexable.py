"""A source over anything with `__len__` and `__getitem__`."""

import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from actors import blocks, kinds
from actors.blocks.failures import BadSample
from actors.kinds import boxes
from actors.kinds.objects import BOX_LABELS, BOXES
from actors.kinds.schema import IMAGE, LABEL, Schema, object_kinds
from actors.user_code import calls
from actors.user_code.generators import generators_in
from actors.user_code.seeds import borrowed, seeded
from ingest.errors import ConfigError, SourceError
from ingest.runtime.shipment import Shipment
from ingest.sources.catalog import Catalog, Load, Reader, load_now
from ingest.sources.labels import columns, geometry
from ingest.sources.labels.annotations import SIZES
from ingest.sources.labels.classes import Labels, make_labels
from ingest.sources.readers import items, known_datasets
from ingest.sources.readers.item_objects import ItemObjects, objects_in
from ingest.sources.readers.row_by_row import read_rows
from ingest.sources.request import Request

_TRIES = 32
_ITEM = "__item"


@dataclass(frozen=True)
class _Layout:
    """Maps each name in a batch to the item's key."""

    images: dict[str, str]
    others: dict[str, str]
    types: dict[str, pa.DataType]
    labels: tuple[str, ...] = ()
    has_label_maps: bool = False
    class_ids: Mapping[Any, int] | None = None
    objects: ItemObjects | None = None


class Indexable(Catalog):
    def __init__(self, request: Request, dataset: Any, more_images: Iterable[str] = ()) -> None:
        self.setup, self._title = request.setup, type(dataset).__name__
        self._dataset = known_datasets.undecoded(dataset)
        self._length = len(dataset)
        self._version = uuid.uuid4().hex  # nothing tells whether an object has changed
        later = self._first_items()
        first = next(later)
        if objects := objects_in(request, self._title, chain([first], later)):
            request, first = _with_objects(request, objects, self._title, first)
        layout = _choose(request, self._title, first, more_images, objects)
        keys = [*layout.others.items(), *((LABEL, key) for key in layout.labels)]
        self._geometry = [name for name, key in keys if geometry.is_geometry(key, first[key])]
        named = [objects.keys.get(BOX_LABELS, "")] if objects else []
        stored = known_datasets.class_names(dataset, layout.labels or named)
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
        schema = Schema.usual(self.read([]), **stated, **object_kinds(self._layout.others))
        return geometry.with_unmovable(schema, self._geometry)

    def _first_items(self) -> Iterator[Mapping[str, Any]]:
        """Reads the first few items, of which at least one must be readable."""
        failures, tries = [], min(self._length, _TRIES)
        for i in range(tries):
            try:
                yield _fetch(self._dataset, i, 0, generators_in(self._dataset))
            except BadSample as failure:
                failures.append(f"item {i}: {failure}")
        if len(failures) == tries:
            raise SourceError(f"{self._title} gives no sample: {[*failures, 'it is empty'][0]}")

    def _with_labels(
        self, layout: _Layout, first: Mapping[str, Any], request: Request, stored: list[str] | None
    ) -> _Layout:
        if not layout.labels:
            return layout
        value = first[layout.labels[0]]
        class_ids: dict[str | int, int] | None = None
        is_points = geometry.tv_tensor_type(value) == "KeyPoints"
        if len(layout.labels) == 1 and items.is_label_map(value) and not is_points:
            return replace(layout, types=layout.types | {LABEL: blocks.ARRAYS}, has_label_maps=True)
        is_nested = (layout.objects and layout.objects.holder) or getattr(value, "ndim", 0) > 1
        if not is_nested and (listed := known_datasets.label_columns(self._dataset, layout.labels)):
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


def _with_objects(
    request: Request, objects: ItemObjects, where: str, first: Mapping[str, Any]
) -> tuple[Request, Mapping[str, Any]]:
    """Returns the request and the first item, both with the names that objects have in a batch."""
    try:
        first = objects.flattened(first)
    except BadSample as failure:
        raise SourceError(f"{where}'s first item: {failure}") from None
    old = {objects.holder, *objects.keys.values()}
    label = request.label and (tuple(name for name in request.label if name not in old) or None)
    passed = request.columns
    if passed:
        held = [name for name, key in objects.keys.items() if key in passed or objects.holder]
        passed = (*dict.fromkeys([*(n for n in passed if n not in old), BOXES, BOX_LABELS, *held]),)
    return replace(request, label=label, columns=passed), first


def _choose(
    request: Request,
    where: str,
    first: Mapping[str, Any],
    more_images: Iterable[str],
    objects: ItemObjects | None,
) -> _Layout:
    names = [name for name in first if isinstance(name, str)]
    followers = object_kinds(names)
    pictures = [n for n in names if items.could_be_image(first[n]) and n not in followers]
    image, labels, others = columns.choose(request, where, names, pictures, (["pixel_values"], ()))
    if image is None and IMAGE not in first:
        raise SourceError(columns.no_image(where, names))
    images = {IMAGE: image or IMAGE}
    for name in more_images:
        images[name] = columns.choose(replace(request, image=name), where, names, ()).image or name
    if not request.columns:
        others = _other_fields(request, where, first, taken={*images.values(), *labels})
    further = {name: key for name, key in others.items() if items.is_surely_image(first[key])}
    if mask := next(filter(geometry.names_a_mask, further), None):
        raise ConfigError(
            f"{where}: {mask!r} would be resized and recoloured like a photograph. For a label "
            f"map, pass label={mask!r}; for an image, list it in image=; or leave it out with "
            "columns="
        )
    images |= further
    others = {name: key for name, key in others.items() if name not in images}
    types = {name: items.type_of(first[key]) for name, key in others.items()}
    types |= dict.fromkeys(object_kinds(others), blocks.ARRAYS)
    types = dict.fromkeys(images, blocks.ARRAYS) | types
    if objects and objects.is_relative:
        types[SIZES] = boxes.NOTES
    return _Layout(images, others, types, labels, objects=objects)


def _other_fields(
    request: Request, where: str, first: Mapping[str, Any], taken: set[str]
) -> dict[str, str]:
    """Returns the fields that pass into a batch if the user names no columns."""
    names = [name for name in first if isinstance(name, str)]
    followers, taken = object_kinds(names), taken | {IMAGE, LABEL, "index"}
    others = [name for name in names if name not in taken and not name.startswith("__")]
    if request.label == ():  # the images alone
        others = [n for n in others if n in followers or not geometry.is_geometry(n, first[n])]
    if "mask" in others:
        raise ConfigError(
            f"{where}: batches use the name 'mask' for their real rows. Pass label='mask', "
            "or choose the other fields with columns="
        )
    return {name: name for name in others}


def _fetch(dataset: Any, i: int, key: int, generators: list[Any] | None) -> Mapping[str, Any]:
    """Gets an item. Without `generators`, the dataset is known to draw no random numbers."""
    try:
        with nullcontext() if generators is None else seeded(key, generators):
            item = dataset[i]
    except Exception as error:
        raise calls.failure("__getitem__", error) from None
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
        if layout.objects:
            item = layout.objects.flattened(item)
        for key in (*layout.images.values(), *layout.others.values(), *layout.labels):
            if key not in item:
                raise BadSample(f"it lacks {key!r}, which the first sample has")
        values: dict[str, Any] = {
            name: items.image_of(item[key]) for name, key in layout.images.items()
        }
        for name, key in layout.others.items():
            values[name] = items.fitted(key, item[key], layout.types[name])
        if SIZES in layout.types:
            values[SIZES] = {"height": 0, "width": 0, "relative": True}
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
