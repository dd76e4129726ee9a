"""A column with several texts in each row, of which a sample gets one."""

import numpy as np
import pyarrow as pa

from actors import blocks

TEXTS = pa.large_list(pa.large_string())
CHOICES = pa.struct([("__choices", TEXTS)])


def column_of(texts: pa.Array) -> pa.Array:
    """Makes a `CHOICES` column of a list of texts, or of one text, for each row."""
    if not texts.type.num_fields:
        texts = pa.LargeListArray.from_arrays(np.arange(len(texts) + 1), texts)
    return pa.StructArray.from_arrays([texts.cast(TEXTS)], fields=[*CHOICES])


def drawn(column: pa.Array, keys: np.ndarray) -> pa.Array:
    """Returns the text that each row's key chooses. The key 0 gives the first.

    No transform uses the key as it is, so this choice changes no other draw.
    """
    lists = column.field(0)
    offsets = lists.offsets.to_numpy()
    counts = np.diff(offsets)
    picks = keys.astype(np.uint64) % counts.clip(1).astype(np.uint64)
    return lists.values.take(pa.array(offsets[:-1] + picks.astype(np.int64), mask=counts == 0))


def settled(encoded: pa.Table) -> pa.Table:
    """Returns the block with one text in the place of each row's choices."""
    for at, field in enumerate(encoded.schema):
        if field.type == CHOICES:
            texts = drawn(blocks.whole(encoded[at]), encoded[blocks.KEY].to_numpy())
            encoded = encoded.set_column(at, field.name, texts)
    return encoded
