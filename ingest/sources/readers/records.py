"""A source of shards, in which a sample is one or more ranges of bytes."""

import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from crc32c import crc32c

from actors import blocks
from actors.blocks.failures import BadSample
from actors.process import memory
from ingest.errors import error_for
from ingest.sources.catalog import WITHOUT_MEDIA, Catalog, Chunk, Load, MediaSpans, Reader, load_now
from ingest.sources.labels.classes import Labels, make_labels
from ingest.sources.readers.row_by_row import read_rows
from ingest.sources.request import SHARD, Request, version_of
from ingest.sources.scan import stored_labels
from ingest.storage import Fetch, File, Span, Storage, check_length, reading
from ingest.storage.cache import key_of
from ingest.storage.spans import BRIDGED_BYTES

ABSENT = -1
"""The length of a part that a sample lacks."""

Parts = Sequence[memoryview | None]


class Parser(Protocol):
    """Parses one record. Its `repr` must say all that its results depend on."""

    @property
    def types(self) -> Mapping[str, pa.DataType]: ...

    def __call__(self, parts: Parts, offset: int) -> Mapping[str, Any]:
        """Returns the values of a sample whose first part starts at `offset`, or `BadSample`."""


class Unpacked(NamedTuple):
    data: memoryview
    spans: np.ndarray | None = None


@dataclass(frozen=True)
class Packing:
    """How a shard that cannot be read in ranges gets into memory."""

    size: int
    unpack: Callable[[memoryview], Unpacked]
    at_hand: Callable[[], Unpacked | None] | None = None
    """Gives the shard without fetching it, if it can."""


class Index(NamedTuple):
    counts: np.ndarray
    """The number of samples in each shard."""
    spans: np.ndarray | None
    """An array whose axes are the sample, the part, and offset and length."""
    checksums: np.ndarray | None = None
    """CRC-32C of each sample's first part, or a row with that of each part."""
    keys: pa.Array | None = None

    @classmethod
    def of(cls, table: pa.Table, shards: int) -> "Index":
        """Makes an index from the columns offset, length and checksum of `IndexCache.index`."""
        spans = np.stack([table["offset"].to_numpy(), table["length"].to_numpy()], axis=1)
        checksums = table["checksum"].to_numpy() if "checksum" in table.column_names else None
        return cls(np.bincount(table[SHARD], minlength=shards), spans[:, None], checksums)


def span_table(spans: Any, checksums: Sequence[int | None] | None = None) -> pa.Table:
    offsets, lengths = np.array(spans, np.int64).reshape(-1, 2).T.copy()
    sums = {} if checksums is None else {"checksum": pa.array(checksums, pa.uint32())}
    return pa.table({"offset": offsets, "length": lengths, **sums})


class RecordCatalog(Catalog):
    def __init__(
        self,
        request: Request,
        files: Sequence[File],
        index: Index,
        parser: Parser,
        labels: Labels,
        packings: Sequence[Packing] = (),
        ignored: Mapping[str, int] | None = None,
        field_names: Sequence[str] = (),
    ) -> None:
        self._storage, self.setup = request.storage, request.setup
        self.waits = not (request.storage.is_local or packings)
        self._files, self._index, self._parser, self._labels = files, index, parser, labels
        self._starts = np.append(0, np.cumsum(index.counts)).astype(np.int64)
        self.chunks = [
            Chunk(packing.size, partial(_unpack, request.storage, file, packing))
            for file, packing in zip(files, packings, strict=False)
        ]
        self.classes, self.has_gathered_classes = labels.classes, labels.are_gathered
        self.ignored = dict(ignored or {})
        self.field_names = field_names

    def __len__(self) -> int:
        return int(self._starts[-1])

    def with_class_names(self, tags: str | None) -> "RecordCatalog":
        """Returns the catalog with its text labels as ids, which takes a pass over the samples."""
        kind = self._parser.types.get("label")
        if kind != pa.large_string() or not len(self):
            return self
        found = stored_labels(self, "reading class names")
        for row in np.flatnonzero(found[blocks.FAILURE].is_valid())[:1].tolist():
            raise error_for(found[blocks.FAILURE][row].as_py(), self.name(row))
        self._labels = make_labels(
            {"label": blocks.whole(found["label"])}, self.classes, self.name, tags=tags
        )
        self.classes, self.has_gathered_classes = self._labels.classes, self._labels.are_gathered
        for stale in ("fingerprint", "schema"):  # made for the survey, while labels were names
            vars(self).pop(stale, None)
        return self

    def _shard_of(self, ids: Any) -> Any:
        return np.searchsorted(self._starts, ids, side="right") - 1

    def name(self, i: int) -> str:
        shard, keys = self._shard_of(i), self._index.keys
        key = i - self._starts[shard] if keys is None else os.fsdecode(keys[i].as_py())
        return f"{self._storage.uri(self._files[shard].path)}#{key}"

    def chunk_of(self, ids: np.ndarray) -> np.ndarray:
        return self._shard_of(ids) if self.chunks else super().chunk_of(ids)

    def locate(self, ids: np.ndarray, load: Load = load_now) -> pa.Table:
        index, shards = self._index, self._shard_of(ids)
        if self.chunks:
            spans, columns = self._gather(ids, shards, cache(load))
        else:
            assert index.spans is not None
            spans = index.spans[ids]
            files = [self._files[shard] for shard in shards]
            columns = {
                "__path": pa.array([os.fsencode(file.path) for file in files], pa.binary()),
                "__size": pa.array([file.size for file in files], pa.int64()),
                "__stamp": pa.array([file.stamp for file in files], pa.int64()),
            }
        columns["__spans"] = pa.FixedSizeListArray.from_arrays(spans.ravel(), 2 * spans.shape[1])
        if index.checksums is not None:
            sums = index.checksums[ids]
            columns["__checksums"] = pa.array((sums if sums.ndim == 2 else sums[:, None]).tolist())
        return pa.table({**columns, **self._labels.column(ids)})

    def _gather(
        self, ids: np.ndarray, shards: np.ndarray, load: Load
    ) -> tuple[np.ndarray, dict[str, pa.Array]]:
        listed = self._index.spans
        spans = np.empty((len(ids), 1, 2), np.int64) if listed is None else listed[ids]
        writer = blocks.BytesWriter(len(ids))
        for row, (sample, shard) in enumerate(zip(ids.tolist(), shards.tolist(), strict=True)):
            data, own_spans = load(self.chunks[shard])
            if own_spans is not None:
                spans[row] = own_spans[sample - self._starts[shard]]
            writer.append(*(data[at : at + max(0, size)] for at, size in spans[row].tolist()))
        return spans, {"__bytes": writer.finish()}

    def reader(self) -> Reader:
        types = dict(self._parser.types)
        if self._labels.values is not None:
            types.pop("label", None)
        return _RecordReader(self._storage, self._parser, types)

    def identify(self) -> Iterable[bytes | memoryview]:
        yield b"\0".join(os.fsencode(os.path.basename(file.path)) for file in self._files)
        yield np.array([file.size for file in self._files], "<i8").data
        yield self._starts.astype("<i8").data
        yield from self._labels.identify()

    def version(self) -> str:
        spans = b"" if self._index.spans is None else np.ascontiguousarray(self._index.spans).data
        files = version_of(self._storage, self._files)
        return key_of(files, self._parser, self.fingerprint, crc32c(spans))

    def media_spans(self, ids: np.ndarray) -> MediaSpans | None:
        """Returns where the videos lie. Each is its record's first part, if `holds_videos`."""
        if self.chunks or self._index.spans is None:
            return None
        files = (self._files[shard] for shard in self._shard_of(ids).tolist())
        parts = zip(files, self._index.spans[ids, 0].tolist(), strict=True)
        spans = [Span(f, at, max(0, size)) for f, (at, size) in parts]
        if (sums := self._index.checksums) is not None:
            sums = sums[ids] if sums.ndim == 1 else sums[ids, 0]
        return MediaSpans(self._storage, spans, sums)

    def listed_labels(self) -> np.ndarray | None:
        return self._labels.values


def _unpack(storage: Storage, file: File, packing: Packing) -> Unpacked:
    if packing.at_hand and (unpacked := packing.at_hand()):
        return unpacked
    with reading(storage.uri(file.path)):
        return storage.load_whole(file, packing.unpack)


@dataclass(frozen=True)
class _RecordReader:
    storage: Storage
    parser: Parser
    types: Mapping[str, pa.DataType]

    def __call__(self, ticket: pa.Table) -> pa.Table:
        column = blocks.whole(ticket["__spans"])
        shape = len(ticket), column.type.list_size // 2, 2
        spans = column.flatten().to_numpy().reshape(shape).tolist()
        if "__bytes" in ticket.column_names:
            carried = blocks.BytesReader(blocks.whole(ticket["__bytes"]))

            def split(row: int) -> Mapping[str, Any]:
                parts = _cut(carried.span(row, row + 1).data, spans[row])
                return self.parser(parts, spans[row][0][0])

            return read_rows(ticket, split, self.types, None)
        paths = map(os.fsdecode, ticket["__path"].to_pylist())
        files = [*map(File, paths, ticket["__size"].to_pylist(), ticket["__stamp"].to_pylist())]
        has_sums = "__checksums" in ticket.column_names
        checksums = ticket["__checksums"].to_pylist() if has_sums else [[]] * len(ticket)
        if WITHOUT_MEDIA in ticket.column_names:
            spans = [[[parts[0][0], 0], *parts[1:]] for parts in spans]
            checksums = [[crc32c(b""), *sums[1:]] for sums in checksums]
        started = time.perf_counter()
        storage = self.storage.ahead(
            Span(file, *span)
            for file, parts in zip(files, spans, strict=True)
            for span in _to_fetch(parts)
        )

        def read(row: int) -> Mapping[str, Any]:
            return storage.load(files[row], partial(self._parse, spans[row], checksums[row]))

        return read_rows(ticket, read, self.types, storage, started)

    def _parse(
        self, spans: list[list[int]], checksums: list[int], fetch: Fetch
    ) -> Mapping[str, Any]:
        parts = _fetch_parts(spans, fetch)
        for checksum, part, (at, length) in zip(checksums, parts, spans, strict=False):
            if crc32c(part or b"") != checksum:
                raise BadSample(f"bytes {at:,} to {at + length:,} do not match their checksum")
        return self.parser(parts, spans[0][0])


def _cut(data: memoryview, spans: list[list[int]]) -> Parts:
    parts: list[memoryview | None] = []
    for _, length in spans:
        parts.append(None if length == ABSENT else data[:length])
        data = data[max(0, length) :]
    return parts


def _to_fetch(spans: list[list[int]]) -> list[tuple[int, int]]:
    """Returns the parts that are present, as one range if they lie close together."""
    present = [(at, length) for at, length in spans if length != ABSENT]
    if len(present) < 2:
        return present
    start = min(at for at, _ in present)
    extent = max(at + length for at, length in present) - start
    is_close = extent <= sum(length for _, length in present) + BRIDGED_BYTES
    return [(start, extent)] if is_close else present


def _fetch_parts(spans: list[list[int]], fetch: Fetch) -> Parts:
    check_length(size := sum(max(0, length) for _, length in spans))
    memory.will_read(size)
    if len(ranges := _to_fetch(spans)) != 1:
        return [None if length == ABSENT else fetch(at, length) for at, length in spans]
    start, data = ranges[0][0], fetch(*ranges[0])
    return [None if length == ABSENT else data[at - start :][:length] for at, length in spans]
