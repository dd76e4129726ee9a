"""What a device has made of a plan, and how that becomes a decoded block."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from actors import blocks


class DeviceRows(NamedTuple):
    """Rows whose arrays have one shape."""

    rows: np.ndarray
    arrays: Any
    """One tensor on the device."""


@dataclass
class Results:
    pieces: dict[str, list[DeviceRows]] = field(default_factory=dict)
    failures: dict[int, blocks.Failure] = field(default_factory=dict)
    on_host: dict[int, str] = field(default_factory=dict)
    """For each row that needed the host, the operation that the back end has no kernel for."""
    refused: int = 0
    """How many files the device's decoder left to the host's."""

    def add(self, other: "Results") -> None:
        self.failures |= other.failures
        self.on_host |= other.on_host
        self.refused += other.refused
        for name, pieces in other.pieces.items():
            self.pieces.setdefault(name, []).extend(pieces)

    def complete(
        self, block: pa.Table, seconds: float, fetch: Callable[[Any], np.ndarray] | None
    ) -> pa.Table:
        """Joins a plan's host part with these results.

        Without `fetch`, the device's images are left out.
        """
        columns = {
            blocks.SECONDS: pa.array(block[blocks.SECONDS].to_numpy() + seconds / len(block))
        }
        by_row: dict[str, dict[int, Any]] = {
            blocks.FAILURE: self.failures,
            blocks.ON_HOST: self.on_host,
        }
        for name, news in by_row.items():
            if news:
                values = [news.get(row, old) for row, old in enumerate(block[name].to_pylist())]
                columns[name] = pa.array(values, block[name].type)
        nothing = blocks.column_of([None] * len(block), blocks.ARRAYS)
        for name, pieces in self.pieces.items():
            columns[name] = blocks.whole(block[name]) if name in block.column_names else nothing
            if fetch:
                fetched = [DeviceRows(rows, fetch(arrays)) for rows, arrays in pieces]
                columns[name] = _column(fetched, columns[name])
        return pa.table(dict(zip(block.column_names, block.columns, strict=True)) | columns)


def _column(pieces: list[DeviceRows], on_host: pa.Array) -> pa.Array:
    if len(pieces[0].rows) == len(on_host):
        return blocks.column_of_stack(pieces[0].arrays)
    made = {row: one for rows, arrays in pieces for row, one in zip(rows, arrays, strict=True)}
    others = blocks.ArrayReader(on_host)
    rows = [made[row] if row in made else others[row] for row in range(len(on_host))]
    return blocks.column_of(rows, blocks.ARRAYS)
