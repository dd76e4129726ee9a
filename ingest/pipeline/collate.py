"""Turns rows of a decoded block into a batch, with fillers where rows are missing or bad."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from actors.kinds import Kind, Ragged
from actors.kinds.any_size import PIXEL_MASK
from actors.kinds.objects import MASKS
from actors.kinds.schema import IMAGE, LABEL
from ingest.errors import ConfigError
from ingest.pipeline.block import Arrays, Block, Rows

EVERY_FIELD = frozenset({"*"})


@dataclass
class RawBatch:
    """A batch before finishing. Images are B,H,W,C views of their block, or device tensors."""

    fields: dict[str, Any]
    kinds: Mapping[str, Kind]
    index: np.ndarray
    """The samples' ids, with -1 in filler rows."""
    keys: np.ndarray
    """The augmentation keys of the rows before the padding."""


def collate(
    rows: Rows, size: int, name_of: Callable[[int], str], ragged: Collection[str] = ()
) -> RawBatch:
    """Makes a batch of `size` rows. At least one of `rows` must be good."""
    block, span = rows
    good, missing = rows.good(), size - len(span)
    index = np.full(size, -1, np.int64)
    index[np.array(good, np.int64) - span.start] = block.ids[good]
    whole = len(good) == len(span)
    copies = span if whole else [good[0] if row in block.failures else row for row in span]
    kinds = block.kinds | {name: Ragged(block.kinds[name]) for name in _among(ragged, block.kinds)}
    fields = {}
    for name, kind in kinds.items():
        values = kind.collate(_FieldRows(block, name, copies, name_of))
        fields[name] = kind.pad(values, missing) if missing else values
    return RawBatch(fields, kinds, index, block.keys[copies])


def blank(example: RawBatch, size: int) -> RawBatch:
    """Makes a batch of nothing but filler rows, in the shapes of a batch of one."""
    fields = {n: example.kinds[n].pad(values, size)[1:] for n, values in example.fields.items()}
    return RawBatch(fields, example.kinds, np.full(size, -1, np.int64), example.keys[:0])


def ragged_fields(ragged: Any, collate: Any, mixed: Collection[str]) -> Collection[str]:
    """Checks a loader's `ragged` and `collate`, and returns the fields that become lists.

    `mixed` are the media fields that the recipe mixes across samples.
    """
    names = (ragged,) if isinstance(ragged, str) else ragged
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"ragged must be a list of the fields' names, not {ragged!r:.80}")
    if collate is not None and not callable(collate):
        raise ConfigError(f"collate must be a function of a list of rows, not {collate!r:.80}")
    if mixed and {*mixed, LABEL} & {*names}:
        raise ConfigError("a recipe that mixes samples needs images and labels that are not ragged")
    return EVERY_FIELD if collate and not mixed else frozenset(names)


def rows_of(batch: dict[str, Any]) -> list[dict[str, Any]]:
    return [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]


def _among(ragged: Collection[str], fields: Collection[str]) -> Collection[str]:
    if ragged == EVERY_FIELD:
        return fields
    if unknown := sorted({*ragged} - {*fields}):
        raise ConfigError(f"ragged names {unknown[0]!r}, but the fields are {', '.join(fields)}")
    if IMAGE in ragged and PIXEL_MASK in fields:  # these would be padded along with it
        return {*ragged, PIXEL_MASK, MASKS} & {*fields}
    return ragged


@dataclass
class _FieldRows:
    block: Block
    field: str
    rows: Sequence[int]
    name_of: Callable[[int], str]

    def split(self) -> list["_FieldRows"]:
        return [replace(self, rows=range(row, row + 1)) for row in self.rows]

    def stack(self, *, any_dtype: bool = False) -> Any:
        column, rows = self.block.columns[self.field], self.rows
        if isinstance(column, np.ndarray):
            return column[rows]
        if isinstance(column, list):
            return [column[row] for row in rows]
        if not any_dtype:
            self._require_one_layout(column)
        elif len({column.layouts[row][1] for row in rows}) > 1:
            rows = list(rows)  # taking them one by one finds a type that holds all
        return column.take(rows)

    def _require_one_layout(self, column: Arrays) -> None:
        def describe(row: int) -> str:
            shape, dtype = column.layouts[row]
            return f"{np.dtype(dtype)} {tuple(shape)} for {self.name_of(int(self.block.ids[row]))}"

        first = self.rows[0]
        for row in self.rows:
            if column.layouts[row] != column.layouts[first]:
                raise ConfigError(
                    f"unequal shapes or types in one batch: {self.field!r} is {describe(first)}, "
                    f"but {describe(row)}. Let the recipe resize or crop to one size, or use "
                    "batch_size=1"
                )
