"""A CSV or JSONL file that lists images, with a class, numbers or a label map for each."""

import json
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from actors import blocks
from ingest.errors import SourceError
from ingest.sources import columns, shard_lists
from ingest.sources.catalog import Catalog
from ingest.sources.files import FileCatalog, file_table, join
from ingest.sources.formats.manifest_text import Sheet, read_sheet, with_decimal_points
from ingest.sources.labels import Labels, make_labels, sorted_names, typed
from ingest.sources.places import Place
from ingest.sources.readings import Evidence, Format, Reading
from ingest.sources.request import Request
from ingest.sources.shard_lists import sibling_splits
from ingest.sources.splits import find_split, summarise
from ingest.sources.walking import is_image_name
from ingest.sources.wrappers.selection import Selection
from ingest.storage.documents import read_text
from ingest.storage.locations import is_uri, path_in

_SPOT_CHECKS = 256


def _recognise(place: Place) -> Iterator[Reading]:
    request = place.request
    if place.given:
        if request.format or re.search(r"\.(txt|json|csv|tsv|jsonl|ndjson)$", place.name, re.I):
            opener = partial(_open_one, request, [file.path for file in place.given])
            yield Reading("manifest", Evidence.LAYOUT, "of its name's ending", opener)
    elif names := [
        n for n in shard_lists.visible(place.files) if shard_lists.MANIFEST_NAME.search(n)
    ]:
        opener = partial(_open_named, request, place.path, names)
        splits = place.split_folders or [*shard_lists.splits_named(names)]
        if not place.of_split or shard_lists.of_split(names, request.split, place.where):
            yield Reading(
                "manifest", Evidence.TABLE, f"it holds {summarise(names)}", opener, splits.copy
            )


FORMAT = Format(("manifest", "csv", "jsonl"), _recognise)


def _open_named(request: Request, folder: str, names: list[str]) -> Catalog:
    where = request.storage.uri(folder)
    if chosen := shard_lists.of_split(names, request.split, where):
        request = replace(request, split=None)
    elif found := shard_lists.splits_named(names):
        raise SourceError(f"{where} has no split {request.split!r}; it has {summarise(found)}")
    return _open_one(request, [posixpath.join(folder, name) for name in chosen or names])


def _open_one(request: Request, paths: list[str]) -> Catalog:
    if len(paths) > 1:
        names = summarise([posixpath.basename(path) for path in paths])
        raise SourceError(f"there are several manifests, {names}; open one of them")
    return open_manifest(request, paths[0])


def open_manifest(request: Request, path: str) -> Catalog:
    manifest = _Manifest(request, path)
    maps, labels = None, Labels(None, request.classes)
    if manifest.has_maps:
        maps = manifest.paths(manifest.chosen.labels[0])
    elif values := manifest.label_columns():
        classes = request.classes or _shared_classes(request, path, values)
        labels = make_labels(values, classes, manifest.name_row)
    assert manifest.chosen.image is not None
    images = manifest.paths(manifest.chosen.image)
    passed = {key: manifest.column(name) for key, name in manifest.chosen.columns.items()}
    rows = manifest.rows_of_split()
    # Checking every file would be slow, but some show whether the paths start from here.
    for paths in filter(None, (images, maps)):
        spread = rows[:: -(-len(rows) // _SPOT_CHECKS)]
        request.storage.files(join(manifest.root, paths[row]) for row in spread)
    catalog = FileCatalog(
        request,
        manifest.root,
        file_table(images),
        labels,
        maps=None if maps is None else file_table(maps),
        columns=passed,
    )
    return catalog if len(rows) == len(catalog) else Selection(catalog, rows)


def _shared_classes(request: Request, path: str, own: dict[str, pa.Array]) -> list[str] | None:
    """One class map for train.csv and val.csv, so that a class missing from one shifts no label."""
    (name, column), *others = own.items()
    if others or column.type != pa.large_string():
        return None
    names = column.unique().drop_null().to_pylist()
    for sibling in sibling_splits(request.storage, path):
        text = read_text(request.storage, sibling, request.encoding)
        found = read_sheet(request.storage.uri(sibling), text, request.image).columns
        if match := columns.match([name], found):
            names += filter(None, _texts(found[match]))
    return sorted_names(names)


def _texts(values: Sequence[Any]) -> list[str]:
    return ["" if value is None else str(value).strip() for value in values]


class _Manifest:
    def __init__(self, request: Request, path: str) -> None:
        self._request, self._where = request, request.storage.uri(path)
        self.root = posixpath.dirname(path)
        text = read_text(request.storage, path, request.encoding)
        self._sheet: Sheet = read_sheet(self._where, text, request.image)
        if not self._sheet.lines:
            raise SourceError(f"{self._where} lists no images")
        found = self._sheet.columns
        paths = [name for name in found if any(map(is_image_name, _texts(found[name][:20])))]
        self.chosen = columns.choose(request, self._where, found, paths or [*_named_paths(found)])
        if self.chosen.image is None:
            raise SourceError(columns.no_image(self._where, found))
        labels = self.chosen.labels
        self.has_maps = len(labels) == 1 and labels[0] in paths

    def name_row(self, row: int) -> str:
        return f"{self._where}, line {self._sheet.lines[row]}"

    def rows_of_split(self) -> np.ndarray:
        if (split := self._request.split) is None:
            return np.arange(len(self._sheet.lines))
        if (name := columns.match(["split"], self._sheet.columns)) is None:
            raise SourceError(f"{self._where} has no column 'split', so leave split= out")
        splits = [text.lower() for text in self._texts(name)]
        return np.flatnonzero(np.array(splits) == find_split(split, set(splits), self._where))

    def paths(self, name: str) -> list[str]:
        storage, paths = self._request.storage, self._texts(name)
        for row, path in enumerate(paths):
            if not path or "\0" in path:
                raise SourceError(f"{self.name_row(row)}: {name!r} holds no path")
            if "://" in path and is_uri(path):
                if not path.startswith(storage.scheme or "file://"):
                    raise SourceError(
                        f"{self.name_row(row)}: {path} must lie in the same storage as the manifest"
                    )
                paths[row] = posixpath.relpath(f"/{path_in(storage, path)}", f"/{self.root}")
        return paths

    def label_columns(self) -> dict[str, pa.Array]:
        found, classes = {}, self._request.classes
        for name in self.chosen.labels:
            values = self._sheet.columns[name]
            if self._sheet.is_text:
                texts = self._texts(name)
                if not set(texts) <= set(classes or ()):
                    texts = with_decimal_points(self._where, name, texts)
                found[name] = typed(name, texts, classes, self.name_row)
            elif any(isinstance(value, str) for value in values):
                found[name] = pa.array(
                    [text or None for text in self._texts(name)], pa.large_string()
                )
            else:
                try:
                    found[name] = pa.array(values)
                except (pa.ArrowException, OverflowError) as error:
                    raise SourceError(f"{self._where}: {name!r} is no label: {error}") from None
        return found

    def column(self, name: str) -> pa.Array:
        values = self._sheet.columns[name]
        kinds = set(map(type, values))
        try:
            if kinds <= {str, type(None)}:
                return pa.array(values, pa.large_string())
            if kinds <= {int, float} or kinds == {bool}:
                return pa.array(values)
        except (pa.ArrowException, OverflowError, UnicodeError):
            pass
        return blocks.column_of([json.dumps(value) for value in values], blocks.JSON)

    def _texts(self, name: str) -> list[str]:
        return _texts(self._sheet.columns[name])


def _named_paths(found: dict[str, list[Any]]) -> list[str]:
    """Images need no ending, if their column has a usual name."""
    return [name for name in found if columns.match(columns.IMAGE_NAMES, [name])]
