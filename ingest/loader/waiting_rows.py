"""Writes the tickets of a source of chunks whose steps come from buckets."""

import logging
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from ingest.loader.shard_prefetcher import ShardPrefetcher
from ingest.order.batcher import EndlessBatcher
from ingest.order.bucket_batcher import BucketBatcher
from ingest.order.state import Place
from ingest.pipeline.tickets import TicketWriter

_log = logging.getLogger("ingest")


class WaitingRows(ShardPrefetcher):
    """Reads in the stream's order, and keeps each row until its bucket has filled a step.

    Otherwise a rare bucket's step would load the chunks of many earlier windows again. At most one
    batch of each bucket waits.
    """

    def __init__(self, write: TicketWriter, batcher: BucketBatcher) -> None:
        super().__init__(write, EndlessBatcher(batcher.stream, batcher.global_batch))
        self._buckets = batcher
        self._rows: dict[int, pa.Table] = {}
        """A ticket for each row that waits, by its position in the stream."""
        catalog = write.catalog
        if batcher.world_size > 1 and catalog.chunk_bytes > catalog.setup.shuffle_memory:
            _log.warning(
                "these shards can only be read whole, so with buckets every rank reads all of "
                "them. After `ingest pack`, a rank reads only its own samples"
            )

    def ticket_for(self, places: Iterable[Place], ids: np.ndarray, keys: np.ndarray) -> pa.Table:
        batcher, places = self._buckets, [*places]
        used = [int(at) for place in places for at in batcher.share(place)]
        waiting = {at for place in places for at in batcher.waiting(place).tolist()}
        rows = {at: row for at, row in self._rows.items() if at in waiting}
        if missing := sorted(waiting - rows.keys()):
            found = batcher.stream.at(np.array(missing))
            table = self.ticket(Place(0, 0, missing[-1]), *found).combine_chunks()
            # A copy, since a slice would keep all the other rows alive.
            rows |= {at: table.take([row]) for row, at in enumerate(missing)}
        self._rows = {at: rows[at] for at in rows.keys() - used}
        if not used:
            return super().ticket_for(places, ids, keys)
        return pa.concat_tables([rows[at] for at in used]).combine_chunks()
