"""One pass over all of a catalog's encoded samples."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import TypeVar

import numpy as np
import pyarrow as pa

from actors import blocks
from actors.blocks.failures import BadSample
from actors.kinds.schema import LABEL
from actors.process import memory
from ingest.errors import error_for
from ingest.sources.catalog import Catalog, Load, load_now
from ingest.storage.cache import key_of

T = TypeVar("T")
Ask = Callable[[pa.Table], pa.Table]
"""A function that gives a row for each row of an encoded block."""

_ROWS = 128
_LARGE_SURVEY = 4096


def scan(catalog: Catalog, title: str, ask: Ask, *, large: bool) -> pa.Table:
    ids = np.arange(len(catalog))
    step = 1 if catalog.schema.lead.is_large else _ROWS
    chunk_of = catalog.chunk_of(ids)
    groups = np.where(chunk_of < 0, -1 - ids // step, chunk_of)
    ids = np.argsort(groups, kind="stable")
    pieces = np.split(ids, np.flatnonzero(np.diff(groups[ids])) + 1)

    def answer(piece: np.ndarray) -> pa.Table:
        load, starts = cache(load_now), range(0, len(piece), step)
        return pa.concat_tables(
            table
            for at in starts
            for table in read_in_pieces(catalog, piece[at : at + step], ask, load)
        )

    def name(piece: np.ndarray) -> str:
        first = catalog.name(int(piece[0]))
        return f"the block that starts with {first}" if len(piece) > 1 else first

    def killed(piece: np.ndarray, failure: blocks.Failure) -> pa.Table:
        if len(piece) > 1:
            return answers(np.array_split(piece, min(len(piece), _ROWS)))
        row = {
            field.name: blocks.column_of([None], field.type) for field in catalog.read([]).schema
        }
        return ask(
            pa.table(row | {"index": piece, blocks.FAILURE: blocks.failure_column([failure])})
        )

    def answers(pieces: list[np.ndarray]) -> pa.Table:
        parallel_map = partial(
            catalog.setup.index_cache.parallel_map, title=title, large=large, decodes=True
        )
        return pa.concat_tables(parallel_map(answer, pieces, name=name, killed=killed))

    return answers(pieces).take(np.argsort(ids))


def read_in_pieces(
    catalog: Catalog, ids: np.ndarray, use: Callable[[pa.Table], T], load: Load = load_now
) -> Iterator[T]:
    """Reads as many samples at a time as fit in memory. Only what `use` returns outlives them."""
    return memory.in_pieces(len(ids), lambda rows: use(catalog.read(ids[rows], load)))


def survey(catalog: Catalog, title: str, question: str | None, ask: Ask) -> pa.Table:
    """Scans once, and keeps the answers under the name `question`, unless that is None."""

    def ask_readable(block: pa.Table) -> pa.Table:
        for sample, failure in zip(block["index"], block[blocks.FAILURE], strict=True):
            if failure.is_valid and failure["kind"].as_py() != BadSample.kind:
                raise error_for(failure.as_py(), catalog.name(sample.as_py()))
        return ask(block)

    make = partial(scan, catalog, title, ask_readable, large=len(catalog) > _LARGE_SURVEY)
    if question is None:
        return make()
    return catalog.setup.index_cache.remembered(key_of(question, catalog.version()), make)


def stored_labels(catalog: Catalog, title: str) -> pa.Table:
    return survey(catalog, title, "labels", lambda block: block.select([LABEL, blocks.FAILURE]))


def class_ids(catalog: Catalog) -> np.ndarray | None:
    """Returns each sample's class id, or -1 if it is bad. It is None if labels are no classes."""
    if LABEL not in catalog.schema or catalog.read([])[LABEL].type != pa.int64():
        return None
    if (listed := catalog.listed_labels()) is not None:
        return listed
    found = stored_labels(catalog, "reading labels")
    return np.where(found[blocks.FAILURE].is_valid(), -1, found[LABEL])
