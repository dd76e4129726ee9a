"""Keeps a few tickets open ahead of the step that the rank asks for."""

import copy
import sys
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from actors import blocks
from actors.failures import Postponed
from actors.kinds import Image
from actors.schema import IMAGE, decoded_block
from ingest.batches.assembly import Block, RawBatch, Rows, assemble
from ingest.errors import error_for
from ingest.order.schedule import Place, Schedule
from ingest.runtime.executor import Executor
from ingest.runtime.guard import Guard, Made
from ingest.runtime.ranks import Rank
from ingest.runtime.staging import Stager
from ingest.runtime.threads import Threads
from ingest.runtime.tickets import SoundSamples, TicketWriter, needing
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
    first: int
    """The stream position of its first row."""
    order: Future[Any]
    block: Block | None = None


class Prefetcher:
    """Tickets run on across epoch boundaries. A seek abandons the open ones."""

    def __init__(
        self,
        guard: Guard,
        write_ticket: TicketWriter,
        schedule: Schedule,
        rank: Rank,
        steps_ahead: int | None = None,
    ) -> None:
        self._guard, catalog = guard, write_ticket.catalog
        self._stager = Stager(write_ticket, schedule, rank) if catalog.is_staged else None
        self._staging = Threads(1, "ingest-staging")
        self._schedule = schedule
        self._rank = rank
        self._steps_ahead = steps_ahead or sys.maxsize
        self._write_ticket = write_ticket
        self._sound = SoundSamples(len(catalog))
        self._tickets: deque[_Ticket] = deque()
        self._next = self._expected = Place(0, 0, 0)
        self._rows_since_seek = 0
        self._row_bytes = self._row_seconds = 0.0
        self._first_rows = 1 if catalog.schema.lead.is_large else _FIRST_BLOCK_ROWS

    @property
    def executor(self) -> Executor:
        return self._guard.executor

    def rows(self, place: Place) -> tuple[Rows, Times]:
        # A block may have been cut short at a culprit, which a seek would jump over.
        starts_anew = place != self._expected and bool(self._guard.culprits)
        self._expected = self._schedule.after(place)
        while self._tickets and (starts_anew or place not in self._tickets[0].steps):
            self._abandon(self._tickets.popleft())
        if not self._tickets and place != self._next:
            self._next, self._rows_since_seek = place, 0
        self._top_up()
        ticket = self._tickets[0]
        staging = workers = 0.0
        if ticket.block is None:
            started, fetching = time.perf_counter(), self.executor.fetch_seconds
            order = self._staged(ticket)
            staging = time.perf_counter() - started
            block = ticket.block = _block_of(self._guard.take(order))
            fetching = max(0, self.executor.fetch_seconds - fetching)
            workers = time.perf_counter() - started - staging - fetching
            if self._stager and not block.failures:
                self._stager.observe(block.ids, block.columns.get("label"))
            if block.on_host is not None:
                self._sound.add(np.delete(block.ids, [*block.failures]))
            made = self._drop_postponed(ticket, block)
            self._row_bytes, self._row_seconds = block.size / made, block.seconds / made
            if place not in ticket.steps:
                return self.rows(place)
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
            order = self._guard.submit(self._write_ticket(positions))
            block = _block_of(self._guard.take(order))
            if run := next(block.uniform_runs(), None):
                batch = assemble(Rows(block, run[:1]), 1, catalog.name)
                # Copies, so that it does not keep the block alive.
                return copy.deepcopy(batch)
            start += count
        name = catalog.name(int(block.ids[0]))
        raise error_for(block.failures[0], name, "No other sample of the source is good either")

    def close(self) -> None:
        self._tickets.clear()
        self._staging.close()
        if self._stager:
            self._stager.close()
        self._guard.close()

    def _drop_postponed(self, ticket: _Ticket, block: Block) -> int:
        """How many rows were made. If not all, the open tickets are too long and start anew."""
        late = (row for row, why in block.failures.items() if why["kind"] == Postponed.kind)
        made = min(late, default=len(block.ids))
        if rest := [place for place, span in ticket.steps.items() if span.stop > made]:
            for place in rest:
                del ticket.steps[place]
            while len(self._tickets) > 1:
                self._abandon(self._tickets.pop())
            self._next, self._rows_since_seek = rest[0], 0
        return made

    def _abandon(self, ticket: _Ticket) -> None:
        ticket.order.add_done_callback(self._cancel)
        ticket.order.cancel()

    def _cancel(self, order: Future[Any]) -> None:
        if not order.cancelled() and not order.exception():
            self._guard.cancel(order.result())

    def _staged(self, ticket: _Ticket) -> Any:
        if ticket.order.done():
            return ticket.order.result()
        (sample,), _ = self._write_ticket.stream.at(np.array([ticket.first]))
        return self._guard.result(ticket.order, int(sample), "this rank is still reading it")

    def _top_up(self) -> None:
        plan = self.executor.plan
        # Until a block has shown how large rows are, only the cores are kept busy.
        most = plan.open_tickets if self._row_bytes else max(2, plan.open_tickets // 2 - 1)
        while len(self._tickets) < most:
            open_rows = sum(ticket.rows for ticket in self._tickets)
            if len(self._tickets) >= 2 and open_rows * self._row_bytes >= plan.open_bytes:
                break
            if sum(len(ticket.steps) for ticket in [*self._tickets][1:]) >= self._steps_ahead:
                break
            self._tickets.append(self._issue())

    def _issue(self) -> _Ticket:
        batch = self._schedule.global_batch // self._rank.world_size
        count = min(max(1, self._block_rows() // batch), self._schedule.steps)
        count = min(count, max(1, self._steps_ahead // self.executor.plan.open_tickets))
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
        return _Ticket(
            steps, len(wanted), int(wanted[0]), self._order(first, wanted, len(steps[first]))
        )

    def _order(self, place: Place, positions: np.ndarray, first_rows: int) -> Future[Any]:
        stager, guard = self._stager, self._guard

        def submit(ticket: pa.Table) -> Any:
            return guard.submit(needing(max(1, first_rows), self._sound.marked_in(ticket)))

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


def _block_of(made: Made) -> Block:
    """With a failed row for each culprit."""
    block: Block | None = made.block
    if block is None:
        nothing = [None] * len(made.ticket)
        columns = {name: made.ticket[name] for name in ("index", blocks.KEY)}
        columns |= {blocks.FAILURE: blocks.failure_column(nothing)}
        columns |= {
            IMAGE: blocks.column_of(nothing, blocks.ARRAYS),
            **blocks.timings(made.ticket, 0),
        }
        block = Block(decoded_block(columns, {IMAGE: Image()}))
    if made.culprits:
        block.ids, block.keys = (made.ticket[n].to_numpy().copy() for n in ("index", blocks.KEY))
        for row, (sample, failure) in made.culprits.items():
            block.ids[row], block.failures[row] = sample, failure
        block.failures = dict(sorted(block.failures.items()))
    return block
