"""A manifest's rows as samples: their files, labels, columns and splits."""

import copy
import json
import logging
import posixpath
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from actors import blocks
from ingest.errors import SourceError
from ingest.sources import columns, split_columns
from ingest.sources.catalog import Catalog
from ingest.sources.files import FileCatalog, file_table
from ingest.sources.formats.manifest_paths import is_file, resolved
from ingest.sources.formats.manifest_text import ID_NAMES, Sheet, read_sheet
from ingest.sources.formats.table_files import parsing
from ingest.sources.label_texts import typed
from ingest.sources.labels import Labels, make_labels, names_in, shared_names
from ingest.sources.places import Place
from ingest.sources.request import Request
from ingest.sources.shard_lists import sibling_splits, split_of
from ingest.sources.splits import split_meant
from ingest.sources.walking import is_image_name
from ingest.sources.wrappers.selection import Selection
from ingest.storage import reading
from ingest.storage.documents import read_text
from ingest.storage.locations import is_uri, path_in

_log = logging.getLogger("ingest")


class Manifest:
    def __init__(self, request: Request, path: str, most_bytes: int | None = None) -> None:
        """With `most_bytes`, of the first rows alone."""
        self._request, self._path, self._where = request, path, request.storage.uri(path)
        self.root = Place(request, request.root or posixpath.dirname(path))
        self._sheet = self._read(path, most_bytes)
        if not self._sheet.lines:
            raise SourceError(f"{self._where} lists no images")
        self._ignored = {"lines above the header": n} if (n := self._sheet.title_lines) else {}

    def _read(self, path: str, most_bytes: int | None = None) -> Sheet:
        request, storage = self._request, self._request.storage
        if path.endswith(".parquet"):
            with reading(storage.uri(path)), parsing("its table"):
                table = pq.read_table(storage.load_whole(storage.file(path), pa.BufferReader))
            return Sheet(table.to_pydict(), [*range(1, len(table) + 1)])
        text = read_text(storage, path, request.encoding, most_bytes)
        return read_sheet(storage.uri(path), text, request.image, partial(is_file, self.root))

    @cached_property
    def _path_columns(self) -> list[str]:
        found = self._sheet.columns
        return [name for name in found if any(map(is_image_name, _texts(found[name][:20])))]

    @cached_property
    def chosen(self) -> columns.Chosen:
        found, paths = self._sheet.columns, self._path_columns
        # Images need no ending, if their column has a usual name.
        named = columns.match((*columns.IMAGE_NAMES, *ID_NAMES), found)
        if named and all(columns.match(columns.LABEL_NAMES, [name]) for name in paths):
            paths = [*dict.fromkeys([*paths, named])]
        chosen = columns.choose(self._request, self._where, found, paths)
        if chosen.image is None:
            raise SourceError(columns.no_image(self._where, found))
        return chosen

    @property
    def has_maps(self) -> bool:
        return len(self.chosen.labels) == 1 and self.chosen.labels[0] in self._path_columns

    @property
    def has_labels(self) -> bool:
        return (
            columns.match(self._request.label or columns.LABEL_NAMES, self._sheet.columns)
            is not None
        )

    @cached_property
    def splits(self) -> list[str]:
        """Each row's; empty if no column says it."""
        name = split_columns.column_among(self._sheet.columns)
        return split_columns.splits_in(name, self._sheet.columns[name]) if name else []

    @cached_property
    def rows(self) -> Sequence[int]:
        """Those of the split that was asked for."""
        split, splits = self._request.split, self.splits
        if split is not None and not splits:
            folders = (path.split("/")[:-1] for path in self._found(range(len(self._sheet.lines))))
            splits = [next(filter(split_meant, names), "") for names in folders]
            if not any(splits):
                raise SourceError(f"{self._where} has no column 'split', so leave split= out")
        if split is None:
            return range(len(self._sheet.lines))
        return split_columns.rows_of(split, splits, self._where, self._ignored)

    @cached_property
    def images(self) -> list[str]:
        return self._found(self.rows)

    def texts(self, name: str) -> list[str]:
        return _texts(self._sheet.columns[name])

    def open(self, beside: Place | None = None) -> Catalog:
        """The images directly in `beside` should all be listed."""
        request, rows, labels = self._request, self.rows, Labels(None, self._request.classes)
        if request.split is None:
            split_columns.report_joined(self._where, self.splits)
        names, part = self.chosen.labels, self
        if len(rows) < len(self._sheet.lines) and not all(all(self.texts(n)) for n in names):
            # Another split, or this one, has no labels.
            part = self._only(rows)
            rows = range(len(rows))
        maps = None
        if self.has_maps and any(part.texts(names[0])):
            maps = file_table(part._found(rows, names[0]))
        elif names and not self.has_maps:
            labels = self._labels(part)
        images = self.images if part is self else [self.images[row] for row in self.rows]
        if beside and request.split is None:
            listed = {posixpath.basename(path) for path in images}
            if unlisted := sum(name not in listed for name in beside.images):
                self._ignored["images that it does not list"] = unlisted
        passed = {key: part._column(name) for key, name in self.chosen.columns.items()}
        catalog = FileCatalog(
            request,
            self.root.path,
            file_table(images),
            labels,
            maps=maps,
            columns=passed,
            ignored=self._ignored,
        )
        return catalog if len(rows) == len(catalog) else Selection(catalog, rows)

    def _only(self, rows: Sequence[int]) -> "Manifest":
        part, sheet = copy.copy(self), self._sheet
        found = {name: [values[row] for row in rows] for name, values in sheet.columns.items()}
        part._sheet = sheet._replace(columns=found, lines=[sheet.lines[row] for row in rows])
        part.splits = self.splits and [self.splits[row] for row in rows]
        return part

    def _name_row(self, row: int) -> str:
        return f"{self._where}, line {self._sheet.lines[row]}"

    def _found(self, rows: Sequence[int], column: str | None = None) -> list[str]:
        name = column or str(self.chosen.image)
        storage, paths = self._request.storage, self.texts(name)
        for row, path in enumerate(paths):
            if not path or "\0" in path:
                raise SourceError(f"{self._name_row(row)}: {name!r} holds no path")
            if "://" in path and is_uri(path):
                if not path.startswith(storage.scheme or "file://"):
                    raise SourceError(
                        f"{self._name_row(row)}: {path} must lie in the manifest's own storage"
                    )
                paths[row] = posixpath.relpath(f"/{path_in(storage, path)}", f"/{self.root.path}")
        own = split_meant(split_of(self._path) or self._request.split or "") or ""
        splits = [split_meant(split) or "" for split in self.splits] or [own] * len(paths)
        return resolved(self.root, paths, rows, splits, self._name_row)

    def _labels(self, part: "Manifest") -> Labels:
        """Of a part of its rows, with the classes of all."""
        request, names = self._request, self.chosen.labels
        values = {name: self._typed(name, request.classes) for name in names}
        classes = request.classes or (
            self._shared_classes(*values.items()) if len(names) == 1 else None
        )
        if part is not self or (classes and pa.types.is_integer(values[names[0]].type)):
            values = {name: part._typed(name, classes) for name in names}
        labels = make_labels(values, classes, part._name_row, tags=request.tags)
        if labels.values is None and part is self:
            _log.warning("%s: %r is empty, so there are no labels", self._where, names[0])
        return labels

    def _shared_classes(self, label: tuple[str, pa.Array]) -> list[str] | None:
        """With the same manifest of other splits, where a name makes names of all numbers."""
        (name, column), request = label, self._request
        are_ids = bool(self._sheet.separator) and pa.types.is_integer(column.type)
        if (names := names_in(column, request.tags)) is None and not are_ids:
            return None
        by_split, has_names = {split_of(self._path): names or {*self.texts(name)}}, bool(names)
        for path in sibling_splits(request.storage, self._path):
            # A test's labels are often a stand-in.
            if are_ids and split_meant(split_of(path)) == "test":
                continue
            with suppress(*[SourceError] * are_ids):
                other = copy.copy(self)
                other._sheet, other._where = self._read(path), request.storage.uri(path)
                if match := columns.match([name], other._sheet.columns):
                    names = names_in(other._typed(match, None), request.tags)
                    by_split[split_of(path)] = names or {*other.texts(match)}
                    has_names = has_names or bool(names)
        by_split = {split: own - {""} for split, own in by_split.items()}
        return shared_names(self._where, by_split, bool(request.tags)) if has_names else None

    def _typed(self, name: str, classes: list[str] | None) -> pa.Array:
        values, request = self._sheet.columns[name], replace(self._request, classes=classes)
        if self._sheet.separator:
            return typed(name, _texts(values), request, self._name_row, self._sheet.separator)
        if any(isinstance(value, str) for value in values):
            return pa.array([text or None for text in _texts(values)], pa.large_string())
        try:
            return pa.array(values)
        except (pa.ArrowException, OverflowError) as error:
            raise SourceError(f"{self._where}: {name!r} is no label: {error}") from None

    def _column(self, name: str) -> pa.Array:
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


def _texts(values: Sequence[Any]) -> list[str]:
    return ["" if value is None else str(value).strip() for value in values]
