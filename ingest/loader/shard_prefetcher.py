"""Writes the tickets of a source of chunks, whose bytes travel in the ticket."""

import logging
import math
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ingest.loader.shard_buffer import ShardBuffer
from ingest.order.batcher import Batcher
from ingest.order.state import Place
from ingest.pipeline.tickets import TicketWriter
from ingest.sources.catalog import Chunk

_STRETCHES_AHEAD = 16
_MOST_ROWS_AHEAD = 1 << 20
_UNSHUFFLED_CHUNKS_AHEAD = 6
_ROWS_TO_JUDGE = 512
_log = logging.getLogger("ingest")


class _Stretch(NamedTuple):
    """Some steps, and the chunks that this rank needs for them, in the order of first need."""

    start: Place
    end: Place
    chunks: list[Chunk]


class ShardPrefetcher:
    """Looks one window ahead in this rank's order, so that no chunk is late or read twice."""

    def __init__(self, write: TicketWriter, batcher: Batcher) -> None:
        self._write, self._batcher = write, batcher
        catalog = write.catalog
        limit = catalog.setup.shuffle_memory
        fits = catalog.chunk_bytes <= limit
        if batcher.stream.shuffle:
            rows = catalog.order.window_rows
            if not fits:
                _warn_of_rereading(catalog.order.period, batcher.world_size)
        else:
            rows = _UNSHUFFLED_CHUNKS_AHEAD * len(catalog) // max(1, len(catalog.chunks))
            if not fits:
                _warn_of_jumps(catalog.chunk_of(np.arange(min(len(catalog), _ROWS_TO_JUDGE))))
        # The user's choice of lanes counts for more than the budget.
        if catalog.chunks and (lanes := catalog.setup.lanes):
            own = lanes // math.gcd(lanes, batcher.world_size)
            limit = max(limit, 4 * own * max(chunk.size for chunk in catalog.chunks))
        rows = min(rows, _MOST_ROWS_AHEAD * batcher.world_size)
        self._stretch_steps = math.ceil(rows / _STRETCHES_AHEAD / batcher.global_batch)
        self._horizon = rows
        self._ahead: deque[_Stretch] = deque()
        self._buffer = ShardBuffer(limit, keep_all=fits, spills=catalog.setup.spills)
        self._judged: list[np.ndarray] | None = [] if batcher.stream.shuffle else None

    def ticket(self, place: Place, ids: np.ndarray, keys: np.ndarray) -> pa.Table:
        """Writes the ticket whose first step is at `place`. It waits for the chunks."""
        if not self._write.catalog.chunks:
            return self._write(ids, keys)
        needed = self._chunks_of(ids)
        if len(needed) > 1 and sum(chunk.size for chunk in needed) > self._buffer.limit:
            return self._scattered(ids, keys)
        return self._from(needed, self._later_chunks(place), ids, keys)

    def ticket_for(self, places: Iterable[Place], ids: np.ndarray, keys: np.ndarray) -> pa.Table:
        """Writes the ticket of these steps."""
        return self.ticket(next(iter(places)), ids, keys)

    def close(self) -> None:
        self._buffer.close()

    def observe(self, ids: np.ndarray, labels: object) -> None:
        """Warns once if the first labels show that chunks are sorted by class."""
        if self._judged is None or not isinstance(labels, np.ndarray) or labels.dtype != np.int64:
            return
        catalog = self._write.catalog
        self._judged.append(np.stack([catalog.chunk_of(ids), labels]))
        chunks, labels = np.concatenate(self._judged, axis=1)[:, :_ROWS_TO_JUDGE]
        if len(chunks) < _ROWS_TO_JUDGE:
            return
        self._judged = None
        pairs = np.triu(np.ones((len(chunks),) * 2, bool), 1)
        together, alike = chunks == chunks[:, None], labels == labels[:, None]
        inside, across = alike[pairs & together], alike[pairs & ~together]
        if self._horizon >= len(catalog) or min(inside.size, across.size) < 100:
            return
        if inside.mean() > 1.5 * across.mean() + 0.02:
            _log.warning(
                "the shards seem sorted by class and can only be read whole, so a batch holds "
                "fewer classes than after a full shuffle. Raise shuffle_memory=, or run "
                "`ingest pack`, whose output is shuffled in full"
            )

    def _from(
        self, now: list[Chunk], later: Iterable[Chunk], ids: np.ndarray, keys: np.ndarray
    ) -> pa.Table:
        self._buffer.foresee(now, later)
        ticket = self._write(ids, keys, self._buffer.get)
        self._buffer.release_pages(now)
        return ticket

    def _scattered(self, ids: np.ndarray, keys: np.ndarray) -> pa.Table:
        """Writes a ticket whose rows lie in more chunks than fit in memory, one chunk at a time."""
        catalog, held = self._write.catalog, self._buffer.held
        numbers = catalog.chunk_of(ids)
        rows = {
            catalog.chunks[n]: np.flatnonzero(numbers == n) for n in np.unique(numbers) if n >= 0
        }
        turns = [*dict.fromkeys([*(chunk for chunk in held if chunk in rows), *rows])]
        # What fits stays for the next ticket: the chunks just used, since those are at hand.
        parts = [
            self._from(
                [chunk], [*turns[at:], *reversed(turns[:at])], ids[rows[chunk]], keys[rows[chunk]]
            )
            for at, chunk in enumerate(turns)
        ]
        if len(alone := np.flatnonzero(numbers < 0)):
            parts.append(self._write(ids[alone], keys[alone]))
        order = np.concatenate([*map(rows.__getitem__, turns), alone])
        return pa.concat_tables(parts).take(np.argsort(order))

    def _chunks_of(self, ids: np.ndarray) -> list[Chunk]:
        catalog = self._write.catalog
        numbers = catalog.chunk_of(ids)
        return [catalog.chunks[n] for n in dict.fromkeys(numbers.tolist()) if n >= 0]

    def _later_chunks(self, place: Place) -> Iterator[Chunk]:
        ahead = self._ahead
        while ahead and not ahead[0].start.position <= place.position < ahead[0].end.position:
            ahead.popleft()
        while not ahead or ahead[-1].end.position < place.position + self._horizon:
            ahead.append(self._stretch(ahead[-1].end if ahead else place))
        return (chunk for stretch in ahead for chunk in stretch.chunks)

    def _stretch(self, start: Place) -> _Stretch:
        places = [start]
        for _ in range(max(1, self._stretch_steps)):
            places.append(self._batcher.after(places[-1]))
        return _Stretch(start, places[-1], self._chunks_of(self._batcher.samples(places[:-1])[0]))


def _warn_of_rereading(lanes: int, ranks: int) -> None:
    if (times := ranks // math.gcd(lanes, ranks)) > 1:
        _log.warning(
            "%d ranks share %d lanes, so each shard is read about %d times an epoch. "
            "Use a rank count that divides the lanes, or open the source with more lanes=",
            ranks,
            lanes,
            times,
        )


def _warn_of_jumps(chunks: np.ndarray) -> None:
    if (np.diff(chunks) < 0).sum() > len(chunks) / 10:
        _log.warning(
            "the samples jump among more shards than fit in shuffle_memory=, so shards are read "
            "again and again. Sort the ids given to select, or run `ingest pack`"
        )
