"""A field of any kind whose rows differ in shape, so that a batch holds them as a list."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from actors.kinds.base import ArrayLibrary, FieldRows, Kind, Settings


@dataclass(frozen=True)
class Ragged(Kind):
    """Collates and finishes each row by the `inner` kind, as a batch of one."""

    inner: Kind

    def collate(self, rows: FieldRows) -> Any:
        return [self.inner.collate(row) for row in rows.split()]

    def pad(self, values: Any, missing: int) -> Any:
        return values + [self.inner.pad(values[0], 1)[1:]] * missing

    def finish(self, values: Any, real: int, settings: Settings, library: ArrayLibrary) -> Any:
        batches = [
            self.inner.finish(one, int(row < real), settings, library)
            for row, one in enumerate(values)
        ]
        return None if batches[0] is None else _as_arrays([batch[0] for batch in batches])


def _as_arrays(values: list[Any]) -> list[Any]:
    """Turns lists of numbers, such as tokens, into arrays. A filler row gets an empty one."""
    lists = [value for value in values if isinstance(value, list)]
    numbers = [number for value in lists for number in value]
    if not lists or not all(isinstance(number, int | float) for number in numbers):
        return [np.array(value) if isinstance(value, np.number) else value for value in values]
    dtype = np.asarray(numbers or [0]).dtype
    return [np.array(value or [], dtype) for value in values]
