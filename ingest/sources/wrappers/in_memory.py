"""Keeps the encoded samples that a rank has read, so that later epochs touch no storage."""

import threading

import numpy as np
import pyarrow as pa

from actors import blocks
from actors.blocks.failures import Unreadable
from actors.operations import Draw
from ingest.sources.catalog import Catalog, Load, Reader, load_now
from ingest.sources.wrappers.selection import Selection


class InMemory(Selection):
    """Keeps encoded samples in memory.

    Like a source of chunks, it puts their bytes into the ticket.
    """

    def __init__(self, parent: Catalog) -> None:
        super().__init__(parent, np.arange(len(parent)))
        self.order, self.chunk_bytes, self.waits = parent.order, parent.chunk_bytes, False
        self._blocks: list[pa.RecordBatch] = []
        self._places = np.full((len(parent), 2), -1)
        """Each sample's block and row."""
        self._lock = threading.Lock()

    @property
    def is_staged(self) -> bool:
        return True

    def neighbours(self, ids: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        return self._parent.neighbours(ids, numbers)

    def chunk_of(self, ids: np.ndarray) -> np.ndarray:
        return np.where(self._places[ids, 0] < 0, self._parent.chunk_of(ids), -1)

    def locate(self, ids: np.ndarray, load: Load = load_now) -> pa.Table:
        with self._lock:
            return self._gather(ids, load)

    def _gather(self, ids: np.ndarray, load: Load) -> pa.Table:
        missing = np.unique(ids[self._places[ids, 0] < 0])
        lost = missing[:0]
        if missing.size or not self._blocks:
            read = self._parent.reader()(self._parent.locate(missing, load))
            # A copy of the right size: the reader's memory has room to spare.
            columns = [pa.concat_arrays(c.chunks or [pa.array([], c.type)]) for c in read.columns]
            self._blocks.append(pa.record_batch(columns, schema=read.schema))
            self._places[missing, 0] = len(self._blocks) - 1
            self._places[missing, 1] = np.arange(len(missing))
            kinds = [failure and failure["kind"] for failure in read[blocks.FAILURE].to_pylist()]
            lost = missing[[kind == Unreadable.kind for kind in kinds]] if kinds else lost
        rows = [self._blocks[block].slice(row, 1) for block, row in self._places[ids].tolist()]
        self._places[lost] = -1
        return pa.table(pa.concat_batches(rows or [self._blocks[0].slice(0, 0)]))

    def reader(self) -> Reader:
        return _already_read

    def reader_for(self, draw: Draw) -> Reader:
        return _already_read


def _already_read(ticket: pa.Table) -> pa.Table:
    return ticket
