"""Keeps a few tickets open ahead of the step that the rank asks for."""

import copy
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ingest.batches.assembly import Block, RawBatch, Rows, assemble
from ingest.errors import error_for
from ingest.order.schedule import Place, Schedule
from ingest.runtime.executor import Executor
from ingest.runtime.ranks import Rank
from ingest.runtime.staging import Stager
from ingest.runtime.tickets import TicketWriter
from ingest.stats import Times

# Large blocks spread Ray's cost per task; small ones come sooner after a seek.
_BLOCK_BYTES = 40 << 20
_BLOCK_SECONDS = 0.5
_BLOCK_ROWS = 2048
_FIRST_BLOCK_ROWS = 32


@dataclass
class _Ticket:
    steps: dict[Place, range]
    """The block's rows for each step."""
    rows: int
    order: Future[Any]
    block: Block | None = None


class Prefetcher:
    """Tickets run on across epoch boundaries. A seek abandons the open ones."""

    def __init__(
        self, executor: Executor, write_ticket: TicketWriter, schedule: Schedule, rank: Rank
    ) -> None:
        self.executor, catalog = executor, write_ticket.catalog
        self._stager = Stager(write_ticket, schedule, rank) if catalog.is_staged else None
        self._staging = ThreadPoolExecutor(1, "ingest-staging")
        self._schedule = schedule
        self._rank = rank
        self._write_ticket = write_ticket
        self._tickets: deque[_Ticket] = deque()
        self._next = Place(0, 0, 0)
        self._rows_since_seek = 0
        self._row_bytes = self._row_seconds = 0.0
        self._first_rows = 1 if catalog.schema.lead.is_large else _FIRST_BLOCK_ROWS

    def rows(self, place: Place) -> tuple[Rows, Times]:
        while self._tickets and place not in self._tickets[0].steps:
            order = self._tickets.popleft().order
            if not order.cancel() and order.done() and not order.exception():
                self.executor.cancel(order.result())
        if not self._tickets and place != self._next:
            self._next, self._rows_since_seek = place, 0
        self._top_up()
        ticket = self._tickets[0]
        staging = workers = 0.0
        if ticket.block is None:
            started, fetching = time.perf_counter(), self.executor.fetch_seconds
            order = ticket.order.result()
            staging = time.perf_counter() - started
            block = ticket.block = self.executor.take(order)
            fetching = self.executor.fetch_seconds - fetching
            workers = time.perf_counter() - started - staging - fetching
            if self._stager and not block.failures:
                self._stager.observe(block.ids, block.columns.get("label"))
            self._row_bytes = block.size / len(block.ids)
            self._row_seconds = block.seconds / len(block.ids)
            self._top_up()
        block, span = ticket.block, ticket.steps[place]
        share = len(span) / len(block.ids)
        read, decode = share * block.read_seconds, share * (block.seconds - block.read_seconds)
        return Rows(block, span), Times(0, staging, workers, 0, read, decode)

    @cached_property
    def example(self) -> RawBatch:
        """The stream's first good sample, which gives its shapes to a batch that has none."""
        catalog = self._write_ticket.catalog
        start = 0
        while start < len(catalog):
            # One sample nearly always does, so the tries start small.
            count = min(start + 1, self._first_rows, len(catalog) - start)
            positions = np.arange(start, start + count)
            order = self.executor.submit(self._write_ticket(positions))
            block = self.executor.take(order)
            if run := next(block.uniform_runs(), None):
                batch = assemble(Rows(block, run[:1]), 1, catalog.name)
                # Copies, so that it does not keep the block alive.
                return copy.deepcopy(batch)
            start += count
        name = catalog.name(int(block.ids[0]))
        raise error_for(block.failures[0], name, "No other sample of the source is good either")

    def close(self) -> None:
        self._tickets.clear()
        self._staging.shutdown(wait=False, cancel_futures=True)
        if self._stager:
            self._stager.close()
        self.executor.close()

    def _top_up(self) -> None:
        plan = self.executor.plan
        # Until a block has shown how large rows are, only the cores are kept busy.
        most = plan.open_tickets if self._row_bytes else max(2, plan.open_tickets // 2 - 1)
        while len(self._tickets) < most:
            open_rows = sum(ticket.rows for ticket in self._tickets)
            if len(self._tickets) >= 2 and open_rows * self._row_bytes >= plan.open_bytes:
                break
            self._tickets.append(self._issue())

    def _issue(self) -> _Ticket:
        batch = self._schedule.global_batch // self._rank.world_size
        count = min(max(1, self._block_rows() // batch), self._schedule.steps)
        steps: dict[Place, range] = {}
        positions: list[int] = []
        first = self._next
        for _ in range(count):
            mine = self._schedule.span(self._next)[self._rank.number :: self._rank.world_size]
            steps[self._next] = range(len(positions), len(positions) + len(mine))
            positions.extend(mine)
            self._next = self._schedule.after(self._next)
        self._rows_since_seek += len(positions)
        # Ray Data holds an empty block back, so a rank with no sample asks for an unused one.
        wanted = np.array(positions or [first.position], np.int64)
        return _Ticket(steps, len(wanted), self._order(first, wanted))

    def _order(self, place: Place, positions: np.ndarray) -> Future[Any]:
        stager, submit = self._stager, self.executor.submit
        if stager:  # in a thread, so that waiting for a later chunk holds up no ready batch
            return self._staging.submit(lambda: submit(stager.ticket(place, positions)))
        order: Future[Any] = Future()
        order.set_result(submit(self._write_ticket(positions)))
        return order

    def _block_rows(self) -> int:
        if not self.executor.works_ahead:
            return 1
        if not self._row_bytes:
            return self._first_rows
        plan = self.executor.plan
        by_bytes = min(_BLOCK_BYTES, plan.open_bytes / plan.open_tickets) / self._row_bytes
        by_time = _BLOCK_SECONDS / max(self._row_seconds, 1e-6)
        ramp = max(self._first_rows, 4 * self._rows_since_seek // plan.open_tickets)
        return int(min(by_bytes, by_time, ramp, _BLOCK_ROWS))
