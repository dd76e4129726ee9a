"""A block's columns that operations leave alone. Only users need them as Python values."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa

from actors import blocks
from actors.blocks import choices
from actors.blocks.failures import BadRecipe


class PlainFields:
    def __init__(self, encoded: pa.Table, moved: Collection[str]) -> None:
        self._table = choices.settled(encoded).select(
            [n for n in encoded.column_names if n not in moved and not n.startswith("__")]
        )
        self._rows: list[dict[str, Any]] = []
        self._originals: list[dict[str, Any]] = []

    def of(self, row: int) -> dict[str, Any]:
        """Returns the row's values. What is assigned to this dict goes into the decoded block."""
        if not self._rows:
            columns = {name: _rows(self._table[name]) for name in self._table.column_names}
            rows = range(len(self._table))
            self._originals = [
                {name: values[at] for name, values in columns.items()} for at in rows
            ]
            self._rows = [dict(values) for values in self._originals]
        return self._rows[row]

    def columns(self, failures: list[blocks.Failure | None]) -> dict[str, Any]:
        """Returns the columns, and adds to `failures` each row whose types differ from the rest."""
        columns = dict(zip(self._table.column_names, self._table.columns, strict=True))
        changed = {
            name: value
            for values, original, failure in zip(
                self._rows, self._originals, failures, strict=False
            )
            for name, value in values.items()
            if not failure and (name not in original or value is not original[name])
        }
        for name, example in changed.items():
            columns[name] = self._column(name, example, failures)
        return columns

    def _column(self, name: str, example: Any, failures: list[blocks.Failure | None]) -> pa.Array:
        kind = _kind(example)
        values: list[Any] = []
        for row, fields in enumerate(self._rows):
            if not failures[row] and _kind(fields.get(name)) != kind:
                failures[row] = blocks.describe(
                    BadRecipe(f"Map must return {name!r} for every sample, as one type")
                )
            values.append(None if failures[row] else fields[name])
        types: dict[type | None, pa.DataType] = {str: pa.large_string(), bytes: pa.large_binary()}
        return blocks.column_of(values, types.get(kind, blocks.ARRAYS))


def _rows(column: pa.ChunkedArray) -> Any:
    """Returns a column's values: single numbers as Python's own, and arrays as copies."""
    values = blocks.values_of(blocks.whole(column))
    if isinstance(values, np.ndarray):
        return column.to_pylist() if values.ndim == 1 else values.copy()
    return values


def _kind(value: Any) -> type | None:
    if value is None:
        return None
    return str if isinstance(value, str) else bytes if isinstance(value, bytes) else np.ndarray
