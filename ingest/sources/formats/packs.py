"""What `ingest pack` writes: Arrow IPC shards, and an index of where each file lies in them."""

import posixpath
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from crc32c import crc32c

from actors import blocks
from actors.blocks import choices
from actors.blocks.failures import BadSample, RowFailure
from actors.kinds.schema import Schema
from actors.kinds.video import VIDEO
from actors.process import heartbeat, memory
from ingest.errors import ConfigError, SourceError
from ingest.sources.catalog import Catalog, Load, Reader, load_now
from ingest.sources.discovery.location import Location
from ingest.sources.discovery.readings import Evidence, Format, Reading
from ingest.sources.labels.classes import Labels, make_labels
from ingest.sources.labels.columns import CAPTION
from ingest.sources.readers.records import Index, Parts, RecordCatalog
from ingest.sources.readers.row_by_row import encoded_block
from ingest.sources.request import Request
from ingest.sources.split_names import match_split, summarise
from ingest.storage import MAX_SAMPLE_BYTES, File, reading
from ingest.storage.documents import described_by, read_record
from ingest.storage.drivers import DiskDriver

VERSION = 1
# pyarrow's datasets pass over names that start with an underscore.
DESCRIPTION, INDEX = "_pack.json", "_index.ipc"
NAME, SEGMENT = "__name", "__segment"
_SPANS, _CHECKSUMS = "__spans", "__checksums"


def shard_name(number: int) -> str:
    return f"shard-{number:05}.arrow"


def serialised(table: pa.Table) -> pa.Buffer:
    """Serialises into memory of just that size, as Arrow's allocator keeps what it outgrew."""

    def write(sink: pa.NativeFile) -> None:
        with pa.ipc.new_file(sink, table.schema) as writer:
            writer.write_table(table)

    table = table.combine_chunks()
    write(counted := pa.MockOutputStream())
    write(pa.FixedSizeBufferWriter(content := pa.py_buffer(np.empty(counted.size(), np.uint8))))
    return content


def index_of(shard: pa.Buffer) -> pa.Table:
    """Returns a shard's columns, with each picture's place and checksum instead of its bytes."""
    table = pa.ipc.open_file(shard).read_all()
    has_images = "image" in table.column_names
    pictures = ["image", *Schema.usual(table).followers] if has_images else [VIDEO]
    spans, sums = [], []
    for name in pictures:
        column = blocks.whole(table[name])
        _, offsets, data = column.buffers()
        ends = np.frombuffer(offsets, np.int64, len(table) + 1) + (data.address - shard.address)
        spans += [ends[:-1], np.diff(ends)]
        sums.append([crc32c(value.as_buffer()) for value in column])
    for name, values in ((_SPANS, np.array(spans)), (_CHECKSUMS, np.array(sums, np.uint32))):
        table = table.append_column(
            name, pa.FixedSizeListArray.from_arrays(values.T.ravel(), len(values))
        )
    return table.drop_columns(pictures)


def _recognise(location: Location) -> Iterator[Reading]:
    if DESCRIPTION in location.files and not location.of_split:
        opener = partial(open_pack, location.request, location.path)
        yield Reading("pack", Evidence.DESCRIPTION, f"it has a {DESCRIPTION}", opener)


FORMAT = Format(("pack",), _recognise)


def open_pack(request: Request, folder: str) -> Catalog:
    storage = request.storage
    split = request.split
    where = request.storage.uri(folder)
    found = read_record(storage, posixpath.join(folder, DESCRIPTION), VERSION, "shards", "pack")
    with described_by(f"{where}/{DESCRIPTION}", "a pack"):
        if split is not None and not match_split(split, [found["split"] or ""]):
            raise SourceError(f"{where} is one split's own folder; leave split= out")
        counts, sizes = ([int(s[key]) for s in found["shards"]] for key in ("samples", "bytes"))
        classes, order, checksum = found["classes"], found["order"], found["index_crc32c"]
    paths = (posixpath.join(folder, name) for name in [INDEX, *map(shard_name, range(len(sizes)))])
    index_file, *files = storage.files(paths)
    for file, size in zip(files, sizes, strict=True):
        if file.size != size:
            raise SourceError(f"{storage.uri(file.path)} has {file.size:,} bytes, not {size:,}")

    def parse(data: memoryview) -> pa.Table:
        if crc32c(data) != checksum:
            raise BadSample("it does not match its checksum")
        return pa.ipc.open_file(pa.py_buffer(data)).read_all()

    with reading(storage.uri(index_file.path)):
        index = storage.load_whole(index_file, parse)
    if len(index) != sum(counts):
        raise SourceError(f"{where}/{DESCRIPTION} does not count the samples of {INDEX}")
    catalog = _Pack(request, files, np.array(counts), index, classes)
    catalog.holds_videos = found.get("media") == "videos"
    if SEGMENT in index.column_names:
        catalog.segments = np.array(index[SEGMENT].to_pylist())
    if order and catalog.classes == classes and request.label != ():
        catalog.fingerprint = order  # so that a state saved on the original resumes here
    return catalog


@dataclass(frozen=True)
class _Pictures:
    types: Mapping[str, pa.DataType]

    def __call__(self, parts: Parts, offset: int) -> Mapping[str, Any]:
        return dict(zip(self.types, parts, strict=True))


@dataclass(frozen=True)
class _DiskReader:
    """Reads images from a disk straight into their block."""

    driver: DiskDriver
    general: Reader
    """The general reader, which takes over after a failure, to retry and name the sample."""

    def __call__(self, ticket: pa.Table) -> pa.Table:
        with suppress(OSError, RowFailure):
            return self._read(ticket)
        return self.general(ticket)

    def _read(self, ticket: pa.Table) -> pa.Table:
        started = time.perf_counter()
        images = blocks.BytesWriter(len(ticket), bytes_per_row=1 << 17)
        spans = blocks.whole(ticket["__spans"]).flatten().to_numpy().reshape(-1, 2).tolist()
        checksums = ticket["__checksums"].to_pylist()
        files = [*map(File, *(ticket[n].to_pylist() for n in ("__path", "__size", "__stamp")))]

        def read(row: int) -> int:
            offset, length = spans[row]
            if not 0 <= length <= MAX_SAMPLE_BYTES:
                raise OSError("not read in one go")
            memory.will_read(length)
            room = images.reserve(length).data
            size = self.driver.read_into(room, files[row], offset)
            if size != length or [crc32c(room)] != checksums[row]:
                raise OSError("not read soundly")
            return length

        for length in map(heartbeat.reading(ticket, read), range(len(ticket))):
            images.commit(length)
        return encoded_block(ticket, {"image": images.finish()}, [None] * len(ticket), started)


class _Pack(RecordCatalog):
    def __init__(
        self,
        request: Request,
        files: list[File],
        counts: np.ndarray,
        table: pa.Table,
        classes: list[str] | None,
    ) -> None:
        columns = {name: blocks.whole(table[name]) for name in table.column_names}
        others = [name for name in columns if name != "label" and not name.startswith("__")]
        asked = {*request.columns, request.image or "image", *(request.label or ())}
        if unknown := asked - {"image", "label", *others}:
            raise ConfigError(
                f"the pack has no column {summarise(unknown)}; `ingest pack --columns` keeps them"
            )
        if request.image not in (None, "image") or request.label not in (None, (), ("label",)):
            raise ConfigError("a pack's image and label were chosen when it was made")
        self._columns = {name: columns[name] for name in others if name in request.columns}
        if request.caption is not False and CAPTION in columns:
            kind = columns[CAPTION].type
            is_whole = not columns[CAPTION].null_count
            if is_whole and kind in (pa.large_string(), choices.CHOICES):
                self._columns[CAPTION] = columns[CAPTION]
        spans = columns[_SPANS].flatten().to_numpy().reshape(len(table), -1, 2)
        sums = columns[_CHECKSUMS].flatten().to_numpy().reshape(len(table), -1)
        labels = Labels(None, request.classes or classes)
        if request.label == ():
            spans, sums = spans[:, :1], sums[:, :1]
        elif "label" in columns and columns["label"].type == blocks.ARRAYS:
            self._columns["label"] = columns["label"]
        elif "label" in columns:
            label = {"label": columns["label"]}
            labels = make_labels(label, request.classes, str, stored_classes=classes)
        parser = _Pictures(dict.fromkeys(["image", "label"][: spans.shape[1]], pa.large_binary()))
        super().__init__(request, files, Index(counts, spans, sums, columns[NAME]), parser, labels)

    def locate(self, ids: np.ndarray, load: Load = load_now) -> pa.Table:
        ticket = super().locate(ids, load)
        for name, column in self._columns.items():
            ticket = ticket.append_column(name, column.take(ids))
        return ticket

    def reader(self) -> Reader:
        storage, general = self._storage, super().reader()
        is_plain = not (storage.cache or self.holds_videos) and [*self._parser.types] == ["image"]
        if is_plain and isinstance(storage.driver, DiskDriver):
            return _DiskReader(storage.driver, general)
        return general
