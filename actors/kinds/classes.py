"""What a sample is labelled with: a class id, or numbers."""

from typing import Any

import numpy as np

from actors.kinds.base import Kind, Library, Settings

FILLER_CLASS = -100


class Label(Kind):
    name = "label"

    def pad(self, values: Any, missing: int) -> Any:
        if not _are_ids(values):
            return super().pad(values, missing)
        return np.concatenate([values, np.full(missing, FILLER_CLASS, values.dtype)])

    def finish(self, values: Any, real: int, settings: Settings, library: Library) -> Any:
        return settings.one_hot(values) if settings.one_hot and _are_ids(values) else values


def _are_ids(values: np.ndarray) -> bool:
    return values.ndim == 1 and values.dtype.kind == "i"
