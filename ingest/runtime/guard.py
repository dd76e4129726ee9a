"""Stands before any executor, and finds the samples that kill a worker or never finish."""

import threading
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from actors import blocks, trails
from actors.failures import BadSample
from ingest.errors import ClusterError
from ingest.runtime import executors
from ingest.runtime.capacity import NO_CLUSTER, Capacity
from ingest.runtime.executor import Executor, Plan, Planner, WorkerDied
from ingest.runtime.tickets import POSITION
from ingest.runtime.watching import Watcher

T = TypeVar("T")
_PARTS = 32
"""Into which a deadly block is cut. A small task is far cheaper than a new worker."""
_STRIKES = 2
"""How often a sample must fail alone, each time through all of Ray's retries."""
_MOST_ATTEMPTS = 3
_KILLS = "it kills the worker{}: a decoder or your own code crashes, or memory runs out"


class Made(NamedTuple):
    block: Any
    """A neighbour stands in for a culprit, or at the end nothing does. None if no row is left."""
    culprits: dict[int, tuple[int, blocks.Failure]]
    """By row, the sample to blame and why."""
    ticket: pa.Table


@dataclass(eq=False)
class _Order:
    ticket: pa.Table
    sent: Any = None
    """The executor's order. None while the ticket is held back."""
    culprits: Any = None
    is_suspect: bool = False


class _Overdue(Exception):
    """Some sample ran out of time, and the executor has been replaced."""


class Guard:
    """When workers keep dying, the open tickets are made one by one, and the deadly one in parts.

    A culprit is not tried again. Once a block has more than `tolerated`, the search ends.
    """

    def __init__(
        self,
        planner: Planner,
        name_of: Callable[[int], str],
        *,
        in_process: bool = False,
        timeout: float | None = None,
        tolerated: float = 0,
        report: Callable[[Executor, float], object] = lambda executor, seconds: None,
    ) -> None:
        """Another thread calls `report` during a long wait, with the seconds so far."""
        self._planner, self._name_of, self._in_process = planner, name_of, in_process
        self._timeout, self._tolerated = timeout, tolerated
        self.culprits: dict[int, blocks.Failure] = {}
        self._report = report
        self._open: dict[_Order, None] = {}
        self._last_seen: list[trails.Footprint] = []
        self._lock = threading.RLock()
        self._closed: Future[None] = Future()
        self._start()

    def submit(self, ticket: pa.Table) -> _Order:
        """Any thread may submit."""
        with self._lock:
            self._open[order := _Order(ticket)] = None
            self._send_held()
        return order

    def take(self, order: _Order) -> Made:
        failed = 0
        while True:
            with self._lock:
                self._send_held()
                if order.culprits is None:
                    self._send(order)
            try:
                block = None if order.sent is None else self._await(order.sent, order.ticket)
                self._open.pop(order, None)
                return Made(block, order.culprits, order.ticket)
            except _Overdue:
                continue
            except WorkerDied as death:
                if (failed := failed + 1) > _MOST_ATTEMPTS:
                    raise ClusterError(
                        "workers died again and again, but no single sample kills one, so memory "
                        f"may be too short for a whole block. Ray says: {death}"
                    ) from None
            known = len(self.culprits)
            self._try_last_seen()
            if len(self.culprits) == known:
                self._search(order.ticket, order.ticket)
            if len(self.culprits) > known:
                failed = 0
                self._hold_all(is_suspect=False)

    def cancel(self, order: _Order) -> None:
        with self._lock:
            self._open.pop(order, None)
            if order.sent is not None:
                self.executor.cancel(order.sent)

    def result(self, future: Future[T], sample: int, doing: str) -> T:
        """Of other work for the block that starts with this sample, which `close` may cut short."""
        if not future.done():
            with self._watcher.waiting(sample, doing):
                either: list[Future[Any]] = [future, self._closed]
                wait(either, return_when=FIRST_COMPLETED)
            self._require_open()
        return future.result()

    def in_order(self, tickets: Iterable[pa.Table]) -> Iterator[Made]:
        orders: deque[_Order] = deque()
        for ticket in tickets:
            orders.append(self.submit(ticket))
            while len(orders) >= self.executor.plan.open_tickets:
                yield self.take(orders.popleft())
        while orders:
            yield self.take(orders.popleft())

    def close(self) -> None:
        """From any thread."""
        if not self._closed.done():
            self._closed.set_result(None)
        self._stop()
        self._open = {}

    def _start(self) -> None:
        owner, planner, timeout = uuid.uuid4().hex, self._planner, self._timeout

        def tracked(capacity: Capacity) -> Plan:
            track = partial(trails.Tracked, owner=owner, timeout=timeout, folder=capacity.scratch)
            plan = planner(capacity)
            stages = (replace(s, function=track(s.function, s.name)) for s in plan.stages)
            plan = replace(plan, stages=tuple(stages))
            if plan.threads or capacity is NO_CLUSTER:
                # Only another thread than the caller's can be given up on.
                threads = plan.threads or int(bool(timeout))
                plan = replace(plan, receive=track(plan.receive, trails.DECODING), threads=threads)
            return plan

        self.executor = executors.start(tracked, in_process=self._in_process)
        trails.adopt(owner)
        self._owner = owner
        self._watcher = Watcher(self.executor, owner, self._name_of, timeout, self._report)

    def _stop(self) -> None:
        self._watcher.close()
        trails.abandon(self._owner)
        self.executor.close()

    def _require_open(self) -> None:
        if self._closed.done():
            self._stop()
            raise ClusterError("the loader was closed")

    def _hold_all(self, *, is_suspect: bool) -> None:
        with self._lock:
            for order in [*self._open]:
                order.sent, order.culprits, order.is_suspect = None, None, is_suspect

    def _send_held(self) -> None:
        self._require_open()
        if not any(order.is_suspect for order in [*self._open]):
            for order in [*self._open]:
                if order.culprits is None:
                    self._send(order)

    def _send(self, order: _Order) -> None:
        ticket, culprits = order.ticket, self._culprits_in(order.ticket)
        if not culprits:
            order.sent = self.executor.submit(ticket)
        elif good := [row for row in range(len(ticket)) if row not in culprits]:
            nearest = np.searchsorted(good, np.arange(good[-1] + 1), "right") - 1
            mended = ticket.take(np.take(good, nearest.clip(0)))
            if (at := ticket.schema.get_field_index(POSITION)) >= 0:
                mended = mended.set_column(at, POSITION, ticket[POSITION][: len(mended)])
            order.sent = self.executor.submit(mended)
        order.culprits = culprits

    def _culprits_in(self, ticket: pa.Table) -> dict[int, tuple[int, blocks.Failure]]:
        """The rows after one culprit too many are never reached, and so are charged to it."""
        found: dict[int, tuple[int, blocks.Failure]] = {}
        for row, sample in enumerate(ticket["index"].to_pylist() if self.culprits else ()):
            if sample in self.culprits:
                found[row] = sample, self.culprits[sample]
                is_final = self.culprits[sample]["kind"] != BadSample.kind
                if is_final or len({sample for sample, _ in found.values()}) > self._tolerated:
                    return found | dict.fromkeys(range(row, len(ticket)), found[row])
        return found

    def _await(self, sent: Any, ticket: pa.Table) -> Any:
        """After `WorkerDied` or `_Overdue`, a new executor stands ready and has no work."""
        death = "Ray's memory monitor killed them"
        with self._watcher.waiting(ticket["index"][0].as_py()) as waited:
            try:
                block = self.executor.take(sent)
            except Exception as error:
                self._require_open()
                if not (waited.is_hopeless or isinstance(error, WorkerDied)):
                    raise
                death = death if waited.is_hopeless else str(error)
                block = None
        if block is not None and not waited.is_hopeless:
            return block
        self._last_seen = waited.dead
        if not waited.is_hopeless:
            self._last_seen += self.executor.footprints(self._owner)
        with self._lock:
            self._hold_all(is_suspect=not waited.overdue)
            self._stop()
            self._start()
            self._require_open()
        if late := waited.overdue:
            assert self._timeout
            self.culprits[late.sample] = blocks.describe(trails.overdue(late.stage, self._timeout))
            raise _Overdue
        raise WorkerDied(death)

    def _try_last_seen(self) -> None:
        """A dead worker's trail usually names the sample, which spares a search and its deaths."""
        dead = Counter(
            (f.sample, f.stage) for f in self._last_seen if not (f.is_alive or f.is_block)
        )
        for (sample, stage), deaths in dead.most_common(1):
            rows = (o.ticket.filter(o.ticket["index"].to_numpy() == sample) for o in [*self._open])
            if deaths > 1 and (row := next(filter(len, rows), None)) and self._kills(row[:1]):
                self.culprits[sample] = blocks.describe(BadSample(_KILLS.format(f", in {stage}")))

    def _search(self, whole: pa.Table, part: pa.Table) -> None:
        """Makes each piece of this part of a ticket alone, and goes on into those that kill."""
        ids = part["index"].to_numpy()
        for rows in np.array_split(np.arange(len(part)), min(len(part), _PARTS)):
            if len({sample for sample, _ in self._culprits_in(whole).values()}) > self._tolerated:
                return
            rows = rows[~np.isin(ids[rows], [*self.culprits])]
            if len(rows) > 1 and self._kills(piece := part.take(rows)):
                self._search(whole, piece)
            elif len(rows) == 1 and all(self._kills(part.take(rows)) for _ in range(_STRIKES)):
                self.culprits[int(ids[rows[0]])] = blocks.describe(BadSample(_KILLS.format("")))

    def _kills(self, ticket: pa.Table) -> bool:
        try:
            self._await(self.executor.submit(ticket), ticket)
        except WorkerDied:
            return True
        except _Overdue:
            self._hold_all(is_suspect=True)
        return False
