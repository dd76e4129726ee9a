"""What all formats do with captions: their columns, and when they are read."""

import logging
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actors.blocks import choices
from ingest.sources.request import Request

_log = logging.getLogger("ingest")


def may_hold(kind: pa.DataType) -> bool:
    """Whether a column of this type has a text, or a list of texts, in each row."""
    kind = getattr(kind, "value_type", kind)
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def column_of(texts: pa.Array) -> pa.Array:
    """Returns a text or a list of texts for each row, as an encoded block holds them."""
    return choices.column_of(texts) if texts.type.num_fields else texts.cast(pa.large_string())


def from_cells(cells: pa.Array | list[Any]) -> pa.Array:
    """Returns cells as texts or lists of texts. It raises `ValueError` for others."""
    if not isinstance(cells, list):
        return cells
    try:
        lists = ([cell] if isinstance(cell, str) else cell for cell in cells)
        return pa.array(lists, choices.TEXTS)
    except (pa.ArrowException, TypeError) as error:
        raise ValueError(error) from None


def present(texts: pa.Array) -> np.ndarray:
    """Returns which rows have a caption. An empty text is one, and a list with a null is none."""
    if not texts.type.num_fields:
        return np.asarray(texts.is_valid())
    has = np.array(pc.list_value_length(texts).fill_null(0)) > 0
    has[np.asarray(pc.list_parent_indices(texts))[np.asarray(texts.flatten().is_null())]] = False
    return has


def are_read(request: Request, where: str, has: np.ndarray, is_labelled: bool) -> bool:
    """Whether the samples get the captions that the rows marked in `has` have.

    If some lack one, the data opens whole and without captions where the user's arguments say what
    to read, and where a few texts are notes on labelled samples.
    """
    if request.caption or has.all():
        return True
    is_chosen = request.format or request.classes or request.columns or request.label is not None
    is_meant_otherwise = bool(is_chosen or (is_labelled and has.mean() < 0.5))
    if has.any() and is_meant_otherwise:
        _log.warning(
            "%s: only %d of %d samples have a caption, so captions are not read. For those "
            "samples alone, pass caption=True and allow_incomplete=True",
            *(where, has.sum(), len(has)),
        )
    return bool(has.any()) and not is_meant_otherwise
