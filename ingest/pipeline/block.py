"""A decoded block, opened for reading."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from actors import blocks
from actors.kinds import Attached, Kind, Media
from actors.kinds.schema import plain_kind


class Arrays(Protocol):
    """A column of arrays, on the host or on a device."""

    layouts: list[blocks.ShapeAndType]

    def take(self, rows: Sequence[int]) -> Any: ...


class Block:
    def __init__(self, table: pa.Table, kinds: Mapping[str, Kind]) -> None:
        failures = blocks.whole(table[blocks.FAILURE])
        failed = np.flatnonzero(failures.is_valid()).tolist()
        self.failures: dict[int, blocks.Failure] = {row: failures[row].as_py() for row in failed}
        self.ids = table["index"].to_numpy()
        self.size: int = table.nbytes
        self.seconds = float(table[blocks.SECONDS].to_numpy().sum())
        self.read_seconds = float(table[blocks.READ_SECONDS].to_numpy().sum())
        self.keys = table[blocks.KEY].to_numpy()
        self.on_host: list[str | None] | None = None
        """For each row, an operation that a batch back end left to the host."""
        if blocks.ON_HOST in table.column_names:
            self.on_host = table[blocks.ON_HOST].to_pylist()
        self.why_no_core: str | None = None
        if blocks.WHY_NO_CORE in table.column_names and len(table):
            self.why_no_core = table[blocks.WHY_NO_CORE][0].as_py()
        names = [n for n in table.column_names if n != "index" and n not in blocks.BOOKKEEPING]
        names.sort(key=lambda name: not isinstance(kinds.get(name), Media))  # as on every back end
        self.kinds = {name: _kind_of(name, table[name], kinds.get(name)) for name in names}
        self.columns: dict[str, Arrays | np.ndarray | list[Any]] = {
            name: blocks.values_of(blocks.whole(table[name])) for name in self.kinds
        }

    def uniform_runs(self) -> Iterator[range]:
        """Yields the good rows, in stretches that can be stacked."""
        arrays = [c for c in self.columns.values() if not isinstance(c, np.ndarray | list)]

        def layout(row: int) -> object:
            return None if row in self.failures else [array.layouts[row] for array in arrays]

        for shared, group in itertools.groupby(range(len(self.ids)), layout):
            rows = list(group)
            if shared is not None:
                yield range(rows[0], rows[-1] + 1)


def _kind_of(name: str, column: pa.ChunkedArray, stated: Kind | None) -> Kind:
    """Returns a column's kind.

    A user's function may have added a plain field, or changed its type.
    """
    plain = plain_kind(name, column)
    return stated if isinstance(stated, Media | Attached | type(plain)) and stated else plain


class Rows(NamedTuple):
    """The part of a block that makes one batch."""

    block: Block
    span: range

    def good(self) -> Sequence[int]:
        failures = self.block.failures
        return [row for row in self.span if row not in failures] if failures else self.span
