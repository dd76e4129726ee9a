"""Parquet and Arrow files, as Hugging Face writes them. A row group or batch is a chunk."""

import json
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa

from actors import blocks
from actors.blocks.failures import BadSample
from ingest.errors import ConfigError, SourceError
from ingest.sources.catalog import Catalog, Chunk, Load, Reader, load_now
from ingest.sources.discovery import split_columns
from ingest.sources.discovery.sharded import Sharded
from ingest.sources.formats.detection import objects_column
from ingest.sources.formats.tables import table_files
from ingest.sources.formats.tables.table_files import GROUP, TableFormat, parsing
from ingest.sources.labels import captions, columns, sizes
from ingest.sources.labels.classes import Labels, make_labels
from ingest.sources.readers import size_limits
from ingest.sources.readers.row_by_row import encoded_block
from ingest.sources.request import SHARD, IndexCache, Request, version_of
from ingest.sources.wrappers.captioned import without_gaps
from ingest.sources.wrappers.selection import Selection
from ingest.storage import File, Storage, reading
from ingest.storage.cache import key_of
from ingest.storage.documents import described_by


def open_tables(format: TableFormat, request: Request, files: list[File]) -> Catalog:
    storage = request.storage
    where = request.storage.uri(files[0].path)
    schema = _first_schema(format, storage, files)
    pictures = [f.name for f in schema if _may_be_picture(table_files.plain_field(f).type)]
    chosen, holds_videos = _choose(format, request, where, schema, pictures)
    read = {"image": str(chosen.image), **chosen.columns}
    listed = chosen.labels
    if len(listed) == 1 and listed[0] in pictures:
        read["label"], listed = listed[0], ()
    needed = pa.schema(schema.field(name) for name in dict.fromkeys([*read.values(), *listed]))
    scan = partial(_scan, format, needed, listed)
    index = request.index_cache.index(storage, files, scan, format.name, str(needed), listed)
    texts = [field.name for field in schema if captions.may_hold(field.type)]
    caption, has = columns.caption_among(request, texts, chosen), None
    if caption and len(index):  # apart from `index`, since its sizes decide the order
        has = _have_captions(format, request, files, schema.field(caption), bool(chosen.labels))
    catalog = _Tables(request, format, files, index, schema, read, None if has is None else caption)
    values = {name: _values(index, name) for name in listed if len(index)}
    names = _class_names(where, schema, listed[0]) if len(listed) == 1 else None
    splits = _splits_of_rows(format, request, files)
    rows, ignored = split_columns.chosen_rows(request, splits, where, catalog.name)
    if rows is not None:
        # Rows of other splits may have no label; they borrow one of this split's.
        values = {
            n: split_columns.with_stand_ins(v, rows) if v.null_count else v
            for n, v in values.items()
        }
    labels = make_labels(
        values, request.classes, catalog.name, stored_classes=names, tags=request.tags
    )
    catalog.labels, catalog.classes, catalog.ignored = labels, labels.classes, ignored
    catalog.has_gathered_classes, catalog.holds_videos = labels.are_gathered, holds_videos
    if sides := sizes.size_columns(schema.names):
        catalog.read_sizes = partial(_sizes, format, storage, request.index_cache, files, sides)
    whole = _with_any_objects(catalog, format, request, files, schema)
    if rows is not None:
        whole = Selection(whole, rows)
        has = None if has is None else has[rows]
    return whole if has is None else without_gaps(request, where, whole, has)


def _choose(
    format: TableFormat, request: Request, where: str, schema: pa.Schema, pictures: list[str]
) -> tuple[columns.ChosenColumns, bool]:
    """Returns the columns to read, and whether the samples are videos."""
    videos = [name for name in pictures if _is_video(where, schema, name)]
    images = [n for n in pictures if n not in videos and columns.match(columns.IMAGE_NAMES, [n])]
    holds_videos = columns.are_videos(request, where, images, videos)
    usual = videos if holds_videos else [], ()
    chosen = columns.choose(request, where, schema.names, pictures, usual)
    if chosen.image is None:
        hint = ", or if it lists paths, pass format='manifest'" if format.name == "parquet" else ""
        raise SourceError(columns.no_image(where, schema.names) + hint)
    if chosen.image not in pictures:
        kind = schema.field(chosen.image).type
        raise ConfigError(f"{where}: {chosen.image!r} holds {kind}, not the bytes of images")
    return chosen, holds_videos


def _first_schema(format: TableFormat, storage: Storage, files: list[File]) -> pa.Schema:
    with reading(storage.uri(files[0].path)), parsing("its header"):
        return format.schema(storage, files[0])


def _values(index: pa.Table, name: str) -> pa.Array:
    """Returns a column that `_scan` has read, with a value for each row of the files."""
    return blocks.whole(index[f"label:{name}"]).flatten()


def _whole_columns(
    format: TableFormat, storage: Storage, cache: IndexCache, files: list[File], names: list[str]
) -> list[pa.Array]:
    """Reads these columns of all files, or takes them from the cache."""
    needed = pa.schema(map(_first_schema(format, storage, files).field, names))
    scan = partial(_scan, format, needed, names)
    index = cache.index(storage, files, scan, format.name, str(needed), tuple(names))
    return [_values(index, name) for name in names]


def _sizes(
    format: TableFormat, storage: Storage, cache: IndexCache, files: list[File], sides: list[str]
) -> np.ndarray | None:
    try:
        return sizes.sizes_in(*_whole_columns(format, storage, cache, files, sides))
    except SourceError:  # a later file may lack them
        return None


def _have_captions(
    format: TableFormat, request: Request, files: list[File], field: pa.Field, is_labelled: bool
) -> np.ndarray | None:
    """Returns which rows have a caption, or None if captions are not read."""

    def scan(storage: Storage, file: File) -> pa.Table:
        groups = _scan(format, pa.schema([field]), [field.name], storage, file)
        return pa.table({"has": captions.present(_values(groups, field.name))})

    index = request.index_cache.index(request.storage, files, scan, "captions", str(field))
    has = index["has"].to_numpy()
    where = request.storage.uri(files[0].path)
    return has if captions.are_read(request, where, has, is_labelled) else None


def _with_any_objects(
    images: Catalog, format: TableFormat, request: Request, files: list[File], schema: pa.Schema
) -> Catalog:
    if not (names := objects_column.needed_columns(request, schema)) or not len(images):
        return images
    storage = request.storage
    where = request.storage.uri(files[0].path)
    table = pa.table(_whole_columns(format, storage, request.index_cache, files, names), names)
    return objects_column.with_objects(images, request, where, table, _features(where, schema))


def _splits_of_rows(format: TableFormat, request: Request, files: list[File]) -> list[str]:
    """Returns each row's split; empty unless a column gives them."""
    storage = request.storage
    where = request.storage.uri(files[0].path)
    schema = _first_schema(format, storage, files)
    for name in split_columns.columns_among({*schema.names} - {*(request.label or ())}):
        if pa.types.is_nested(schema.field(name).type):
            continue
        (values,) = _whole_columns(format, storage, request.index_cache, files, [name])
        if splits := split_columns.splits_in(name, values, _class_names(where, schema, name)):
            return splits
    return []


def _may_be_picture(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return "bytes" in kind.names
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def _is_video(where: str, schema: pa.Schema, name: str) -> bool:
    if columns.match(columns.VIDEO_NAMES, [name]):
        return True
    with suppress(SourceError):  # a description matters only where it gives classes or objects
        feature = _features(where, schema).get(name)
        return isinstance(feature, dict) and feature.get("_type") == "Video"
    return False


def _features(where: str, schema: pa.Schema) -> dict[str, Any]:
    with described_by(where, "a Hugging Face dataset"):
        info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
        return dict(info.get("features", {}))


def _class_names(where: str, schema: pa.Schema, label: str) -> list[str] | None:
    with described_by(where, "a Hugging Face dataset"):
        feature: Any = _features(where, schema).get(label)
        if isinstance(feature, list) or "feature" in (feature or ()):  # a list of classes
            feature = feature[0] if isinstance(feature, list) else feature["feature"]
        names = feature.get("names") if isinstance(feature, dict) else None
        return [str(name) for name in names] if names else None


def _scan(
    format: TableFormat, needed: pa.Schema, labels: Sequence[str], storage: Storage, file: File
) -> pa.Table:
    """Returns a row for each row group, with a list of its values for each label."""
    with parsing("its header"):
        schema = format.schema(storage, file)
    for field in needed:
        if field.name not in schema.names or schema.field(field.name).type != field.type:
            raise BadSample(
                f"it has no column {field.name!r} of {field.type}, as the first file has"
            )
    groups, values = format.scan(storage, file, needed.names, labels)
    table = pa.table([*np.array(groups, np.int64).reshape(-1, len(GROUP)).T.copy()], GROUP)
    offsets = np.append(0, np.cumsum(table["rows"].to_numpy()))
    for name in labels:
        column = pa.LargeListArray.from_arrays(offsets, blocks.whole(values[name]))
        table = table.append_column(f"label:{name}", column)
    return table


class _Tables(Catalog):
    def __init__(
        self,
        request: Request,
        format: TableFormat,
        files: Sequence[File],
        index: pa.Table,
        schema: pa.Schema,
        read: Mapping[str, str],
        caption: str | None,
    ) -> None:
        read = {**read, columns.CAPTION: caption} if caption else read
        self._has_captions = bool(caption)
        self._storage, self.setup = request.storage, request.setup
        self._files = files
        self._read = read
        self.labels = Labels()
        plain = pa.schema(table_files.plain_field(schema.field(name)) for name in {*read.values()})
        self._empty = _shape(read, pa.RecordBatch.from_pylist([], plain))
        self._shards = index[SHARD].to_numpy()
        self._starts = np.append(0, np.cumsum(index["rows"].to_numpy()))
        load = partial(_load, format, request.storage, read)
        self.chunks = [
            Chunk(group["size"], partial(load, files[shard], group))
            for shard, group in zip(self._shards, index.select(GROUP).to_pylist(), strict=True)
        ]

    def __len__(self) -> int:
        return int(self._starts[-1])

    def chunk_of(self, ids: Any) -> Any:
        return np.searchsorted(self._starts, ids, side="right") - 1

    def name(self, i: int) -> str:
        shard = self._shards[self.chunk_of(i)]
        first = self._starts[np.searchsorted(self._shards, shard)]
        return f"{self._storage.uri(self._files[shard].path)}#{i - first}"

    def locate(self, ids: np.ndarray, load: Load = load_now) -> pa.Table:
        load = cache(load)
        rows = [self._empty]
        shared = 0
        for sample, chunk in zip(ids.tolist(), self.chunk_of(ids).tolist(), strict=True):
            starts, batches = load(self.chunks[chunk])
            row = sample - self._starts[chunk]
            batch = np.searchsorted(starts, row, side="right") - 1
            rows.append(batches[batch].slice(row - starts[batch], 1))
            if rows[-1].schema != self._empty.schema:  # its values are still shared with other rows
                with reading(self.name(sample)):
                    shared += sum(map(size_limits.plain_bytes, rows[-1]))
                    size_limits.check_bytes(shared, self._files[self._shards[chunk]].size)
                rows[-1] = rows[-1].cast(self._empty.schema)
        gathered = pa.concat_batches(rows)
        found = dict(zip(gathered.schema.names, gathered.columns, strict=True))
        if self._has_captions:
            found[columns.CAPTION] = captions.column_of(found[columns.CAPTION])
        return pa.table({**found, **self.labels.column(ids)})

    def reader(self) -> Reader:
        return _check_images

    def identify(self) -> Iterable[bytes | memoryview]:
        yield b"\0".join(os.fsencode(os.path.basename(file.path)) for file in self._files)
        yield np.array([file.size for file in self._files], "<i8").data
        yield from self.labels.identify()

    def version(self) -> str:
        return key_of(version_of(self._storage, self._files), self._read, self.fingerprint)

    def listed_labels(self) -> np.ndarray | None:
        return self.labels.values


def _load(
    format: TableFormat,
    storage: Storage,
    read: Mapping[str, str],
    file: File,
    group: Mapping[str, int],
) -> tuple[np.ndarray, list[pa.RecordBatch]]:
    """Reads a row group, and returns each batch's start and the batches, without a copy."""
    with reading(storage.uri(file.path)):
        found = format.load(storage, file, group, list(dict.fromkeys(read.values())))
    batches = [_shape(read, batch) for batch in found if len(batch)]
    return np.cumsum([0, *map(len, batches)]), batches


def _shape(read: Mapping[str, str], batch: pa.RecordBatch) -> pa.RecordBatch:
    shaped = {}
    for key, name in read.items():
        column = batch[name]
        if _may_be_picture(column.type):
            if pa.types.is_struct(column.type):
                column = column.flatten()[column.type.get_field_index("bytes")]
            if not pa.types.is_dictionary(column.type):
                column = column.cast(pa.large_binary())
        shaped[key] = column.cast(pa.large_string()) if column.type == pa.string() else column
    return pa.record_batch(shaped)


def _check_images(ticket: pa.Table) -> pa.Table:
    """Makes the encoded block from the ticket itself, and marks the rows without an image."""
    missing = blocks.describe(BadSample("its row holds no image bytes: a null, or only a path"))
    failures = [None if valid else missing for valid in ticket["image"].is_valid().to_pylist()]
    return encoded_block(ticket, {}, failures, time.perf_counter())


PARQUET = Sharded(
    "parquet",
    "parquet|pq",
    lambda head: head.startswith(table_files.PARQUET_MAGIC),
    partial(open_tables, table_files.ParquetFormat()),
    splits_of_rows=partial(_splits_of_rows, table_files.ParquetFormat()),
    describes=".tar",  # as img2dataset writes them
).format
ARROW = Sharded(
    "arrow",
    "arrow|feather",
    lambda head: head.startswith((table_files.ARROW_FILE_MAGIC, table_files.ARROW_STREAM_MAGIC)),
    partial(open_tables, table_files.ArrowFormat()),
    splits_of_rows=partial(_splits_of_rows, table_files.ArrowFormat()),
).format
