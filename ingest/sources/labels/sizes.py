"""The sizes that a table states for its images. They are only trusted after a spot check."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa

from ingest.sources.labels import columns


def size_columns(names: Collection[str]) -> list[str]:
    """Returns the names of the height and the width, or nothing."""
    found = [columns.match([side, f"image_{side}"], names) for side in ("height", "width")]
    return [*filter(None, found)] if all(found) else []


def sizes_in(heights: pa.Array, widths: pa.Array) -> np.ndarray | None:
    """Returns a row for each image, or None unless all cells are whole numbers."""
    try:
        sides = [column.cast(pa.float64()).cast(pa.int32()) for column in (heights, widths)]
    except pa.ArrowException:
        return None
    return np.column_stack([column.fill_null(0) for column in sides])
