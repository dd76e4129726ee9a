"""What is left of a block's work for a device.

A planned block is a decoded one without the device's images. For each media field it has further
columns: each row's operations, and what they start from. It also keeps the encoded block's columns.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from actors import blocks
from actors.backends.plans import columns
from actors.backends.plans.columns import PlannedView

_CHAINS, _INPUT, _PIXELS, _ENCODED = "__chains:", "__input:", "__pixels:", "__encoded:"
FILE, PIXELS, CELL = 1, 2, 3
"""What a row's chains start from: a JPEG, what the host has decoded, or the array as read."""


class PlannedRow(NamedTuple):
    chains: list[PlannedView]
    origin: int = 0
    region: tuple[int, ...] = (0, 0, 0, 0)
    """Top, left, height and width of what the chains need."""
    sides: tuple[int, ...] = (0, 0)
    pixels: np.ndarray | None = None


class FieldPlan:
    """Collects the plan of one media field, row by row."""

    def __init__(self, field: str, rows: int) -> None:
        self._field, self._pixels = field, blocks.ArrayWriter(rows)
        self._rows: list[PlannedRow] = []

    def append(self, row: PlannedRow | None) -> None:
        row = row or PlannedRow([])
        self._pixels.append(row.pixels)
        self._rows.append(row._replace(pixels=None))  # a view would keep the whole image alive

    def columns(self) -> dict[str, pa.Array]:
        inputs = [(row.origin, *row.region, *row.sides) for row in self._rows]
        return {
            _CHAINS + self._field: columns.encode([row.chains for row in self._rows]),
            _INPUT + self._field: pa.array(inputs, pa.list_(pa.int64())),
            _PIXELS + self._field: self._pixels.finish(),
        }


def with_plans(block: pa.Table, encoded: pa.Table, plans: Iterable[FieldPlan]) -> pa.Table:
    more = {name: column for plan in plans for name, column in plan.columns().items()}
    more |= {_ENCODED + name: encoded[name] for name in encoded.column_names}
    return pa.table(dict(zip(block.column_names, block.columns, strict=True)) | more)


def is_planned(block: pa.Table) -> bool:
    return any(name.startswith(_CHAINS) for name in block.column_names)


def host_part(planned: pa.Table) -> pa.Table:
    """Returns the decoded block, without the device's images."""
    own = _CHAINS, _INPUT, _PIXELS, _ENCODED
    return planned.select([name for name in planned.column_names if not name.startswith(own)])


def encoded_of(block: pa.Table) -> pa.Table:
    if not is_planned(block):
        return block
    names = [name for name in block.column_names if name.startswith(_ENCODED)]
    return block.select(names).rename_columns([name.removeprefix(_ENCODED) for name in names])


class DevicePlan:
    """One media field of a planned block, opened by the back end."""

    def __init__(self, planned: pa.Table, field: str) -> None:
        self._cells, self._pixels = planned[_ENCODED + field], planned[_PIXELS + field]
        self.chains = columns.PlannedViews(blocks.whole(planned[_CHAINS + field]))
        inputs = blocks.whole(planned[_INPUT + field]).flatten().to_numpy().reshape(-1, 7)
        self.origins, self.regions, self.sides = inputs[:, 0], inputs[:, 1:5], inputs[:, 5:]

    def files(self, rows: np.ndarray) -> list[np.ndarray]:
        return blocks.BytesReader(blocks.whole(self._cells)).each(rows) if len(rows) else []

    def arrays(self, rows: np.ndarray) -> list[np.ndarray]:
        if not len(rows):
            return []
        column = self._cells if self.origins[rows[0]] == CELL else self._pixels
        reader = blocks.ArrayReader(blocks.whole(column))
        return [reader.take(range(row, row + 1))[0] for row in rows.tolist()]
