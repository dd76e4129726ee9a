"""Decompression that stops at a known size, whatever the file claims."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import pyarrow as pa

from actors.blocks.failures import BadSample
from ingest.sources.readers import size_limits
from ingest.sources.readers.records import Packing, Unpacked
from ingest.storage import GZIP_MAGIC, File, Storage

MAX_UNPACKED_BYTES = 8 << 30
UNPACKED_SIZE = "unpacked"
_STEP_BYTES = 16 << 20
_MOST_SNAPPY_GAIN = 32


def decompress(data: memoryview, codec: str, size: int) -> memoryview:
    """Decompresses with one of pyarrow's codecs. Memory grows with the data, not with `size`."""
    size_limits.check_bytes(size, len(data))
    source, result = pa.BufferReader(data), bytearray()
    try:
        if codec == "snappy":  # it has no streaming form
            size_fits = size <= _MOST_SNAPPY_GAIN * len(data)
            result += pa.decompress(data, size, codec) if size_fits else b""
        else:
            stream = pa.CompressedInputStream(source, codec)
            while len(result) <= size and (piece := stream.read(min(_STEP_BYTES, size + 1))):
                result += piece
    except (OSError, pa.ArrowException) as error:
        at = source.tell() or len(data)
        raise BadSample(f"it is damaged or cut short before byte {at:,}: {error}") from None
    if len(result) != size:
        raise BadSample(f"bytes 0 to {len(data):,} do not unpack to the expected {size:,} bytes")
    return memoryview(result)


@contextmanager
def maybe_gzipped(storage: Storage, file: File) -> Iterator[tuple[IO[bytes], bool]]:
    """Returns the file's content, in which one may seek forwards, and whether it is compressed."""
    with storage.stream(file) as raw:
        if not raw.peek(3).startswith(GZIP_MAGIC):
            yield raw, False
            return
        stream: Any = gzip.GzipFile(fileobj=raw)
        try:
            yield stream, True
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise BadSample(
                f"it is damaged or cut short before byte {raw.tell():,}: {error}"
            ) from None


def check_unpacked(size: int, file: File) -> None:
    size_limits.check_bytes(size, file.size)
    if size > MAX_UNPACKED_BYTES:
        raise BadSample("it unpacks to over 8 GiB, the limit for a compressed shard")


def with_unpacked_size(table: pa.Table, file: File, stream: IO[bytes], gzipped: bool) -> pa.Table:
    """Reads a gzip file to its end, which also checks it. Plain files get the size 0."""
    while gzipped and stream.read(io.DEFAULT_BUFFER_SIZE):
        check_unpacked(stream.tell(), file)
    size = pa.scalar(stream.tell() if gzipped else 0, pa.int64())
    return table.append_column(UNPACKED_SIZE, pa.repeat(size, len(table)))


def gzip_packings(index: pa.Table, shard_column: str, files: list[File]) -> list[Packing]:
    """Returns how each shard is unpacked, or nothing if no shard is compressed."""
    found = index.group_by(shard_column).aggregate([(UNPACKED_SIZE, "max")]).to_pydict()
    sizes = dict(zip(found[shard_column], found[f"{UNPACKED_SIZE}_max"], strict=True))
    if not any(sizes.values()):
        return []
    return [
        Packing(sizes.get(number) or file.size, _Gunzip(sizes.get(number, 0)))
        for number, file in enumerate(files)
    ]


class _Gunzip:
    def __init__(self, size: int) -> None:
        self._size = size

    def __call__(self, data: memoryview) -> Unpacked:
        return Unpacked(decompress(data, "gzip", self._size) if self._size else data)
