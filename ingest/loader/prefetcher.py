"""Keeps a few tickets open ahead of the step that the rank asks for."""

import copy
import time
from concurrent.futures import Future

import numpy as np
import pyarrow as pa

from actors import blocks
from actors.blocks.failures import Postponed
from actors.worker import pieces
from ingest.errors import error_for
from ingest.loader.finishing_ahead import FinishingAhead
from ingest.loader.shard_prefetcher import ShardPrefetcher
from ingest.loader.waiting_rows import WaitingRows
from ingest.order.batcher import Batcher
from ingest.order.bucket_batcher import BucketBatcher
from ingest.order.state import Place
from ingest.pipeline.block import Block, Rows
from ingest.pipeline.collate import RawBatch
from ingest.pipeline.pipeline import Pipeline
from ingest.pipeline.tickets import CheckedSamples, TicketWriter, in_buckets, requiring
from ingest.runtime.executor import Executor
from ingest.runtime.supervisor import Supervisor, Task
from ingest.stats import Times

# Large blocks spread the cost of a task; small ones come sooner after a seek.
_BLOCK_SECONDS = 0.5
_BLOCK_ROWS = 2048
_FIRST_BLOCK_ROWS = 32


class Prefetcher:
    """Keeps tickets open ahead of the rank, also across epochs. A seek cancels the open ones."""

    def __init__(
        self, supervisor: Supervisor, pipeline: Pipeline, write: TicketWriter, batcher: Batcher
    ) -> None:
        self._supervisor, self._pipeline = supervisor, pipeline
        self._write, self.batcher = write, batcher
        self._shards: ShardPrefetcher | None = None
        if write.catalog.chunks and isinstance(batcher, BucketBatcher):
            self._shards = WaitingRows(write, batcher)
        elif write.catalog.is_staged:
            self._shards = ShardPrefetcher(write, batcher)
        self._examples: dict[int | None, RawBatch] = {}
        self.tasks: dict[Task, dict[Place, range]] = {}
        """The open tasks in order, each with the rows that its block has for each step."""
        self._block: Block | None = None
        """The first task's block, once it has been taken."""
        self.finishing = FinishingAhead()
        self._checked = CheckedSamples(len(write.catalog))
        self._next = self._expected = Place(0, 0, 0)
        self._rows_since_seek = 0
        self._row_bytes = self._row_seconds = 0.0
        self._first_rows = 1 if write.catalog.schema.lead.is_large else _FIRST_BLOCK_ROWS

    @property
    def executor(self) -> Executor:
        return self._supervisor.executor

    def rows(self, place: Place) -> tuple[Rows, Times]:
        """Waits for this step's rows, and returns them with the time that they took."""
        # A block may have been cut short at a culprit, which a seek would jump over.
        starts_anew = place != self._expected and bool(self._supervisor.culprits)
        self._expected = self.batcher.after(place)
        for task, steps in [*self.tasks.items()]:
            if place in steps and not starts_anew:
                break
            self._cancel(task)
            self._block = None
        if not self.tasks and place != self._next:
            self._next, self._rows_since_seek = place, 0
        self._top_up()
        task, steps = next(iter(self.tasks.items()))
        staging = workers = 0.0
        if (block := self._block) is None:
            started = time.perf_counter()
            fetching = self.executor.fetch_seconds
            self._supervisor.wait_for_ticket(task)
            staging = time.perf_counter() - started
            block = self._block = self._take(task)
            fetching = max(0, self.executor.fetch_seconds - fetching)
            workers = time.perf_counter() - started - staging - fetching
            if self._shards and not block.failures:
                self._shards.observe(block.ids, block.columns.get("label"))
            if block.on_host is not None:
                self._checked.add(np.delete(block.ids, [*block.failures]))
            made = self._drop_postponed(steps, block)
            self._row_bytes, self._row_seconds = block.size / made, block.seconds / made
            if place not in steps:
                return self.rows(place)
            self._top_up()
        share = len(steps[place]) / len(block.ids)
        read, decode = share * block.read_seconds, share * (block.seconds - block.read_seconds)
        return Rows(block, steps[place]), Times(0, staging, workers, 0, read, decode)

    def rows_if_ready(self, place: Place) -> Rows | None:
        """Returns the rows of the step after the latest, if they are made and all good."""
        task = next((task for task, steps in self.tasks.items() if place in steps), None)
        handle = task and task.handle
        is_made = isinstance(handle, Future) and handle.done() and not handle.exception()
        if not is_made or self._supervisor.culprits or self.executor.plan.threads:
            return None
        rows, _ = self.rows(place)
        self._expected = place
        return rows if rows.span and not rows.block.failures else None

    def example(self, bucket: int | None = None) -> RawBatch:
        """Returns the stream's first good sample, which gives its shapes to a batch that has none.

        If all are bad, a black image stands in.
        """
        if bucket not in self._examples:
            self._examples[bucket] = self._make_example(bucket)
        return self._examples[bucket]

    def _make_example(self, bucket: int | None) -> RawBatch:
        catalog, start = self._write.catalog, 0
        while start < len(catalog):
            # The first sample is nearly always good, so the tries start small.
            count = min(start + 1, self._first_rows, len(catalog) - start)
            ticket = self._write(*self.batcher.stream.at(np.arange(start, start + count)))
            ticket = in_buckets([bucket], [count], ticket)
            block = self._take(self._supervisor.submit(ticket))
            if run := next(block.uniform_runs(), None):
                # A copy does not keep the block alive.
                return copy.deepcopy(self._pipeline.collate(Rows(block, run[:1]), 1, catalog.name))
            start += count
        if not self._supervisor.culprits:  # what has killed a worker must not run in this process
            stand_in = self._pipeline.stand_in(ticket[:1])
            if not stand_in.failures:
                return self._pipeline.collate(Rows(stand_in, range(1)), 1, catalog.name)
        name = catalog.name(int(block.ids[0]))
        raise error_for(block.failures[0], name, "No other sample of the source is good either")

    def close(self) -> None:
        self.tasks, self._block = {}, None
        self.finishing.close()
        if self._shards:
            self._shards.close()
        self._supervisor.close()

    def _take(self, task: Task) -> Block:
        """Returns the task's block, with a failed row for each culprit."""
        result, culprits, ticket = self._supervisor.take(task)
        block: Block = result or self._pipeline.open(pieces.postponed(ticket))
        if culprits:
            block.ids, block.keys = (ticket[n].to_numpy().copy() for n in ("index", blocks.KEY))
            for row, (sample, failure) in culprits.items():
                block.ids[row], block.failures[row] = sample, failure
            block.failures = dict(sorted(block.failures.items()))
        return block

    def _drop_postponed(self, steps: dict[Place, range], block: Block) -> int:
        """Returns how many rows were made. The first step that lacks some is then sought anew."""
        late = (row for row, why in block.failures.items() if why["kind"] == Postponed.kind)
        made = min(late, default=len(block.ids))
        if rest := [place for place, span in steps.items() if span.stop > made]:
            for place in rest:
                del steps[place]
            for task in [*self.tasks][1:]:
                self._cancel(task)
            self._next, self._rows_since_seek = rest[0], 0
        return made

    def _cancel(self, task: Task) -> None:
        self.tasks.pop(task, None)
        self._supervisor.cancel(task)

    def _top_up(self) -> None:
        plan = self.executor.plan
        # Until a block has shown how large rows are, only the cores are kept busy.
        most = plan.open_tickets if self._row_bytes else max(2, plan.open_tickets // 2 - 1)
        while len(self.tasks) < most:
            open_rows = sum(len(span) for steps in self.tasks.values() for span in steps.values())
            if len(self.tasks) >= 2 and open_rows * self._row_bytes >= plan.open_bytes:
                break
            self._issue()

    def _issue(self) -> None:
        batcher, first, rows = self.batcher, self._next, 0
        steps: dict[Place, range] = {}
        wanted = max(1, self._block_rows() // batcher.most_rows)
        for _ in range(min(wanted, batcher.steps_in(first.epoch))):
            steps[self._next] = range(rows, rows := rows + len(batcher.share(self._next)))
            self._next = batcher.after(self._next)
        self._rows_since_seek += rows
        # Ray Data holds an empty block back, so a rank with no sample asks for an unused one.
        ids, keys = (
            batcher.samples(steps) if rows else batcher.stream.at(np.array([first.position]))
        )
        shards, write, checked = self._shards, self._write, self._checked
        places = [*steps]
        counts = [*map(len, steps.values())] if rows else [1]
        required = max(1, counts[0])
        buckets = [*map(batcher.bucket, places[: len(counts)])]

        def ticket() -> pa.Table:
            written = shards.ticket_for(places, ids, keys) if shards else write(ids, keys)
            return requiring(required, in_buckets(buckets, counts, checked.marked_in(written)))

        if shards:
            self.tasks[self._supervisor.submit_later(ticket, int(ids[0]))] = steps
        else:
            self.tasks[self._supervisor.submit(ticket())] = steps

    def _block_rows(self) -> int:
        if not self.executor.works_ahead:
            return 1
        if not self._row_bytes:
            return self._first_rows
        plan = self.executor.plan
        by_bytes = min(plan.block_bytes, plan.open_bytes / plan.open_tickets) / self._row_bytes
        by_time = _BLOCK_SECONDS / max(self._row_seconds, 1e-6)
        ramp = max(self._first_rows, 4 * self._rows_since_seek // plan.open_tickets)
        return int(min(by_bytes, by_time, ramp, _BLOCK_ROWS))
