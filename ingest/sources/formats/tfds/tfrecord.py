"""TFRecord files of `tf.train.Example`, plain or gzipped."""

import os
import struct
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from crc32c import crc32c

from actors.blocks.failures import BadSample
from ingest.errors import SourceError
from ingest.sources.catalog import Catalog
from ingest.sources.discovery.sharded import Sharded
from ingest.sources.formats.tfds import examples
from ingest.sources.labels import columns
from ingest.sources.labels.classes import Labels
from ingest.sources.readers import compression, size_limits
from ingest.sources.readers.record_fields import RecordFields
from ingest.sources.readers.records import Index, Packing, RecordCatalog, span_table
from ingest.sources.request import SHARD, Request
from ingest.storage import File, Storage, check_length, reading

_HEADER = struct.Struct("<QI")
_TRAILER_BYTES = 4


def _masked_crc(data: bytes | memoryview) -> int:
    crc = crc32c(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def starts_a_record(head: bytes) -> bool:
    return len(head) >= _HEADER.size and _HEADER.unpack_from(head)[1] == _masked_crc(head[:8])


def _unframe(record: memoryview, offset: int) -> memoryview:
    payload = record[_HEADER.size : -_TRAILER_BYTES]
    if _masked_crc(payload) != int.from_bytes(record[-_TRAILER_BYTES:], "little"):
        raise BadSample(f"the record at byte {offset:,} does not match its checksum")
    return payload


def _scan(storage: Storage, file: File) -> pa.Table:
    spans, at = array("q"), 0
    with compression.maybe_gzipped(storage, file) as (stream, gzipped):
        while header := stream.read(_HEADER.size):
            if len(header) == _HEADER.size and not starts_a_record(header):
                raise BadSample(f"the record at byte {at:,} has a damaged header")
            length = int.from_bytes(header[:8], "little")
            check_length(length)
            compression.check_unpacked(at + length if gzipped else 0, file)
            stream.seek(length, os.SEEK_CUR)
            if len(header) < _HEADER.size or len(stream.read(_TRAILER_BYTES)) < _TRAILER_BYTES:
                raise BadSample(f"it is cut short, within the record at byte {at:,}")
            spans.extend((at, stream.tell() - at))
            at = stream.tell()
            size_limits.check_values(len(spans) // 2, file.size)
        return compression.with_unpacked_size(span_table(spans), file, stream, gzipped)


class Container(NamedTuple):
    """Indexed files of records, whatever the records hold."""

    files: list[File]
    records: Index
    packings: Sequence[Packing]
    unframe: examples.Unframe


def index_tfrecords(request: Request, files: list[File]) -> Container:
    table = request.index_cache.index(request.storage, files, _scan, "tfrecord")
    packings = compression.gzip_packings(table, SHARD, files)
    return Container(files, Index.of(table, len(files)), packings, _unframe)


@dataclass(frozen=True)
class Description:
    """What is known of the examples from elsewhere."""

    image: Sequence[str] = ()
    label: Sequence[str] = ()
    types: Mapping[str, pa.DataType] = field(default_factory=dict)
    classes: Mapping[str, list[str]] = field(default_factory=dict)


def open_tfrecords(request: Request, files: list[File]) -> Catalog:
    return open_examples(request, index_tfrecords(request, files), Description())


def open_examples(request: Request, container: Container, description: Description) -> Catalog:
    files, index, packings, unframe = container
    where, first = _first_example(request.storage, container)
    stored = {**{name: examples.type_of(v) for name, v in first.items()}, **description.types}
    pictures = [name for name, values in first.items() if examples.is_picture(values)]
    binary = [name for name, values in first.items() if values and isinstance(values[0], bytes)]
    pictures += [name for name in binary if columns.match(columns.IMAGE_NAMES[:8], [name])]
    usual = description.image, description.label
    chosen = columns.choose(request, where, stored, [*dict.fromkeys(pictures)], usual)
    if chosen.image is None:
        raise SourceError(columns.no_image(where, stored))
    names = description.classes.get(chosen.labels[0]) if len(chosen.labels) == 1 else None
    fields = RecordFields.of(where, chosen, stored, request.classes, names)
    parser = examples.ExampleParser(unframe, stored, fields)
    labels = Labels(None, request.classes or names)
    catalog = RecordCatalog(request, files, index, parser, labels, packings, field_names=[*stored])
    return catalog.with_class_names(request.tags)


def _first_example(storage: Storage, container: Container) -> tuple[str, dict[str, list[object]]]:
    files, index, packings, unframe = container
    shard = int(np.argmax(index.counts > 0))
    where = storage.uri(files[shard].path)
    if not index.counts[shard]:
        raise SourceError(f"{where} holds no records")
    assert index.spans is not None
    with reading(where):
        data = storage.load_whole(files[shard], packings[shard].unpack).data if packings else None
        failures = []
        for at, length in index.spans[: min(8, index.counts[shard]), 0].tolist():
            record = storage.fetch(files[shard], at, length) if data is None else data[at:][:length]
            try:
                return where, examples.parse(unframe(record, at), at)
            except BadSample as failure:
                failures.append(failure)
        raise failures[0]


FORMAT = Sharded("tfrecord", "tfrec(ords?)?", starts_a_record, open_tfrecords).format
