"""The Arrow blocks that travel between reading, decoding and the rank.

An encoded block has a column for each field of its schema, and `index`, `KEY` and `FAILURE`.
Images are the files' bytes there. In a decoded block, they and other arrays are structs of bytes,
shape and dtype, so that rows may differ in size. A failed row keeps its place, and has no pixels.
"""

import json
import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from actors.blocks.buffers import BufferPool, copy_into
from actors.blocks.failures import RowFailure

KEY = "__key"
FAILURE = "__failure"
SECONDS = "__seconds"
READ_SECONDS = "__read_seconds"
"""This column holds the part of a decoded block's `SECONDS` that went into reading."""
ON_HOST = "__on_host"
"""This column names an operation of the row that a batch back end left to the host."""
WHY_NO_CORE = "__why_no_core"
"""This column says why a worker lacks the compiled core. It is empty if the worker has it."""
BOOKKEEPING = frozenset({KEY, FAILURE, SECONDS, READ_SECONDS, ON_HOST, WHY_NO_CORE})
NOTES = "__notes:"
"""This prefix marks the column with what a field's reader knows besides the value."""
PARTNERS = "__partners"
"""This column lists, for each row, the rows of its mosaic's partners."""
BUCKET = "__bucket"
"""This column holds the number of the shape that each row's step has."""

_FAILURE_TYPE = pa.struct([("kind", pa.string()), ("reason", pa.string())])
_ARRAY_FIELDS = [
    pa.field("data", pa.large_binary()),
    pa.field("shape", pa.list_(pa.int32())),
    pa.field("dtype", pa.string()),
]
ARRAYS = pa.struct(_ARRAY_FIELDS)
JSON = pa.struct([("__json", pa.large_string())])
_FIRST_GUESS_LIMIT = 1 << 28
buffer_pool = BufferPool(spares=4, most_bytes=192 << 20)
"""The memory in which this process builds columns."""

Failure = dict[str, str]
ShapeAndType = tuple[list[int], str]
"""A shape and a dtype."""


def describe(failure: RowFailure) -> Failure:
    return {"kind": failure.kind, "reason": str(failure).encode(errors="replace").decode()}


def failure_column(failures: Sequence[Failure | None]) -> pa.Array:
    return pa.array(failures, _FAILURE_TYPE)


def timings(encoded: pa.Table, seconds: float) -> dict[str, np.ndarray]:
    rows = len(encoded)
    reading = encoded[SECONDS].to_numpy() if SECONDS in encoded.column_names else np.zeros(rows)
    return {SECONDS: reading + seconds / max(rows, 1), READ_SECONDS: reading}


def column_of(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    """Builds a column, in which None is a failed row. The type `JSON` takes text."""
    if kind == pa.large_binary():
        files = BytesWriter(len(values))
        files.reserve(sum(len(value) for value in values if value is not None), for_all=True)
        for value in values:
            files.append(*([] if value is None else [value]))
        return files.finish()
    if kind == ARRAYS:
        arrays = ArrayWriter(len(values))
        for value in values:
            arrays.append(None if value is None else np.asarray(value))
        return arrays.finish()
    if kind == JSON:
        return pa.array([(value or "null",) for value in values], JSON)
    column = pa.array(values, kind)
    # A null would turn the other rows' integers into floats.
    return column.fill_null(pa.scalar(0).cast(kind)) if is_numeric(kind) else column


def column_of_stack(stack: np.ndarray) -> pa.Array:
    """Makes an `ARRAYS` column of a contiguous array's rows, without a copy."""
    rows, (_, shape, dtype) = len(stack), _ARRAY_FIELDS
    buffers = [None, *map(pa.py_buffer, (np.arange(rows + 1) * stack[0].nbytes, stack.reshape(-1)))]
    parts = [
        pa.Array.from_buffers(pa.large_binary(), rows, buffers),
        pa.repeat(pa.scalar(stack.shape[1:], shape.type), rows),
        pa.repeat(pa.scalar(stack.dtype.str, dtype.type), rows),
    ]
    return pa.StructArray.from_arrays(parts, fields=_ARRAY_FIELDS)


def are_numbers(column: pa.Array) -> bool:
    kind = column.type
    if pa.types.is_fixed_size_list(kind):
        return is_numeric(kind.value_type) and not column.null_count
    return kind == ARRAYS or (pa.types.is_primitive(kind) and not pa.types.is_temporal(kind))


def values_of(column: pa.Array) -> "ArrayReader | np.ndarray | list[Any]":
    kind = column.type
    if kind == ARRAYS:
        return ArrayReader(column)
    if kind == JSON:
        return [json.loads(text) for text in column.field(0).to_pylist()]
    if not are_numbers(column):
        return column.to_pylist()
    if pa.types.is_fixed_size_list(kind):
        return column.flatten().to_numpy(zero_copy_only=False).reshape(-1, kind.list_size)
    return column.to_numpy(zero_copy_only=False)


class Cell(NamedTuple):
    value: memoryview | np.ndarray
    """A file's bytes, or an array. It is read-only, since the block may be a rank's cached copy."""
    notes: Any = None


def cells_of(block: pa.Table, name: str) -> Callable[[int], Cell]:
    """Returns a function that gives a row's cell in this column, without a copy."""
    column = whole(block[name])
    has_notes = NOTES + name in block.column_names
    notes = block[NOTES + name].to_pylist() if has_notes else [None] * len(block)
    if column.type == ARRAYS:
        arrays = ArrayReader(column)
        return lambda row: Cell(arrays.take(range(row, row + 1))[0], notes[row])
    files = BytesReader(column)
    return lambda row: Cell(files.span(row, row + 1).data, notes[row])


def partners_of(block: pa.Table) -> tuple[np.ndarray, pa.Table]:
    """Returns where each row's partners start and end in a table of all of them."""
    lists = whole(block[PARTNERS])
    offsets = lists.offsets.to_numpy()
    return offsets - offsets[0], pa.table(pa.RecordBatch.from_struct_array(lists.flatten()))


def is_numeric(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def whole(column: pa.ChunkedArray) -> pa.Array:
    """Returns the column as one array; `combine_chunks` would copy even a single chunk."""
    if column.num_chunks == 1:
        return column.chunk(0)
    return pa.concat_arrays(column.chunks or [pa.array([], column.type)])


class BytesWriter:
    """Builds a binary column in place, in recycled memory."""

    def __init__(self, rows: int, *, bytes_per_row: int = 0) -> None:
        self._rows = rows
        self._bytes_per_row = bytes_per_row
        self._memory = np.empty(0, np.uint8)
        self._offsets = [0]

    def reserve(self, size: int, *, rows: int = 1, for_all: bool = False) -> np.ndarray:
        """Reserves room for the next `rows`, or for all. `commit` then ends each row."""
        used = self._offsets[-1]
        if used + size > self._memory.size:
            rows_after = 0 if for_all else self._rows - (len(self._offsets) - 1) - rows
            each = max(size // rows, self._bytes_per_row)
            guess = min(rows_after * each, max(_FIRST_GUESS_LIMIT, used))
            larger = buffer_pool.empty((used + size + guess,), np.uint8)
            larger[:used] = self._memory[:used]
            self._memory = larger
        return self._memory[used : used + size]

    def commit(self, *sizes: int) -> None:
        """Ends one row for each of these sizes."""
        self._offsets[-1:] = accumulate(sizes, initial=self._offsets[-1])

    def append(self, *pieces: bytes | memoryview) -> None:
        room, size = self.reserve(sum(map(len, pieces))).data, 0
        for piece in pieces:
            room[size : size + len(piece)] = piece
            size += len(piece)
        self.commit(size)

    def finish(self) -> pa.Array:
        offsets = pa.py_buffer(np.array(self._offsets, np.int64))
        data = pa.py_buffer(self._memory[: self._offsets[-1]])
        return pa.Array.from_buffers(
            pa.large_binary(), len(self._offsets) - 1, [None, offsets, data]
        )


class BytesReader:
    """The rows of a large binary column, without a copy."""

    def __init__(self, column: pa.Array) -> None:
        _, offsets, data = column.buffers()
        self.offsets = np.frombuffer(offsets, np.int64)[column.offset :][: len(column) + 1]
        self.data = np.frombuffer(data or b"", np.uint8)
        self.data.flags.writeable = False

    def span(self, start: int, stop: int) -> np.ndarray:
        return self.data[self.offsets[start] : self.offsets[stop]]

    def each(self, rows: np.ndarray) -> list[np.ndarray]:
        spans = map(slice, self.offsets[rows].tolist(), self.offsets[rows + 1].tolist())
        return [self.data[span] for span in spans]


class ArrayWriter:
    def __init__(self, rows: int) -> None:
        self._bytes = BytesWriter(rows)
        self._shapes: list[tuple[int, ...] | None] = []
        self._dtypes: list[str | None] = []
        self._room: np.ndarray | None = None

    def room(self, shape: tuple[int, ...], dtype: np.dtype, *, rows: int = 1) -> np.ndarray:
        """Reserves the next row's memory, and returns it. Appending that array copies nothing.

        With more `rows`, the array covers them all.
        """
        memory = self._bytes.reserve(math.prod(shape) * dtype.itemsize, rows=rows)
        self._room = memory.view(dtype).reshape(shape)
        return self._room

    def rooms(self, shapes: Sequence[tuple[int, ...]]) -> list[np.ndarray]:
        """Reserves memory for the next rows, as uint8. Appending these in turn copies nothing."""
        edges = [0, *accumulate(map(math.prod, shapes))]
        memory = self._bytes.reserve(edges[-1], rows=len(shapes))
        return [memory[a:b].reshape(s) for (a, b), s in zip(pairwise(edges), shapes, strict=True)]

    def append(self, array: np.ndarray | None) -> None:
        if array is not None and array is not self._room:
            copy_into(self.room(array.shape, array.dtype), array)
        self._room = None
        self._bytes.commit(0 if array is None else array.nbytes)
        self._shapes.append(None if array is None else array.shape)
        self._dtypes.append(None if array is None else array.dtype.str)

    def extend(self, stack: np.ndarray) -> None:
        """Appends each row of the array. Rows that lie where they belong are not copied."""
        if count := len(stack):
            self.room(stack.shape, stack.dtype, rows=count)[...] = stack
            self._room = None
            self._bytes.commit(*[stack[0].nbytes] * count)
            self._shapes += [stack.shape[1:]] * count
            self._dtypes += [stack.dtype.str] * count

    def finish(self) -> pa.Array:
        _, shape, dtype = _ARRAY_FIELDS
        shapes, dtypes = pa.array(self._shapes, shape.type), pa.array(self._dtypes, dtype.type)
        return pa.StructArray.from_arrays(
            [self._bytes.finish(), shapes, dtypes], fields=_ARRAY_FIELDS
        )


class ArrayReader:
    def __init__(self, column: pa.Array) -> None:
        self._bytes = BytesReader(column.field("data"))
        shapes, dtypes = column.field("shape").to_pylist(), column.field("dtype").to_pylist()
        self.layouts: list[ShapeAndType] = list(zip(shapes, dtypes, strict=True))

    def take(self, rows: Sequence[int]) -> np.ndarray:
        """Stacks rows that share one layout. A range gives a read-only view."""
        if isinstance(rows, range):
            return self._stack(rows.start, rows.stop)
        return np.concatenate([self._stack(row, row + 1) for row in rows])

    def __getitem__(self, row: int) -> np.ndarray | None:
        return None if self.layouts[row][0] is None else self._stack(row, row + 1)[0].copy()

    def _stack(self, start: int, stop: int) -> np.ndarray:
        shape, dtype = self.layouts[start]
        return self._bytes.span(start, stop).view(dtype).reshape(stop - start, *shape)
