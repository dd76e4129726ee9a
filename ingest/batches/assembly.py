"""From the rows of a decoded block to a batch, with fillers where rows are missing or bad."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from actors import blocks
from actors.kinds import Kind
from actors.schema import Schema
from ingest.errors import ConfigError


class Arrays(Protocol):
    """A column of arrays, on the host or on a device."""

    layouts: list[blocks.Layout]

    def take(self, rows: Sequence[int]) -> Any: ...


class Block:
    """A decoded block, opened for reading."""

    def __init__(self, table: pa.Table) -> None:
        failures = blocks.whole(table[blocks.FAILURE])
        failed = np.flatnonzero(failures.is_valid()).tolist()
        self.failures: dict[int, blocks.Failure] = {row: failures[row].as_py() for row in failed}
        self.ids = table["index"].to_numpy()
        self.size: int = table.nbytes
        self.seconds = float(table[blocks.SECONDS].to_numpy().sum())
        self.read_seconds = float(table[blocks.READ_SECONDS].to_numpy().sum())
        self.keys = table[blocks.KEY].to_numpy()
        self.on_host: list[str | None] | None = None
        """From a batch back end: for each row, an operation that it left to the host."""
        if blocks.ON_HOST in table.column_names:
            self.on_host = table[blocks.ON_HOST].to_pylist()
        self.why_no_core: str | None = None
        if blocks.WHY_NO_CORE in table.column_names and len(table):
            self.why_no_core = table[blocks.WHY_NO_CORE][0].as_py()
        self.kinds = {n: kind for n, kind in Schema.of(table.schema).items() if n != "index"}
        self.columns: dict[str, Arrays | np.ndarray | list[Any]] = {
            name: blocks.values_of(blocks.whole(table[name])) for name in self.kinds
        }

    def uniform_runs(self) -> Iterator[range]:
        """The good rows, in stretches that can be stacked."""
        arrays = [c for c in self.columns.values() if not isinstance(c, np.ndarray | list)]

        def layout(row: int) -> object:
            return None if row in self.failures else [array.layouts[row] for array in arrays]

        for shared, group in itertools.groupby(range(len(self.ids)), layout):
            rows = list(group)
            if shared is not None:
                yield range(rows[0], rows[-1] + 1)


class Rows(NamedTuple):
    block: Block
    span: range

    def good(self) -> Sequence[int]:
        failures = self.block.failures
        return [row for row in self.span if row not in failures] if failures else self.span


@dataclass
class RawBatch:
    """Before finishing. Images are B,H,W,C: views of their block, or tensors on a device."""

    fields: dict[str, Any]
    kinds: Mapping[str, Kind]
    index: np.ndarray
    """-1 in filler rows."""
    keys: np.ndarray
    """Of the rows before the padding, which must become zeros after normalisation."""


def assemble(rows: Rows, size: int, name_of: Callable[[int], str]) -> RawBatch:
    """A batch of `size` rows, from rows of which at least one is good."""
    block, span = rows
    good, missing = rows.good(), size - len(span)
    index = np.full(size, -1, np.int64)
    index[np.array(good, np.int64) - span.start] = block.ids[good]
    whole = len(good) == len(span)
    copies = span if whole else [good[0] if row in block.failures else row for row in span]
    fields = {}
    for name, kind in block.kinds.items():
        values = kind.collate(partial(_take, block, name, copies, name_of))
        fields[name] = kind.pad(values, missing) if missing else values
    return RawBatch(fields, block.kinds, index, block.keys[copies])


def blank(example: RawBatch, size: int) -> RawBatch:
    """Nothing but filler rows, in the shapes of a batch of one."""
    fields = {n: example.kinds[n].pad(values, size)[1:] for n, values in example.fields.items()}
    return RawBatch(fields, example.kinds, np.full(size, -1, np.int64), example.keys[:0])


def _take(
    block: Block, name: str, rows: Sequence[int], name_of: Callable[[int], str], alike: bool
) -> Any:
    column = block.columns[name]
    if isinstance(column, np.ndarray):
        return column[rows]
    if isinstance(column, list):
        return [column[row] for row in rows]
    if block.kinds[name].is_listed:
        return [column.take(range(row, row + 1))[0] for row in rows]
    if alike:
        _check_layouts(name, column, rows, lambda row: name_of(int(block.ids[row])))
    elif len({column.layouts[row][1] for row in rows}) > 1:
        rows = list(rows)  # one by one, which finds a type for all
    return column.take(rows)


def _check_layouts(
    field: str, column: Arrays, rows: Sequence[int], name_of: Callable[[int], str]
) -> None:
    def describe(row: int) -> str:
        shape, dtype = column.layouts[row]
        return f"{np.dtype(dtype)} {tuple(shape)} for {name_of(row)}"

    first = column.layouts[rows[0]]
    for row in rows:
        if column.layouts[row] != first:
            raise ConfigError(
                f"unequal shapes or types in one batch: {field!r} is {describe(rows[0])}, but "
                f"{describe(row)}. Let the recipe resize or crop to one size, or use batch_size=1"
            )
