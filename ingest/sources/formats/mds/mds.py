"""Mosaic's MDS: an `index.json` and its shards."""

import hashlib
import logging
import os
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from crc32c import crc32c

from actors.blocks.failures import BadSample
from ingest import arguments
from ingest.errors import ConfigError, IngestError, SourceError
from ingest.sources.catalog import Catalog
from ingest.sources.discovery import split_columns, split_fields
from ingest.sources.discovery.location import Location
from ingest.sources.discovery.readings import Evidence, Format, Reading
from ingest.sources.discovery.shard_lists import within_dataset
from ingest.sources.formats.mds import column_encodings
from ingest.sources.formats.mds.local_shards import INDEX, StreamingCache
from ingest.sources.labels import columns
from ingest.sources.labels.classes import Labels
from ingest.sources.readers import size_limits
from ingest.sources.readers.compression import decompress
from ingest.sources.readers.record_fields import RecordFields
from ingest.sources.readers.records import (
    Index,
    Packing,
    Parts,
    RecordCatalog,
    Unpacked,
    span_table,
)
from ingest.sources.request import Request
from ingest.storage import File, Span, Storage, reading
from ingest.storage.documents import described_by, read_json

_CODECS = {"br": "brotli", "bz2": "bz2", "gz": "gzip", "snappy": "snappy", "zstd": "zstd"}
_MOST_BYTES = 1 << 32
_MOST_SAMPLES = 1 << 28
_log = logging.getLogger("ingest")


@dataclass(frozen=True)
class _Shard:
    path: str
    samples: int
    stored_bytes: int
    raw_bytes: int
    codec: str | None
    digest: tuple[str, str] | None
    """The hash's algorithm and its result, for the stored file."""

    def check_hash(self, data: memoryview) -> None:
        if self.digest:
            name, expected = self.digest
            found = getattr(xxhash, name)(data) if name[:3] == "xxh" else hashlib.new(name, data)
            if found.hexdigest() != expected:
                raise BadSample(
                    f"it is damaged: bytes 0 to {len(data):,} do not match their {name} hash"
                )

    def spans(self, head: memoryview) -> np.ndarray:
        """Reads a shard's offsets: the count, and then one more offset than there are samples."""
        count, *_ = numbers = np.frombuffer(head, "<u4", self.samples + 2).astype(np.int64)
        if count != self.samples:
            raise BadSample(f"byte 0 gives {count} samples, but {INDEX} gives {self.samples}")
        edges = np.concatenate([[numbers.size * 4], numbers[1:], [self.raw_bytes]])
        wrong = np.append(np.diff(edges) < 0, edges[-2] != edges[-1])
        if wrong.any():
            at = 4 + 4 * min(int(wrong.argmax()), self.samples)
            raise BadSample(f"its table of offsets is damaged at byte {at:,}")
        return np.stack([numbers[1:-1], np.diff(numbers[1:])], axis=1)

    def unpack(self, data: memoryview) -> Unpacked:
        self.check_hash(data)
        raw = decompress(data, self.codec, self.raw_bytes) if self.codec else data
        return Unpacked(raw, self.spans(raw))

    def from_copy(self, storage: Storage) -> Unpacked | None:
        with suppress(BadSample):
            if data := storage.copied(
                Span(File(self.path, self.stored_bytes, 0), 0, self.raw_bytes)
            ):
                return self.unpack(data)
        return None


def _recognise(location: Location) -> Iterator[Reading]:
    if location.given and location.name == INDEX:
        location = location.above
    if INDEX not in location.files or location.of_split:
        return
    has_shards = bool(location.request.format) or any(".mds" in name for name in location.files)
    with suppress(SourceError, TypeError):  # someone else's file of that name
        has_shards = has_shards or "shards" in read_json(location.storage, location.join(INDEX))
    if has_shards:
        records = partial(open_mds, folder=location.path)
        where = location.storage.uri(location.join(INDEX))
        opener = partial(split_fields.open_split, location.request, where, records)
        splits = partial(_splits, location, records)
        yield Reading("mds", Evidence.DESCRIPTION, f"its {INDEX} lists shards", opener, splits)


def _splits(location: Location, records: split_fields.Open) -> list[str]:
    if location.split_folders:
        return location.split_folders
    with suppress(IngestError, LookupError, TypeError):  # opening will say why
        names = read_json(location.storage, location.join(INDEX))["shards"][0]["column_names"]
        if split_columns.columns_among(names, likely=False):
            found = split_fields.splits_of_records(location.request, location.join(INDEX), records)
            return split_columns.shown(found)
    return []


FORMAT = Format(("mds",), _recognise, options=("verify",))


def open_mds(request: Request, folder: str) -> Catalog:
    storage, path = request.storage, posixpath.join(folder, INDEX)
    where, document = storage.uri(path), read_json(storage, path)
    verify = arguments.flag("verify", request.options.get("verify", True))
    with described_by(where, "an MDS index"):
        if document["version"] != 2:
            raise SourceError(f"{where} has version {document['version']!r}; only 2 can be read")
        entries = [entry for entry in document["shards"] if entry["samples"]]
        if not entries:
            raise SourceError(f"{where} lists no samples")
        layout = _layout(where, entries)
        shards = [_shard(folder, entry, verify) for entry in entries]
        raw = [_shard(folder, {**entry, "compression": None}, verify) for entry in entries]
    if storage.is_local and not os.path.exists(shards[0].path) and os.path.exists(raw[0].path):
        shards = raw  # Streaming's `local` folder keeps them unpacked
    elif request.local:
        storage = replace(storage, local_copy=StreamingCache.of(request.local, folder, document))
        request = replace(request, storage=storage)
    files = _files_of(storage, where, shards)
    parser = _Parser(layout, _fields(request, storage.uri(folder), layout))
    packings = []
    if any(shard.codec for shard in shards):
        index = Index(np.array([shard.samples for shard in shards]), None)
        packings = [
            Packing(shard.raw_bytes, shard.unpack, partial(unpacked.from_copy, storage))
            for shard, unpacked in zip(shards, raw, strict=True)
        ]
    else:
        scan = partial(_scan, {s.path: s for s in shards}, any(s.digest for s in shards))
        index = Index.of(request.index_cache.index(storage, files, scan, "mds", shards), len(files))
    labels = Labels(None, request.classes)
    catalog = RecordCatalog(request, files, index, parser, labels, packings, field_names=[*layout])
    return catalog.with_class_names(request.tags)


def _files_of(storage: Storage, where: str, shards: list[_Shard]) -> list[File]:
    """Finds the shards' files, and checks their sizes against the index and our limits."""
    if sum(shard.samples for shard in shards) > _MOST_SAMPLES:
        raise SourceError(f"{where} lists more than the limit of {_MOST_SAMPLES:,} samples")
    files = storage.files(shard.path for shard in shards)
    for shard, file in zip(shards, files, strict=True):
        if file.size != shard.stored_bytes:
            raise SourceError(
                f"{storage.uri(file.path)} ends at byte {file.size:,}, "
                f"but {INDEX} gives it {shard.stored_bytes:,} bytes"
            )
        with reading(storage.uri(file.path)):
            size_limits.check_bytes(shard.raw_bytes, file.size)
    with reading(where):  # a shard that is listed again adds no bytes
        size_limits.check_values(
            sum(s.samples for s in shards), sum(file.size for file in {*files})
        )
    return files


Encodings = Mapping[str, tuple[str, int | None]]
"""Each column's encoding, and its size if that is fixed."""


def _layout(where: str, entries: list[dict[str, Any]]) -> Encodings:
    if other := {entry["format"] for entry in entries} - {"mds"}:
        raise SourceError(f"{where} has shards in the format {other.pop()!r}; only mds can be read")
    keys = ("column_names", "column_encodings", "column_sizes")
    for entry in entries:
        if any(entry[key] != entries[0][key] for key in keys):
            raise SourceError(
                f"{where}: {entry['raw_data']['basename']} has other columns than the first shard. "
                "Open the merged parts one by one, and join them with ingest.mix"
            )
    return {
        str(name): (str(encoding), None if size is None else _count(size))
        for name, encoding, size in zip(*(entries[0][key] for key in keys), strict=True)
    }


def _shard(folder: str, entry: dict[str, Any], verify: bool) -> _Shard:
    codec = _CODECS[entry["compression"].partition(":")[0]] if entry["compression"] else None
    stored = entry["zip_data" if codec else "raw_data"]
    name = within_dataset(stored["basename"])
    known = [*xxhash.algorithms_available, *hashlib.algorithms_guaranteed]
    hashes = [(n, str(d)) for n, d in stored["hashes"].items() if n in known and "shake" not in n]
    fastest = min(hashes, key=lambda pair: not pair[0].startswith("xxh"), default=None)
    samples, raw_bytes = _count(entry["samples"]), _count(entry["raw_data"]["bytes"])
    if 4 * (samples + 2) > raw_bytes:
        raise ValueError(f"{name} cannot hold {samples} samples in {raw_bytes} bytes")
    path = posixpath.join(folder, name)
    digest = fastest if verify else None
    return _Shard(path, samples, _count(stored["bytes"]), raw_bytes, codec, digest)


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < _MOST_BYTES:
        raise ValueError(f"{value!r} is no count of samples or bytes")
    return value


def _scan(shards: Mapping[str, _Shard], hashed: bool, storage: Storage, file: File) -> pa.Table:
    """Indexes a shard. Checking its hash once gives checksums that cover each range."""
    shard = shards[file.path]
    if not hashed:
        return span_table(shard.spans(storage.fetch(file, 0, 4 * (shard.samples + 2))))
    remote = replace(storage, local_copy=None)
    data, spans = shard.from_copy(storage) or shard.unpack(remote.fetch(file, 0, file.size))
    assert spans is not None
    return span_table(spans, [crc32c(data[at : at + length]) for at, length in spans.tolist()])


def _fields(request: Request, where: str, layout: Encodings) -> RecordFields:
    encodings = {name: encoding for name, (encoding, _) in layout.items()}
    pictures = [name for name in layout if encodings[name] in column_encodings.PICTURES]
    raw = [name for name in layout if column_encodings.may_be_picture(encodings[name])]
    lists = [name for name in layout if encodings[name] in column_encodings.LISTS]
    chosen = columns.choose(request, where, layout, pictures or raw or lists)
    types = {}
    for name in filter(None, (chosen.image, *chosen.labels, *chosen.columns.values())):
        if (kind := column_encodings.type_of(encodings[name])) is None:
            why = "which would run code" if encodings[name] == "pkl" else "which is not supported"
            raise SourceError(f"{where}: {name!r} has the encoding {encodings[name]!r}, {why}")
        types[name] = kind
    if chosen.image is None:
        if pickled := [name for name, encoding in encodings.items() if encoding == "pkl"]:
            raise SourceError(
                f"{where}: {pickled[0]!r} has the encoding 'pkl', which would run code"
            )
        _log.warning(columns.no_image(where, layout))
    elif chosen.image not in (*pictures, *raw, *lists):
        raise ConfigError(f"{where}: {chosen.image!r} holds {encodings[chosen.image]}, not images")
    missing = columns.no_image("its dataset", layout)
    return RecordFields.of(where, chosen, types, request.classes, without_image=missing)


@dataclass(frozen=True)
class _Parser:
    layout: Encodings
    fields: RecordFields

    @property
    def types(self) -> Mapping[str, pa.DataType]:
        return self.fields.types

    def __call__(self, parts: Parts, offset: int) -> Mapping[str, Any]:
        try:
            data = split_record(self.layout, parts[0] or memoryview(b""))
            return self.fields.values(
                lambda name: column_encodings.picture(self.layout[name][0], data[name]),
                lambda name: column_encodings.value(self.layout[name][0], data[name]),
            )
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
            raise BadSample(f"the sample at byte {offset:,} is damaged: {error}") from None


def split_record(layout: Encodings, record: memoryview) -> dict[str, memoryview]:
    variable = sum(size is None for _, size in layout.values())
    sizes = iter(np.frombuffer(record, "<u4", variable).tolist())
    at, data = 4 * variable, {}
    for name, (_, fixed) in layout.items():
        size = next(sizes) if fixed is None else fixed
        data[name] = record[at : at + size]
        at += size
    if at != len(record):
        raise ValueError(f"its columns take {at:,} bytes, but it has {len(record):,}")
    return data
