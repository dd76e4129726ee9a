"""Joins the decoded pieces of a block, and stands in for the rows that were postponed."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from actors import blocks
from actors.blocks.failures import Postponed

LATER = blocks.describe(Postponed("its block was full"))


def postponed(ticket: pa.Table) -> pa.Table:
    failures = {blocks.FAILURE: blocks.failure_column([LATER] * len(ticket))}
    own = {name: ticket[name] for name in ("index", blocks.KEY)}
    return pa.table(own | failures | blocks.timings(ticket, 0))


def joined(pieces: Sequence[pa.Table]) -> pa.Table:
    """Joins decoded pieces into one block.

    A piece without a good row lacks some fields, and a `Map` may have changed a type.
    """
    if len(pieces) == 1:
        return pieces[0]
    good = [piece for piece in pieces if piece[blocks.FAILURE].null_count] or pieces[:1]
    fields: dict[str, pa.Field] = {}
    examples = {}
    for piece in good:
        for field in piece.schema:
            if field.name not in fields or field.type in (blocks.ARRAYS, pa.large_string()):
                fields[field.name], examples[field.name] = field, piece[field.name]

    def column(piece: pa.Table, field: pa.Field) -> pa.Array:
        own = blocks.whole(piece[field.name]) if field.name in piece.column_names else None
        if own is not None and own.type == field.type:
            return own
        if own is not None and piece[blocks.FAILURE].null_count:
            values = blocks.values_of(own)
            return blocks.column_of([values[row] for row in range(len(own))], field.type)
        if field.type == blocks.ARRAYS:
            return blocks.column_of([None] * len(piece), field.type)
        return blocks.whole(examples[field.name].take(np.zeros(len(piece), int)))

    return pa.table(
        {n: pa.concat_arrays([column(p, f) for p in pieces]) for n, f in fields.items()}
    )
