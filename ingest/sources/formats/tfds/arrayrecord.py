"""ArrayRecord files of `tf.train.Example`.

Its own library checks a file, but reads only from a disk. So where each record has a chunk to
itself, as TFDS writes them, this finds the chunks, and they are then read as ranges.
"""

import struct
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from crc32c import crc32c

from actors.blocks.failures import BadSample
from ingest import extras
from ingest.sources.catalog import Catalog
from ingest.sources.discovery.sharded import Sharded
from ingest.sources.formats.tfds.tfrecord import Container, Description, open_examples
from ingest.sources.readers import compression, size_limits
from ingest.sources.readers.records import Index, Packing, Unpacked, span_table
from ingest.sources.request import SHARD, Request
from ingest.storage import File, Storage

MAGIC = bytes.fromhex("83af70d10d884a3f")
# A header interrupts the file at each multiple of the block size.
_BLOCK, _BLOCK_HEADER = 1 << 16, 24
_CHUNK_HEADER = struct.Struct("<8xQ8xQQ")
"""The data's size, the type and the record count in one number, and the decoded size."""
_SIMPLE = ord("r")
_CODECS = {ord("b"): "brotli", ord("z"): "zstd", ord("s"): "snappy"}


def open_arrayrecords(request: Request, files: list[File]) -> Catalog:
    return open_examples(request, index_arrayrecords(request, files), Description())


def index_arrayrecords(request: Request, files: list[File]) -> Container:
    extras.require("arrayrecord", "reading ArrayRecord files")
    table = request.index_cache.index(request.storage, files, _scan, "arrayrecord")
    index = Index.of(table, len(files))
    if not table["checksum"].null_count:
        return Container(files, index, (), _unframe)
    lengths = table["payload"].to_numpy()
    sizes = np.bincount(table[SHARD], lengths, len(files)).astype(np.int64)
    offsets = np.cumsum(lengths) - lengths - (np.cumsum(sizes) - sizes)[table[SHARD]]
    index = Index(index.counts, np.stack([offsets, lengths], axis=1)[:, None])
    return Container(files, index, [Packing(int(size), _unpack) for size in sizes], _bare)


def _records(data: memoryview) -> list[bytes]:
    from array_record.python.array_record_module import ArrayRecordReader

    # The library will describe a damaged header better.
    chunks = [chunk for chunk in _chunks(data) if chunk.end <= len(data)]
    size_limits.check_values(sum(chunk.records for chunk in chunks), len(data))
    size_limits.check_bytes(sum(chunk.decoded_bytes for chunk in chunks), len(data))
    with tempfile.NamedTemporaryFile(prefix="ingest-") as copy:
        copy.write(data)
        copy.flush()
        try:
            reader = ArrayRecordReader(copy.name)
            records: list[bytes] = reader.read_all() if reader.num_records() else []
            reader.close()
        except (RuntimeError, IndexError) as error:
            cause = str(error).replace(copy.name, "it")
            raise BadSample(f"bytes 0 to {len(data):,} are damaged or cut short: {cause}") from None
    return records


def _unpack(data: memoryview) -> Unpacked:
    return Unpacked(memoryview(b"".join(_records(data))))


def _bare(record: memoryview, offset: int) -> memoryview:
    return record


def _scan(storage: Storage, file: File) -> pa.Table:
    """Indexes a file. The checksums are null if the records cannot be read one by one."""
    data = storage.fetch(file, 0, file.size)
    lengths = [len(record) for record in _records(data)]
    spans: list[tuple[int, int]] = []
    chunks = _chunks(data)
    while len(spans) < len(lengths):
        start, end, kind, count, _ = next(chunks)
        if count > 1 or (count and kind != _SIMPLE):
            table = span_table([(0, 0)] * len(lengths), [None] * len(lengths))
            break
        spans += [(start, end - start)] * count
    else:
        table = span_table(spans, [crc32c(data[at : at + length]) for at, length in spans])
    return table.append_column("payload", pa.array(lengths, pa.int64()))


class _Chunk(NamedTuple):
    start: int
    end: int
    kind: int
    records: int
    decoded_bytes: int


def _chunks(data: memoryview) -> Iterator[_Chunk]:
    at = 0
    while (body := _advance(at, _CHUNK_HEADER.size)) <= len(data):
        size, kind_and_count, decoded = _CHUNK_HEADER.unpack(
            _without_block_headers(data[at:body], at)
        )
        count = kind_and_count >> 8
        # A chunk has at least a byte for each record.
        end = max(_advance(at, _CHUNK_HEADER.size + size), at + count)
        yield _Chunk(at, end, kind_and_count & 0xFF, count, decoded)
        at = end


def _advance(at: int, size: int) -> int:
    """Returns where `size` bytes of content end, with the block headers among them."""
    usable = _BLOCK - _BLOCK_HEADER
    return at + size + _BLOCK_HEADER * ((size + (at + usable - 1) % _BLOCK) // usable)


def _without_block_headers(data: memoryview, offset: int) -> memoryview:
    first = -offset % _BLOCK
    blocks = (data[at + _BLOCK_HEADER : at + _BLOCK] for at in range(first, len(data), _BLOCK))
    return memoryview(b"".join([data[:first], *blocks]))


def _unframe(record: memoryview, offset: int) -> memoryview:
    """Unpacks a chunk, which holds its codec, then the records' sizes, then their bytes."""
    chunk = _without_block_headers(record, offset)[_CHUNK_HEADER.size :]
    sizes_bytes, rest = _varint(chunk[1:])
    if not chunk[0]:
        return rest[sizes_bytes:]
    size, compressed = _varint(rest[sizes_bytes:])
    return compression.decompress(compressed, _CODECS[chunk[0]], size)


def _varint(data: memoryview) -> tuple[int, memoryview]:
    length = next(at for at, byte in enumerate(data, 1) if byte < 0x80)
    return sum((byte & 0x7F) << 7 * at for at, byte in enumerate(data[:length])), data[length:]


FORMAT = Sharded(
    "array_record", "array_?record", lambda head: head.startswith(MAGIC), open_arrayrecords
).format
