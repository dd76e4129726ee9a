"""Batches in which some fields are lists, with one array for each row."""

import copy
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from actors.kinds.any_size import PIXEL_MASK
from actors.kinds.objects import MASKS
from actors.schema import IMAGE, LABEL
from ingest.batches.assembly import RawBatch, Rows, assemble, blank
from ingest.batches.finishing import Finisher
from ingest.errors import ConfigError

EVERY_FIELD = frozenset({"*"})


@dataclass
class RaggedBatch(RawBatch):
    singles: list[RawBatch]
    """For each row, its ragged fields as a batch of one."""


def fields_asked_for(ragged: Any, collate: Any, mixes: bool) -> Collection[str]:
    names = (ragged,) if isinstance(ragged, str) else ragged
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"ragged must be a list of the fields' names, not {ragged!r:.80}")
    if collate is not None and not callable(collate):
        raise ConfigError(f"collate must be a function of a list of rows, not {collate!r:.80}")
    if mixes and {IMAGE, LABEL} & {*names}:
        raise ConfigError("a recipe that mixes samples needs images and labels that are not ragged")
    return EVERY_FIELD if collate and not mixes else frozenset(names)


def assemble_ragged(
    rows: Rows, size: int, name_of: Callable[[int], str], ragged: Collection[str]
) -> RaggedBatch:
    good, names = rows.good(), _chosen(ragged, rows.block.kinds)
    apart, stacked = copy.copy(rows.block), copy.copy(rows.block)
    apart.kinds, stacked.kinds = _divided(rows.block.kinds, names)
    copies = (good[0] if row in apart.failures else row for row in rows.span)
    singles = [assemble(Rows(apart, range(row, row + 1)), 1, name_of) for row in copies]
    for single, row in zip(singles, rows.span, strict=True):
        if row in apart.failures:
            single.index[0] = -1
    singles += [blank(singles[0], 1) for _ in range(size - len(singles))]
    return RaggedBatch(**vars(assemble(Rows(stacked, rows.span), size, name_of)), singles=singles)


def blank_ragged(example: RawBatch, size: int, ragged: Collection[str]) -> RaggedBatch:
    apart, stacked = (
        replace(example, fields={name: example.fields[name] for name in kinds}, kinds=kinds)
        for kinds in _divided(example.kinds, _chosen(ragged, example.kinds))
    )
    return RaggedBatch(**vars(blank(stacked, size)), singles=[blank(apart, 1)] * size)


class RaggedFinisher(Finisher):
    def __call__(self, raw: RawBatch, *, mixes: bool = True) -> dict[str, Any]:
        assert isinstance(raw, RaggedBatch)
        with_steps = Finisher(self.settings, self.steps, self.library)
        without = replace(with_steps, steps=())
        finish, finish_one = (with_steps, without) if IMAGE in raw.kinds else (without, with_steps)
        batch, singles = finish(raw, mixes=mixes), [*map(finish_one, raw.singles)]
        names = [name for name in singles[0] if name not in batch]
        return {name: _arrays([one[name][0] for one in singles]) for name in names} | batch


def rows_of(batch: dict[str, Any]) -> list[dict[str, Any]]:
    return [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]


def _chosen(ragged: Collection[str], fields: Collection[str]) -> Collection[str]:
    if ragged == EVERY_FIELD:
        return fields
    if unknown := sorted({*ragged} - {*fields}):
        raise ConfigError(f"ragged names {unknown[0]!r}, but the fields are {', '.join(fields)}")
    if IMAGE in ragged and PIXEL_MASK in fields:  # these would be padded along with it
        return {*ragged, PIXEL_MASK, MASKS}
    return ragged


def _divided(kinds: Any, names: Collection[str]) -> tuple[Any, Any]:
    inside = {name: kind for name, kind in kinds.items() if name in names}
    return inside, {name: kind for name, kind in kinds.items() if name not in names}


def _arrays(values: list[Any]) -> list[Any]:
    """Tables hold tokens and the like as lists of numbers. A filler has none."""
    lists = [value for value in values if isinstance(value, list)]
    numbers = [number for value in lists for number in value]
    if not lists or not all(isinstance(number, int | float) for number in numbers):
        return [np.array(value) if isinstance(value, np.number) else value for value in values]
    dtype = np.asarray(numbers or [0]).dtype
    return [np.array(value or [], dtype) for value in values]
