"""Supervises an executor: restarts it, sends lost work again, and finds the samples to blame."""

import threading
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from actors import blocks
from actors.blocks.failures import BadSample
from actors.process import heartbeat
from actors.process.threads import ThreadPool
from ingest.errors import ClusterError, IngestError
from ingest.runtime import executors
from ingest.runtime.capacity import NO_CLUSTER, Capacity
from ingest.runtime.executor import ClusterChanged, Executor, Plan, Planner, WorkerDied
from ingest.runtime.watchdog import Watchdog

Culprits = dict[int, tuple[int, blocks.Failure]]
"""For each row that cannot be made, the id of the sample to blame and the reason."""

_PARTS = 32
"""A block that kills workers is searched in this many parts. Tasks cost less than workers."""
_STRIKES = 2
"""A sample is blamed once it has killed a worker alone this often, through any retries of Ray's."""
_MOST_ATTEMPTS = 3
_KILLS = "it kills the worker{}: a decoder or your own code crashes, or memory runs out"


@dataclass(eq=False)
class Task:
    """One ticket, from when it is submitted until its block is taken."""

    ticket: Future[pa.Table]
    """The ticket. It is pending while this process reads the shards that hold its samples."""
    first_sample: int
    culprits: Culprits | None = None
    """The known culprits, or None until the current executor has been given the task."""
    handle: Any = None
    """The executor's handle. It is None if no row is left to make."""
    is_suspect: bool = False
    """Whether it was open when a worker died. Suspects are made one at a time."""


class TaskResult(NamedTuple):
    block: Any
    """The block, or None if every row is a culprit.

    A culprit's row holds a copy of its neighbour, or is cut off at the end.
    """
    culprits: Culprits
    ticket: pa.Table


class _Restarted(Exception):
    """The executor was replaced without a death, so the open tasks can be sent again."""


class Supervisor:
    """Runs tickets on an executor, and is the only place that sends one again.

    When workers keep dying, the open tasks are made one at a time, and the deadly one in parts.
    A sample that kills its worker or runs out of time is a culprit, and is not tried again.
    """

    def __init__(
        self,
        planner: Planner,
        name_of: Callable[[int], str],
        *,
        in_process: bool = False,
        needs_ray: bool = False,
        timeout: float | None = None,
        tolerated: float = 0,
        report: Callable[[Executor, float], object] = lambda executor, seconds: None,
    ) -> None:
        """Starts an executor.

        The search of a block ends once it has more than `tolerated` culprits. During a long wait,
        another thread calls `report` with the seconds so far.
        """
        self._planner, self._name_of = planner, name_of
        self._start_executor = partial(executors.start, in_process=in_process, needs_ray=needs_ray)
        self._timeout, self._tolerated = timeout, tolerated
        self.culprits: dict[int, blocks.Failure] = {}
        self._report = report
        self._open: dict[Task, None] = {}
        self._last_marks: list[heartbeat.ProgressMark] = []
        self._writer = ThreadPool(1, "ingest-tickets")
        self._lock = threading.RLock()
        self._closed: Future[Any] = Future()
        self._start()

    def submit(self, ticket: pa.Table) -> Task:
        written: Future[pa.Table] = Future()
        written.set_result(ticket)
        with self._lock:
            self._open[task := Task(written, ticket["index"][0].as_py())] = None
            self._send_all()
        return task

    def submit_later(self, write: Callable[[], pa.Table], first_sample: int) -> Task:
        """Writes the ticket in a thread, so that its wait for a shard holds up no ready batch."""

        def send(_: object) -> None:
            with self._lock, suppress(IngestError):  # `take` tries again, and raises it
                self._send_all()

        with self._lock:
            self._open[task := Task(self._writer.submit(write), first_sample)] = None
        task.ticket.add_done_callback(send)
        return task

    def wait_for_ticket(self, task: Task) -> pa.Table:
        if not task.ticket.done():
            with self._watchdog.waiting(task.first_sample, "this rank is still reading it"):
                wait([task.ticket, self._closed], return_when=FIRST_COMPLETED)
        self._require_open()
        return task.ticket.result()

    def take(self, task: Task) -> TaskResult:
        """Waits for the task's block."""
        ticket, failed = self.wait_for_ticket(task), 0
        while True:
            with self._lock:
                self._send_all()
                self._send(task)
            try:
                block = None if task.handle is None else self._await(task.handle, ticket)
                self._open.pop(task, None)
                return TaskResult(block, task.culprits or {}, ticket)
            except _Restarted:
                continue
            except WorkerDied as death:
                if (failed := failed + 1) > _MOST_ATTEMPTS:
                    raise ClusterError(
                        "workers died again and again, but no single sample kills one, so memory "
                        f"may be too short for a whole block. The last cause: {death}"
                    ) from None
            known = len(self.culprits)
            self._try_last_marks()
            if len(self.culprits) == known:
                self._search(ticket, ticket)
            if len(self.culprits) > known:
                failed = 0
                self._unsend_all(is_suspect=False)

    def cancel(self, task: Task) -> None:
        with self._lock:
            self._open.pop(task, None)
            task.ticket.cancel()
            if task.handle is not None:
                self.executor.cancel(task.handle)

    def in_order(self, tickets: Iterable[pa.Table]) -> Iterator[TaskResult]:
        """Runs the tickets, with as many open at once as the plan allows."""
        tasks: deque[Task] = deque()
        for ticket in tickets:
            tasks.append(self.submit(ticket))
            while len(tasks) >= self.executor.plan.open_tickets:
                yield self.take(tasks.popleft())
        while tasks:
            yield self.take(tasks.popleft())

    def close(self) -> None:
        """Stops all work. Any thread may call it."""
        if not self._closed.done():
            self._closed.set_result(None)
        self._writer.close()
        self._stop()
        self._open = {}

    def _start(self) -> None:
        owner, planner, timeout = uuid.uuid4().hex, self._planner, self._timeout

        def with_heartbeats(capacity: Capacity) -> Plan:
            wrap = partial(
                heartbeat.WithHeartbeat, owner=owner, timeout=timeout, folder=capacity.scratch
            )
            plan = planner(capacity)
            stages = (replace(s, function=wrap(s.function, s.name)) for s in plan.stages)
            plan = replace(plan, stages=tuple(stages))
            if plan.threads or capacity is NO_CLUSTER:
                # A timeout needs a thread, since the caller's own cannot be given up on.
                threads = plan.threads or int(bool(timeout))
                plan = replace(
                    plan, receive=wrap(plan.receive, heartbeat.DECODING), threads=threads
                )
            return plan

        self.executor = self._start_executor(with_heartbeats)
        heartbeat.adopt(owner)
        self._owner = owner
        self._watchdog = Watchdog(self.executor, owner, self._name_of, timeout, self._report)

    def _stop(self) -> None:
        self._watchdog.close()
        heartbeat.abandon(self._owner)
        self.executor.close()

    def _restart(self, *, is_suspect: bool) -> None:
        with self._lock:
            self._unsend_all(is_suspect=is_suspect)
            self._stop()
            self._start()
            self._require_open()

    def _require_open(self) -> None:
        if self._closed.done():
            self._stop()
            raise ClusterError("the loader was closed")

    def _unsend_all(self, *, is_suspect: bool) -> None:
        with self._lock:
            for task in [*self._open]:
                task.handle, task.culprits, task.is_suspect = None, None, is_suspect

    def _written(self) -> list[Task]:
        """Lists the open tasks whose tickets are ready."""
        done = (t for t in [*self._open] if t.ticket.done() and not t.ticket.cancelled())
        return [task for task in done if not task.ticket.exception()]

    def _send_all(self) -> None:
        self._require_open()
        if not any(task.is_suspect for task in [*self._open]):
            for task in self._written():
                self._send(task)

    def _send(self, task: Task) -> None:
        if task.culprits is not None:
            return
        culprits = self._culprits_in(ticket := task.ticket.result())
        if not culprits:
            task.handle = self.executor.submit(ticket)
        elif good := [row for row in range(len(ticket)) if row not in culprits]:
            nearest = np.searchsorted(good, np.arange(good[-1] + 1), "right") - 1
            task.handle = self.executor.submit(ticket.take(np.take(good, nearest.clip(0))))
        task.culprits = culprits

    def _culprits_in(self, ticket: pa.Table) -> Culprits:
        """Finds the ticket's known culprits.

        After one too many, all later rows are charged to that one.
        """
        found: Culprits = {}
        for row, sample in enumerate(ticket["index"].to_pylist() if self.culprits else ()):
            if sample in self.culprits:
                found[row] = sample, self.culprits[sample]
                is_final = self.culprits[sample]["kind"] != BadSample.kind
                if is_final or len({sample for sample, _ in found.values()}) > self._tolerated:
                    return found | dict.fromkeys(range(row, len(ticket)), found[row])
        return found

    def _await(self, handle: Any, ticket: pa.Table) -> Any:
        """Waits for a block. If it raises `WorkerDied` or `_Restarted`, a new executor is ready."""
        death: str | None = "Ray's memory monitor killed them"
        with self._watchdog.waiting(ticket["index"][0].as_py()) as waited:
            try:
                block = self.executor.take(handle)
            except Exception as error:
                self._require_open()
                if not (waited.is_hopeless or isinstance(error, WorkerDied | ClusterChanged)):
                    raise
                if not waited.is_hopeless:
                    death = str(error) if isinstance(error, WorkerDied) else None
                block = None
        if block is not None and not waited.is_hopeless:
            return block
        if late := waited.overdue:
            assert self._timeout
            self.culprits[late.sample] = blocks.describe(
                heartbeat.overdue(late.stage, self._timeout)
            )
        if late or death is None:
            self._restart(is_suspect=False)
            raise _Restarted
        self._last_marks = waited.dead
        if not waited.is_hopeless:
            self._last_marks += self.executor.progress_marks(self._owner)
        self._restart(is_suspect=True)
        raise WorkerDied(death)

    def _try_last_marks(self) -> None:
        """Tests the sample that a dead worker's last progress mark names, which spares a search."""
        dead = Counter(
            (mark.sample, mark.stage)
            for mark in self._last_marks
            if not (mark.is_alive or mark.is_block)
        )
        for (sample, stage), deaths in dead.most_common(1):
            tickets = (task.ticket.result() for task in self._written())
            rows = (ticket.filter(ticket["index"].to_numpy() == sample) for ticket in tickets)
            row = next(filter(len, rows), None)
            tries = 1 if deaths > 1 else _STRIKES
            if row and all(self._kills(row[:1]) for _ in range(tries)):
                self.culprits[sample] = blocks.describe(BadSample(_KILLS.format(f", in {stage}")))

    def _search(self, whole: pa.Table, part: pa.Table) -> None:
        """Makes each piece of this part of a ticket alone, and searches those that kill."""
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
        except _Restarted:
            self._unsend_all(is_suspect=True)
        return False
