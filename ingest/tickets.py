"""A ticket tells a worker which samples to make: where they lie, and their augmentation keys."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from actors import blocks
from ingest.order.stream import Stream
from ingest.sources import Source
from ingest.sources.base import Load, load_now


@dataclass(frozen=True)
class TicketWriter:
    source: Source
    stream: Stream

    def __call__(self, positions: np.ndarray, load: Load = load_now) -> pa.Table:
        ids, keys = self.stream.at(positions)
        located = self.source._locate(ids, load)
        return located.append_column("index", pa.array(ids)).append_column(
            blocks.KEY, pa.array(keys)
        )
