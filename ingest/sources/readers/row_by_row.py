"""Builds an encoded block from samples that are read one by one."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from actors import blocks
from actors.blocks.failures import RowFailure, Unreadable
from actors.kinds.schema import IMAGE
from actors.process import heartbeat
from ingest.storage import Storage

Row = Mapping[str, Any] | RowFailure


def read_rows(
    ticket: pa.Table,
    read: Callable[[int], Mapping[str, Any]],
    types: Mapping[str, pa.DataType],
    storage: Storage | None,
    started: float | None = None,
) -> pa.Table:
    """Builds a ticket's encoded block. A row that fails keeps its place, with its failure.

    Args:
        ticket: What `Catalog.locate` returned.
        read: It takes a row's number, and returns its values or raises `BadSample`.
        types: The Arrow type of each of those values, by its name.
        storage: The storage that `read` uses, so that remote reads overlap, or None.
        started: The `time.perf_counter()` at which reading began, if that was before this call.
    """
    started = started or time.perf_counter()
    lost: list[tuple[int, Unreadable]] = []
    read = heartbeat.reading(ticket, read)

    def attempt(row: int) -> Row:
        # The rank stops at a storage failure, so later rows need not wait through retries.
        if lost and row > lost[0][0]:
            return lost[0][1]
        try:
            return read(row)
        except RowFailure as failure:
            if isinstance(failure, Unreadable):
                lost.append((row, failure))
            return failure

    rows = range(len(ticket))
    columns: dict[str, pa.Array] = {}
    if storage and storage.is_local and types.get(IMAGE) == pa.large_binary():
        results, columns[IMAGE] = _with_images_apart(map(attempt, rows), len(rows))
    else:
        results = storage.map(attempt, rows) if storage else [attempt(row) for row in rows]
    failures = [blocks.describe(r) if isinstance(r, RowFailure) else None for r in results]
    for name in types.keys() - columns.keys():
        values = [None if isinstance(r, RowFailure) else r[name] for r in results]
        uncopied = _in_place(values) if types[name] == pa.large_binary() else None
        columns[name] = blocks.column_of(values, types[name]) if uncopied is None else uncopied
    return encoded_block(ticket, {name: columns[name] for name in types}, failures, started)


def _in_place(values: list[Any]) -> pa.Array | None:
    """Makes a column without a copy, if the values lie end to end, as a store delivers them."""
    if len(values) < 2 or not all(type(value) is memoryview for value in values):
        return None
    buffers = [*map(pa.py_buffer, values)]
    offsets = np.cumsum([0, *map(len, buffers)])
    if [one.address - buffers[0].address for one in buffers] != offsets[:-1].tolist():
        return None
    data = pa.foreign_buffer(buffers[0].address, offsets[-1], base=buffers)
    return pa.Array.from_buffers(
        pa.large_binary(), len(values), [None, pa.py_buffer(offsets), data]
    )


def _with_images_apart(results: Iterable[Row], count: int) -> tuple[list[Row], pa.Array]:
    """Copies each image while it is in the cache, so that its memory can serve the next one."""
    images = blocks.BytesWriter(count, bytes_per_row=1 << 17)
    rest = list[Row]()
    for result in results:
        image = None
        if not isinstance(result, RowFailure):
            result = dict(result)
            image = result.pop(IMAGE)
        images.append(*([] if image is None else [image]))
        rest.append(result)
    return rest, images.finish()


def encoded_block(
    ticket: pa.Table,
    columns: Mapping[str, pa.Array],
    failures: list[blocks.Failure | None],
    started: float,
) -> pa.Table:
    """Builds an encoded block. It drops the ticket's columns that start with two underscores."""
    kept = {n: ticket[n] for n in ticket.column_names if n == blocks.KEY or not n.startswith("__")}
    seconds = np.full(len(ticket), (time.perf_counter() - started) / max(len(ticket), 1))
    bookkeeping = {blocks.FAILURE: blocks.failure_column(failures), blocks.SECONDS: seconds}
    return pa.table({**kept, **columns, **bookkeeping})
