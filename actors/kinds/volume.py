"""A float32 D,H,W,C volume, of which a reader may have read only the first operation's window."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from actors.blocks import Cell
from actors.kinds.base import Media, RawArray, Settings
from actors.operations import Canvas

NOTES = pa.struct((name, pa.list_(pa.int64())) for name in ("sides", "start", "boxes"))
"""The whole case's sides, the window's start if one was read, and the labels' `boxes`."""


@dataclass(frozen=True)
class Volume(Media):
    name, samples, axes, dimensions, is_large = "volume", "volumes", "D,H,W,C", 3, True

    patch: tuple[int, ...] = ()
    """The patch size that the volumes were prepared for, with two sides or three."""
    channels: int = 0

    def open(self, cell: Cell, settings: Settings) -> tuple[RawArray, Canvas]:
        values = np.asarray(cell.value)
        if cell.notes and cell.notes["start"]:
            return RawArray(values, applied=1), Canvas(*cell.notes["sides"])
        return RawArray(values), Canvas(*values.shape[:3])
