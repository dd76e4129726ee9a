"""TFDS's split syntax: `train[:10%]+validation[2shard:]`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise

from ingest.errors import ConfigError
from ingest.sources.split_names import find_split, refuse_splits

_BOUND = r"(-?\d[\d_]*(?:\.\d+)?)(%|shard)?"
_TERM = re.compile(rf"([\w-]+)(?:\[(?:(-?\d+)shard|(?:{_BOUND})?:(?:{_BOUND})?)\])?")

ShardRows = tuple[str, int, range]
"""A split, one of its shards, and rows of that shard."""


def parse_slices(
    text: str | None, lengths: Mapping[str, Sequence[int]], where: str
) -> list[ShardRows]:
    if text is None and len(lengths) != 1:
        refuse_splits(lengths, where)
    pieces: list[ShardRows] = []
    for term in (text or "all").replace(" ", "").split("+"):
        if (match := _TERM.fullmatch(term)) is None:
            raise ConfigError(f"{term!r} is no split; write train, train[:100] or train[10%:20%]")
        name, *bounds = match.groups()
        if name == "all" and term != name:
            raise ConfigError("the split 'all' cannot be sliced")
        for split in sorted(lengths) if name == "all" else [find_split(name, lengths, where)]:
            edges = [0, *accumulate(lengths[split])]
            pieces += _pieces(split, edges, *_rows(term, edges, *bounds))
    if not pieces:
        raise ConfigError(f"{where}: the split {text!r} has no samples")
    return pieces


def _rows(term: str, edges: list[int], shard: str | None, *bounds: str | None) -> tuple[int, int]:
    if shard is not None:
        if not -len(edges) < int(shard) < len(edges) - 1:
            raise ConfigError(f"{term} is out of range: the split has {len(edges) - 1} shards")
        return edges[:-1][int(shard)], edges[1:][int(shard)]
    start, start_unit, stop, stop_unit = bounds
    if start and stop and start_unit != stop_unit:
        raise ConfigError(f"{term} mixes units")
    return _row(term, edges, start, start_unit, 0), _row(term, edges, stop, stop_unit, edges[-1])


def _row(term: str, edges: list[int], bound: str | None, unit: str | None, default: int) -> int:
    if bound is None:
        return default
    total, value = edges[-1], float(bound.replace("_", ""))
    limit = {"%": 100, "shard": len(edges) - 1, None: total}[unit]
    if abs(value) > limit or (unit != "%" and not value.is_integer()):
        raise ConfigError(f"{term} is out of range: the split ends at {limit}{unit or ''}")
    if unit == "shard":
        return edges[int(value) + limit if value < 0 else int(value)]
    row = round(value * total / 100) if unit else int(value)
    return row + total if row < 0 else row


def _pieces(split: str, edges: list[int], start: int, stop: int) -> Iterator[ShardRows]:
    for shard, (first, end) in enumerate(pairwise(edges)):
        if rows := range(max(start, first) - first, min(stop, end) - first):
            yield split, shard, rows
