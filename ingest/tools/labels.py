"""Reads which classes each sample has, without decoding its image."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import ingest
from actors import blocks
from actors.blocks.failures import BadSample
from actors.codecs.label_maps import decode_label_map
from actors.kinds.schema import LABEL
from ingest.sources.scan import stored_labels, survey


def label_values(source: ingest.Source) -> np.ndarray | None:
    """Returns each sample's class id or its row of tags, or None if the labels are neither.

    Args:
        source: The samples.
    """
    if LABEL not in source.schema or source.schema.has_label_maps:
        return None
    if (ids := source.labels) is not None:
        return ids
    if (rows := source.catalog.listed_labels()) is None:
        found = stored_labels(source.catalog, "reading labels")
        is_read = np.asarray(found[blocks.FAILURE].is_null())
        # The loader will name a bad sample. Until then it has the label of a good one.
        stand_ins = np.where(is_read, np.arange(len(source)), is_read.argmax())
        rows = np.asarray(blocks.values_of(blocks.whole(found[LABEL].take(stand_ins))))
    return rows if rows.ndim == 2 else None


def class_occurrences(source: ingest.Source) -> tuple[np.ndarray, ...]:
    """Lists the classes that each sample has. A label map has each of its values.

    Args:
        source: The samples.

    Returns:
        Sample ids and classes, with an entry for each class of each sample.
    """
    if source.schema.has_label_maps:
        found = survey(source.catalog.without_images(), "reading label maps", "values", _map_values)
        lists = blocks.whole(found["values"])
        return pc.list_parent_indices(lists).to_numpy(), lists.flatten().to_numpy()
    if (values := label_values(source)) is None:
        return np.empty(0, int), np.empty(0, int)
    if values.ndim == 2:
        return np.nonzero(values)
    return np.flatnonzero(values >= 0), values[values >= 0]


def _map_values(block: pa.Table) -> pa.Table:
    maps = blocks.cells_of(block, LABEL)
    values = [np.empty(0, int)] * len(block)
    for row in np.flatnonzero(block[blocks.FAILURE].is_null()).tolist():
        with suppress(BadSample):  # the loader will name it
            pixels = maps(row).value
            if not isinstance(pixels, np.ndarray):
                pixels = decode_label_map(pixels, exif=True)
            values[row] = pc.unique(pixels.ravel()).to_numpy().astype(int)
    return pa.table({"values": pa.array(values, pa.list_(pa.int64()))})
