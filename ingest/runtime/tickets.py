"""A ticket tells a worker which samples to make: where they lie, and their augmentation keys."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from actors import blocks, memory, pieces
from actors.worker import Worker
from ingest.order.stream import Stream
from ingest.sources.catalog import Catalog, Load, Reader, load_now

POSITION = "__position"
_IS_SOUND = "__is_sound"
_SURE = b"sure_rows"


def needing(rows: int, ticket: pa.Table) -> pa.Table:
    """Lets the worker postpone all later rows, if the block grows too large."""
    return ticket.replace_schema_metadata({_SURE: str(rows)})


class SoundSamples:
    """The samples that a rank has got from a batch back end, whose JPEGs need no second check.

    A bad sample never joins them, so it is found again in each epoch.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._bits: np.ndarray | None = None

    def add(self, ids: np.ndarray) -> None:
        if self._bits is None:
            self._bits = np.zeros(self._count // 8 + 1, np.uint8)
        np.bitwise_or.at(self._bits, ids // 8, (1 << ids % 8).astype(np.uint8))

    def marked_in(self, ticket: pa.Table) -> pa.Table:
        if self._bits is None:
            return ticket
        ids = ticket["index"].to_numpy()
        return ticket.append_column(_IS_SOUND, [self._bits[ids // 8] >> ids % 8 & 1])


@dataclass(frozen=True)
class TicketWriter:
    catalog: Catalog
    stream: Stream

    def __call__(self, positions: np.ndarray, load: Load = load_now) -> pa.Table:
        ids, keys = self.stream.at(positions)
        located = self.catalog.locate_for(ids, keys, load).append_column(POSITION, [positions])
        return located.append_column("index", [ids]).append_column(blocks.KEY, [keys])


@dataclass(frozen=True)
class Maker:
    """From a ticket to its decoded block, in one call or as two stages."""

    read: Reader
    decode: Worker

    @classmethod
    def of(cls, catalog: Catalog, worker: Worker) -> "Maker":
        return cls(catalog.reader_for(worker.draw), worker)

    def __call__(self, ticket: pa.Table) -> pa.Table:
        def make(rows: slice) -> pa.Table:
            if allowance.is_spent:
                return pieces.postponed(ticket[rows])
            return self.decode(self.read(ticket[rows]))

        with memory.Allowance(float((ticket.schema.metadata or {}).get(_SURE, "inf"))) as allowance:
            return pieces.joined([*memory.in_pieces(len(ticket), make)])

    def prepare(self, ticket: pa.Table) -> pa.Table:
        """Reads and draws, so that `decode` has next to no Python left to run."""
        marks = ticket[_IS_SOUND] if _IS_SOUND in ticket.column_names else []
        return self.decode.plan(self.read(ticket), {*np.flatnonzero(marks).tolist()})
