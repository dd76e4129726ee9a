"""Sources that `open` is handed, rather than told where to find."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from ingest.errors import ConfigError
from ingest.sources.catalog import Catalog
from ingest.sources.discovery import split_columns
from ingest.sources.discovery.readings import Evidence, Reading
from ingest.sources.discovery.walk import is_video_name
from ingest.sources.formats.detection import objects_column
from ingest.sources.labels.classes import Labels, make_labels
from ingest.sources.readers import items, known_datasets
from ingest.sources.readers.files import FileCatalog, file_table
from ingest.sources.readers.indexable import Indexable
from ingest.sources.request import Request
from ingest.sources.split_names import find_split, summarise
from ingest.sources.wrappers.selection import Selection
from ingest.storage import Storage, reading

MOST_ITEMS, MOST_ITEM_BYTES = 2_000_000, 1 << 30
"""The limits of an iterator, all of whose items are kept in memory."""
_ALL_MEASURED, _MEASURED_STEP = 4096, 17
"""Only some items of a long iterator are measured, since that takes longer than making them."""


def with_paths_as_list(location: Any) -> Any:
    """Makes a list of a column of paths, or of an iterator such as `Path.glob` gives."""
    if isinstance(location, Iterator):
        return _listed(location)
    is_column = getattr(location, "ndim", 0) == 1 and hasattr(location, "tolist")
    return location.tolist() if is_column else location


def _listed(iterator: Iterator[Any]) -> list[Any]:
    found, size = [], 0
    for item in iterator:
        found.append(item)
        step = 1 if len(found) < _ALL_MEASURED else _MEASURED_STEP
        size += 0 if len(found) % step else step * items.bytes_in(item)
        if len(found) > MOST_ITEMS or size > MOST_ITEM_BYTES:
            raise ConfigError(
                f"open keeps all items of an iterator in memory, and this one is over the limit of "
                f"{MOST_ITEMS:,} items or {MOST_ITEM_BYTES >> 30} GiB. If it ends, pass "
                "list(...) of it. Otherwise give an object with __len__ and __getitem__"
            )
    return found


def reading_of(
    request: Request, location: Any, paths: Sequence[str], labels: Any, more_images: Sequence[str]
) -> Reading | None:
    is_listed = request.format == "images" and isinstance(location, list | tuple)
    if are_videos := _are_video_files(request.storage, location, paths):
        request = replace(request, media=request.media or "videos")
    if not is_dataset(location) and (
        are_videos
        or _are_image_files(location)
        or (is_listed and (paths[1:] or labels is not None))
    ):
        opener = partial(_open_files, request, paths, labels)
        return Reading(
            "images",
            Evidence.ARGUMENT,
            f"it is a list of {'video' if are_videos else 'image'} files",
            opener,
        )
    if labels is not None:
        raise ConfigError("labels= is for a list of image files; label= chooses a column")
    if not is_dataset(location):
        return None
    opener = partial(_open_dataset, request, location, more_images)
    return Reading("dataset", Evidence.ARGUMENT, "it has __len__ and __getitem__", opener)


def is_dataset(location: Any) -> bool:
    if isinstance(location, str | bytes) or not hasattr(location, "__getitem__"):
        return False
    is_list = isinstance(location, list | tuple)
    if is_list and all(isinstance(one, str | os.PathLike) for one in location):
        return False
    return hasattr(location, "__len__")


def _are_image_files(location: Any) -> bool:
    if not isinstance(location, list | tuple) or not all(map(items.names_an_image, location)):
        return False
    return bool(location)


def _are_video_files(storage: Storage, location: Any, paths: Sequence[str]) -> bool:
    if is_dataset(location) or not all(map(is_video_name, paths)):
        return False
    with reading(storage.uri(paths[0])):
        return len(paths) > 1 or storage.stat(paths[0]) is not None  # a folder may be named so


def _open_dataset(request: Request, dataset: Any, more_images: Sequence[str]) -> Catalog:
    if isinstance(dataset, Mapping) and all(map(known_datasets.is_hugging_face, dataset.values())):
        if request.split is None:
            raise ConfigError(f"choose one of the splits {summarise(dataset)} with split=")
        dataset = dataset[find_split(request.split, [*dataset], "the dataset")]
        request = replace(request, split=None)
    if request.format:
        raise ConfigError("format= is for files, and this is a dataset object")
    catalog = _open_whole(replace(request, split=None), dataset, more_images)
    if not (splits := _splits_of_items(request, dataset)) and request.split:
        raise ConfigError("the dataset lists no splits; use source.split or source.select")
    where = type(dataset).__name__
    rows, ignored = split_columns.chosen_rows(request, splits, where, catalog.name)
    catalog.ignored = ignored
    return catalog if rows is None else Selection(catalog, rows)


def _splits_of_items(request: Request, dataset: Any) -> list[str]:
    """Returns each item's split, if a list of dicts or a Hugging Face dataset has that field."""
    if known_datasets.is_plain_table(dataset):
        names = dataset.column_names
    elif isinstance(dataset, list | tuple) and isinstance(dataset[0], Mapping):
        names = [name for name in dataset[0] if isinstance(name, str)]
    else:
        return []
    for name in split_columns.columns_among({*names} - {*(request.label or ())}):
        if found := known_datasets.label_columns(dataset, [name]):
            ids = known_datasets.class_names(dataset, [name])
            if splits := split_columns.splits_in(name, found[name], ids):
                return splits
    return []


def _open_whole(request: Request, dataset: Any, more_images: Sequence[str]) -> Catalog:
    if known_datasets.is_hugging_face(dataset) and dataset.format["type"] != "custom":
        features = dataset.features
        if names := objects_column.needed_columns(request, features.arrow_schema):
            table = dataset.with_format("arrow", columns=names)[:]
            images = Indexable(request, dataset.remove_columns(names[0]), more_images)
            return objects_column.with_objects(
                images, request, "Dataset", table, features.to_dict()
            )
    inner, ids = known_datasets.without_subsets(dataset)
    is_untouched = not (getattr(inner, "transform", None) or request.names_columns)
    if not is_untouched or (files := known_datasets.files_of(inner)) is None:
        return Indexable(request, dataset, more_images)
    catalog = _open_files(request, *files)
    return catalog if ids is None else Selection(catalog, ids)


def _open_files(
    request: Request, paths: Sequence[str], labels: Any, stored_classes: list[str] | None = None
) -> Catalog:
    if request.split or request.names_columns:
        raise ConfigError("a list of images has no splits or columns; give labels with labels=")
    found = Labels(None, request.classes)
    if labels is not None and request.label != ():
        values = labels.tolist() if hasattr(labels, "tolist") else labels
        if not isinstance(values, list | tuple) or len(values) != len(paths):
            raise ConfigError(f"labels must be a list with one for each of {len(paths)} images")
        try:
            column = {"labels": pa.array(values)}
        except pa.ArrowException as error:
            raise ConfigError(f"labels must all be names, ids or numbers: {error}") from None
        found = make_labels(
            column,
            request.classes,
            paths.__getitem__,
            stored_classes=stored_classes,
            tags=request.tags,
        )
    # Without the folder that they share, so that a saved state outlives a move.
    root = os.path.commonpath([os.path.dirname(min(paths)), os.path.dirname(max(paths))])
    files = file_table(path.removeprefix(root).lstrip("/") for path in paths)
    return FileCatalog(request, root, files, found)
