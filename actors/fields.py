"""A block's columns other than the image. They become Python values only for a user's function."""

from typing import Any

import numpy as np
import pyarrow as pa

from actors import blocks
from actors.failures import BadRecipe


class Fields:
    def __init__(self, encoded: pa.Table) -> None:
        self._table = encoded.select(
            [n for n in encoded.column_names if n != "image" and n not in blocks.BOOKKEEPING]
        )
        self._rows: list[dict[str, Any]] = []
        self._originals: list[dict[str, Any]] = []

    def of(self, row: int) -> dict[str, Any]:
        """The row's values. What is assigned to this dict goes into the decoded block."""
        if not self._rows:
            self._originals = self._table.to_pylist()
            self._rows = [dict(values) for values in self._originals]
        return self._rows[row]

    def columns(self, failures: list[blocks.Failure | None]) -> dict[str, Any]:
        """Adds to `failures` the rows whose values do not fit the others'."""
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
        if kind is not np.ndarray:
            return pa.array(values, pa.large_string() if kind is str else pa.large_binary())
        writer = blocks.ArrayWriter(len(values))
        for value in values:
            writer.append(None if value is None else np.asarray(value))
        return writer.finish()


def _kind(value: Any) -> type | None:
    if value is None:
        return None
    return str if isinstance(value, str) else bytes if isinstance(value, bytes) else np.ndarray
