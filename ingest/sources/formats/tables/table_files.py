"""Finds and reads the row groups of a Parquet file, and the batches of an Arrow file."""

import io
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, Protocol

import pyarrow as pa
import pyarrow.parquet as pq

from actors.blocks.failures import BadSample
from ingest.sources.formats.tables.parquet_groups import columns_in, read_group
from ingest.sources.readers import size_limits
from ingest.storage import Fetch, File, RangeFile, Storage

GROUP = ["number", "rows", "size", "offset", "length"]
"""The columns that describe a row group: its size in memory, and where it lies."""
PARQUET_MAGIC, ARROW_FILE_MAGIC, ARROW_STREAM_MAGIC = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"

Group = tuple[int, int, int, int, int]


class TableFormat(Protocol):
    name: str

    def schema(self, storage: Storage, file: File) -> pa.Schema: ...

    def scan(
        self, storage: Storage, file: File, names: Sequence[str], labels: Sequence[str]
    ) -> tuple[list[Group], pa.Table]:
        """Returns the groups, with the size of the columns `names`, and all rows of `labels`."""

    def load(
        self, storage: Storage, file: File, group: Mapping[str, int], names: Sequence[str]
    ) -> list[pa.RecordBatch]: ...


@contextmanager
def parsing(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, struct.error, pa.ArrowException) as error:
        raise BadSample(f"it is damaged or cut short in {what}: {error}") from None


def _place(offset: int, length: int) -> str:
    return f"bytes {offset:,} to {offset + length:,}"


def plain_field(field: pa.Field) -> pa.Field:
    return field.with_type(field.type.value_type) if pa.types.is_dictionary(field.type) else field


class ParquetFormat:
    name = "parquet"

    def schema(self, storage: Storage, file: File) -> pa.Schema:
        return _footer(storage, file).schema.to_arrow_schema()

    def scan(
        self, storage: Storage, file: File, names: Sequence[str], labels: Sequence[str]
    ) -> tuple[list[Group], pa.Table]:
        footer = _footer(storage, file)
        groups = []
        values = 0
        for number in range(footer.num_row_groups):
            group = footer.row_group(number)
            stored = [group.column(column) for column in range(group.num_columns)]
            used = columns_in(group, names).values()
            size = sum(column.total_uncompressed_size for column in used)
            offset = min(c.dictionary_page_offset or c.data_page_offset for c in stored)
            length = sum(column.total_compressed_size for column in stored)
            groups.append((number, group.num_rows, size, offset, length))
            values += max(group.num_rows, sum(column.num_values for column in used))
        size_limits.check_values(values, file.size)
        size_limits.check_bytes(sum(group[2] for group in groups), file.size)
        whole, sizes = self.schema(storage, file), []
        schema = pa.schema(plain_field(whole.field(name)) for name in labels)

        def read_labels(number: int) -> list[pa.RecordBatch]:
            with parsing(_place(*groups[number][3:])):
                opener = partial(self._open, storage, file, partial(storage.fetch, file))
                batches = read_group(opener, number, labels)
                sizes.append(sum(size_limits.plain_bytes(c) for batch in batches for c in batch))
                size_limits.check_bytes(sum(sizes), file.size)
                return [batch.cast(schema) for batch in batches]

        found = storage.map(read_labels, range(len(groups))) if labels else []
        return groups, pa.Table.from_batches((b for batches in found for b in batches), schema)

    def load(
        self, storage: Storage, file: File, group: Mapping[str, int], names: Sequence[str]
    ) -> list[pa.RecordBatch]:
        def read(fetch: Fetch) -> list[pa.RecordBatch]:
            with parsing(_place(group["offset"], group["length"])):
                opener = partial(self._open, storage, file, fetch)
                batches = read_group(opener, group["number"], names)
                if sum(map(len, batches)) != group["rows"]:
                    raise OSError("rows are missing")
                return batches

        return storage.load(file, read)

    def _open(self, storage: Storage, file: File, fetch: Fetch, **options: Any) -> pq.ParquetFile:
        return pq.ParquetFile(
            RangeFile(fetch, file.size),
            metadata=_footer(storage, file),
            pre_buffer=False,
            page_checksum_verification=True,
            **options,
        )


@lru_cache(maxsize=512)
def _footer(storage: Storage, file: File) -> pq.FileMetaData:
    with parsing(f"its footer, which ends at byte {file.size:,}"):
        return pq.read_metadata(_unbuffered(storage, file))


class ArrowFormat:
    """Reads Arrow streams and Arrow files. A file is a stream between a mark and a footer."""

    name = "arrow"

    def schema(self, storage: Storage, file: File) -> pa.Schema:
        return _arrow_schema(storage, file)

    def scan(
        self, storage: Storage, file: File, names: Sequence[str], labels: Sequence[str]
    ) -> tuple[list[Group], pa.Table]:
        schema = _arrow_schema(storage, file)
        groups: list[Group] = []
        rows = unpacked = 0
        values = [schema.empty_table().select(labels)]
        with _unbuffered(storage, file) as stream:
            _first_message(stream)
            while True:
                offset = stream.tell()
                with parsing(f"the batch at byte {offset:,}"):
                    if (message := _next_message(stream)) is None:
                        return groups, pa.concat_tables(values)
                    if message.type != "record batch":
                        raise BadSample("Arrow files with dictionary columns cannot be read")
                    count, size = _stated_by(message)
                    size_limits.check_values(rows := rows + count, file.size)
                    size_limits.check_bytes(unpacked := unpacked + size, file.size)
                    batch = pa.ipc.read_record_batch(message, schema)
                    batch.validate(full=True)
                    shared = sum(size_limits.plain_bytes(batch[name]) for name in names) - size
                    size_limits.check_bytes(unpacked := unpacked + max(0, shared), file.size)
                length = stream.tell() - offset
                groups.append((len(groups), len(batch), max(length, batch.nbytes), offset, length))
                # A copy, or the labels would keep the images' memory alive.
                values.append(
                    pa.table(batch.select(labels).take(pa.array(range(len(batch)), "i8")))
                )

    def load(
        self, storage: Storage, file: File, group: Mapping[str, int], names: Sequence[str]
    ) -> list[pa.RecordBatch]:
        span = group["offset"], group["length"]
        schema = _arrow_schema(storage, file)

        def read(fetch: Fetch) -> list[pa.RecordBatch]:
            with parsing(_place(*span)):
                batch = pa.ipc.read_record_batch(pa.py_buffer(fetch(*span)), schema)
                batch.validate(full=True)
                return [batch]

        return storage.load(file, read)


@lru_cache(maxsize=512)
def _arrow_schema(storage: Storage, file: File) -> pa.Schema:
    with parsing("its header at byte 0"):
        return pa.ipc.read_schema(_first_message(_unbuffered(storage, file)))


def _unbuffered(storage: Storage, file: File) -> RangeFile:
    """Opens without a buffer, which would allocate whatever length a damaged header claims."""
    return RangeFile(partial(storage.fetch, file), file.size)


def _first_message(stream: RangeFile) -> Any:
    head = bytes(stream.read(128))
    stream.seek(max(8, head.find(ARROW_STREAM_MAGIC)) if head.startswith(ARROW_FILE_MAGIC) else 0)
    return pa.ipc.read_message(stream)


def _next_message(stream: RangeFile) -> Any:
    """Reads a message, or returns None at the end marker, without which the file was cut."""
    marker = stream.read(8)
    if len(marker) < 8:
        raise EOFError("it has no end marker")
    if marker == ARROW_STREAM_MAGIC + bytes(4):
        return None
    stream.seek(-8, io.SEEK_CUR)
    return pa.ipc.read_message(stream)


def _stated_by(message: Any) -> tuple[int, int]:
    """Returns a batch's rows, and its bytes once unpacked.

    pyarrow tells neither until it has read it.
    """
    header, body = memoryview(message.metadata), memoryview(message.body)

    def number(code: str, at: int) -> int:
        return int(struct.unpack_from(f"<{code}", header, at)[0])

    def field(table: int, index: int) -> int:  # of a FlatBuffers table; 0 if it is absent
        fields, entry = table - number("i", table), 4 + 2 * index
        offset = number("H", fields + entry) if entry < number("H", fields) else 0
        return offset and table + offset

    def target(at: int) -> int:
        return at + number("I", at)

    batch = target(field(target(0), 2))
    rows = number("q", at) if (at := field(batch, 0)) else 0
    if not field(batch, 3):
        return rows, len(body)
    # Each compressed buffer starts with its length, which is -1 if it was left as it is.
    start = target(field(batch, 2))
    buffers = struct.iter_unpack("<qq", header[start + 4 :][: 16 * number("I", start)])
    sizes = (max(size, struct.unpack_from("<q", body, at)[0]) for at, size in buffers if size)
    return rows, sum(sizes)
