"""Finds and reads the row groups of a Parquet file, and the batches of an Arrow file."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, Protocol

import pyarrow as pa
import pyarrow.parquet as pq

from actors.failures import BadSample
from ingest.storage import Fetch, File, RangeFile, Storage

GROUP = ["number", "rows", "size", "offset", "length"]
"""What is known of each: `size` is in memory, and the last two say where it lies."""
PARQUET_MAGIC, ARROW_FILE_MAGIC, ARROW_STREAM_MAGIC = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
# pyarrow cannot put over 2 GB of a nested column into one batch.
_BATCH_BYTES = 64 << 20

Group = tuple[int, int, int, int, int]


class TableFormat(Protocol):
    name: str

    def schema(self, storage: Storage, file: File) -> pa.Schema: ...

    def scan(
        self, storage: Storage, file: File, names: Sequence[str], labels: Sequence[str]
    ) -> tuple[list[Group], pa.Table]:
        """The groups, with the size of the columns `names`, and all rows of `labels`."""

    def load(
        self, storage: Storage, file: File, group: Mapping[str, int], names: Sequence[str]
    ) -> list[pa.RecordBatch]: ...


@contextmanager
def parsing(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, pa.ArrowException) as error:
        raise BadSample(f"it is damaged or cut short in {what}: {error}") from None


def _place(offset: int, length: int) -> str:
    return f"bytes {offset:,} to {offset + length:,}"


class Parquet:
    name = "parquet"

    def schema(self, storage: Storage, file: File) -> pa.Schema:
        return _footer(storage, file).schema.to_arrow_schema()

    def scan(
        self, storage: Storage, file: File, names: Sequence[str], labels: Sequence[str]
    ) -> tuple[list[Group], pa.Table]:
        footer, groups = _footer(storage, file), []
        for number in range(footer.num_row_groups):
            group = footer.row_group(number)
            stored = [group.column(column) for column in range(group.num_columns)]
            used = [
                c for c in stored if any(f"{c.path_in_schema}.".startswith(f"{n}.") for n in names)
            ]
            size = sum(column.total_uncompressed_size for column in used)
            offset = min(c.dictionary_page_offset or c.data_page_offset for c in stored)
            length = sum(column.total_compressed_size for column in stored)
            groups.append((number, group.num_rows, size, offset, length))

        def read_labels(number: int) -> pa.Table:
            with parsing(_place(*groups[number][3:])):
                reader = self._open(storage, file, partial(storage.fetch, file))
                return reader.read_row_group(number, labels, use_threads=False)

        tables = storage.map(read_labels, range(len(groups))) if labels else []
        return groups, pa.concat_tables(tables or [self.schema(storage, file).empty_table()])

    def load(
        self, storage: Storage, file: File, group: Mapping[str, int], names: Sequence[str]
    ) -> list[pa.RecordBatch]:
        rows = max(1, min(1024, group["rows"] * _BATCH_BYTES // max(1, group["size"])))

        def read(fetch: Fetch) -> list[pa.RecordBatch]:
            with parsing(_place(group["offset"], group["length"])):
                reader = self._open(storage, file, fetch)
                batches = list(
                    reader.iter_batches(rows, [group["number"]], names, use_threads=False)
                )
                if sum(map(len, batches)) != group["rows"]:
                    raise OSError("rows are missing")
                return batches

        return storage.load(file, read)

    def _open(self, storage: Storage, file: File, fetch: Fetch) -> pq.ParquetFile:
        return pq.ParquetFile(
            RangeFile(fetch, file.size),
            metadata=_footer(storage, file),
            pre_buffer=False,
            page_checksum_verification=True,
        )


@lru_cache(maxsize=512)
def _footer(storage: Storage, file: File) -> pq.FileMetaData:
    with parsing(f"its footer, which ends at byte {file.size:,}"):
        return pq.read_metadata(_unbuffered(storage, file))


class Arrow:
    """Both the stream form and the file form, which is a stream between a mark and a footer."""

    name = "arrow"

    def schema(self, storage: Storage, file: File) -> pa.Schema:
        return _arrow_schema(storage, file)

    def scan(
        self, storage: Storage, file: File, names: Sequence[str], labels: Sequence[str]
    ) -> tuple[list[Group], pa.Table]:
        schema = _arrow_schema(storage, file)
        groups: list[Group] = []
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
                    batch = pa.ipc.read_record_batch(message, schema)
                    batch.validate(full=True)
                length = stream.tell() - offset
                groups.append((len(groups), len(batch), max(length, batch.nbytes), offset, length))
                # A copy, or the labels would keep the images' memory alive.
                values.append(
                    pa.table(batch.select(labels).take(pa.array(range(len(batch)), "i8")))
                )

    def load(
        self, storage: Storage, file: File, group: Mapping[str, int], names: Sequence[str]
    ) -> list[pa.RecordBatch]:
        span, schema = (group["offset"], group["length"]), _arrow_schema(storage, file)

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
    """A buffered file would allocate whatever length a damaged header claims."""
    return RangeFile(partial(storage.fetch, file), file.size)


def _first_message(stream: RangeFile) -> Any:
    head = bytes(stream.read(128))
    stream.seek(max(8, head.find(ARROW_STREAM_MAGIC)) if head.startswith(ARROW_FILE_MAGIC) else 0)
    return pa.ipc.read_message(stream)


def _next_message(stream: RangeFile) -> Any:
    """None at the stream's end marker, without which the file was cut."""
    marker = stream.read(8)
    if len(marker) < 8:
        raise EOFError("it has no end marker")
    if marker == ARROW_STREAM_MAGIC + bytes(4):
        return None
    stream.seek(-8, io.SEEK_CUR)
    return pa.ipc.read_message(stream)
