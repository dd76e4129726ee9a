"""What a sample is labelled with: a class id, or numbers."""

from typing import Any

import numpy as np

from actors.kinds.base import ArrayLibrary, FieldRows, Kind, Settings

FILLER_CLASS = -100


class Label(Kind):
    """A sample's class id, or its numbers."""

    name = "label"

    def collate(self, rows: FieldRows) -> Any:
        values = super().collate(rows)
        # An unsigned type has no room for the filler's class.
        return values.astype(np.int64) if values.dtype.kind == "u" and values.ndim == 1 else values

    def pad(self, values: Any, missing: int) -> Any:
        if values.dtype.kind != "i":
            return super().pad(values, missing)
        fillers = np.full((missing, *values.shape[1:]), FILLER_CLASS, values.dtype)
        return np.concatenate([values, fillers])

    def finish(self, values: Any, real: int, settings: Settings, library: ArrayLibrary) -> Any:
        return settings.one_hot(values) if settings.one_hot and _are_ids(values) else values


def _are_ids(values: np.ndarray) -> bool:
    return values.ndim == 1 and values.dtype.kind == "i"
