"""Runs a plan in worker processes on this machine."""

import itertools
import select
import socket
import threading
from collections.abc import Mapping
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import cloudpickle
import pyarrow as pa

from actors.blocks.failures import BackendBroken
from actors.process import heartbeat
from ingest.errors import ClusterError
from ingest.runtime.capacity import Capacity
from ingest.runtime.executor import Plan, Planner, WorkerDied, stopped_by
from ingest.runtime.local import launcher, machine
from ingest.runtime.local.server import MOST_WORKERS
from ingest.runtime.local.shared_memory import Borrower, send_ticket, withdraw_tickets
from ingest.runtime.local.worker import STARTED
from ingest.runtime.receiver import Receiver
from ingest.runtime.shipment import pickled_stages

FutureBlock = Future[pa.Table]
_BLOCK_BYTES = 20 << 20  # a task costs far less than on Ray


class LocalExecutor:
    """Runs tickets in local workers, which share one queue and never wait for the rank's GIL."""

    is_usable, works_ahead, fetch_seconds = True, True, 0.0

    def __init__(self, planner: Planner) -> None:
        server = launcher.server()  # first, since it takes longest
        self._scratch = server.scratch
        capacity = machine.survey(server.scratch)
        plan = planner(capacity)
        # A ticket reaches its worker at once, so one fewer is on its way than on Ray.
        tickets = max(2, plan.open_tickets - 1)
        self.plan = replace(plan, open_tickets=tickets, block_bytes=_BLOCK_BYTES)
        functions = pickled_stages(self.plan.stages, cloudpickle.dumps)
        self._numbers = itertools.count()
        self._open: dict[int, FutureBlock] = {}
        self._has_cancelled = False
        self._lock = threading.RLock()
        self._ended: Future[Any] = Future()
        """A future of the error that says why no more blocks will come."""
        self._receiver: Receiver[pa.Table] = Receiver(self.plan, pa.table)
        self._queue, self._queues_head = launcher.socket_pair(socket.SOCK_SEQPACKET)
        count = _worker_count(self.plan, capacity)
        pairs = [launcher.socket_pair(socket.SOCK_STREAM) for _ in range(count)]
        with ExitStack() as stack:
            channels = [stack.enter_context(theirs) for _, theirs in pairs]
            server.start_workers(functions, self._queues_head, channels)
        self._workers = {ours.fileno(): Borrower(ours) for ours, _ in pairs}
        threading.Thread(target=self._collect, name="ingest-collect", daemon=True).start()

    def submit(self, ticket: pa.Table) -> FutureBlock:
        sent: FutureBlock = Future()
        with self._lock:
            if not self._ended.done():
                self._open[number := next(self._numbers)] = sent
                with suppress(ConnectionError):  # closed meanwhile
                    self._drop_cancelled()
                    send_ticket(self._queue, number, ticket)
            self._receiver.expect(sent)
        return sent

    def take(self, handle: FutureBlock) -> Any:
        received = self._receiver.take(handle)
        wait([received or handle, self._ended], return_when=FIRST_COMPLETED)
        if not (received or handle).done():
            raise self._ended.result()
        try:
            return received.result() if received else self.plan.receive(handle.result())
        except BackendBroken as error:
            raise stopped_by(error) from None

    def cancel(self, handle: FutureBlock) -> None:
        self._has_cancelled |= handle.cancel()
        self._receiver.forget(handle)

    def publish(self, stats: Mapping[str, Any], tags: dict[str, str]) -> None:
        """Does nothing, since there is no cluster to show the figures."""

    def progress_marks(self, owner: str) -> list[heartbeat.ProgressMark]:
        return heartbeat.on_this_node(self._scratch, owner)

    def hold_up(self) -> str:
        return "its worker process is still starting"

    def close(self) -> None:
        self._end(ClusterError("the loader was closed"))
        self._receiver.close()
        # A shutdown also reaches the copies in a forked child, and wakes the collecting thread.
        for end in (self._queue, *(worker.channel for worker in self._workers.values())):
            with suppress(OSError):  # closed before
                end.shutdown(socket.SHUT_RDWR)
        with self._lock:
            self._queue.close()
            self._queues_head.close()
            self._open = {}

    def _drop_cancelled(self) -> None:
        if self._has_cancelled:
            self._has_cancelled = False
            cancelled = {number for number, sent in [*self._open.items()] if sent.cancelled()}
            for number in withdraw_tickets(self._queue, self._queues_head, cancelled):
                del self._open[number]

    def _collect(self) -> None:
        """Sleeps until a worker delivers or dies."""
        events, has_started = select.poll(), False
        for descriptor in self._workers:
            events.register(descriptor, select.POLLIN)
        try:
            while not self._ended.done():
                for descriptor, _ in events.poll():
                    self._deliver(*self._workers[descriptor].receive())
                    has_started = True
        except (EOFError, ConnectionError):
            # Once any worker has started, one that dies while it starts was killed like any other.
            self._end(
                WorkerDied("a worker process was killed, or crashed")
                if has_started
                else ClusterError("a worker process could not start; it may have printed why above")
            )
        except Exception as error:
            self._end(stopped_by(error))

    def _deliver(self, number: int, value: pa.Table | Exception | None) -> None:
        if number == STARTED:
            if value is not None:
                self._end(value)
        elif (sent := self._open.pop(number, None)) and sent.set_running_or_notify_cancel():
            (sent.set_exception if isinstance(value, Exception) else sent.set_result)(value)

    def _end(self, reason: Exception) -> None:
        with suppress(InvalidStateError):  # the first reason stands
            self._ended.set_result(reason)


def _worker_count(plan: Plan, capacity: Capacity) -> int:
    """Returns how many workers fit. Each runs all stages in turn, so the last stage decides."""
    stage = plan.stages[-1]
    if stage.actors:
        return min(stage.actors[1], MOST_WORKERS)
    count = min(capacity.slots("CPU", stage.cpus), stage.tasks or MOST_WORKERS, MOST_WORKERS)
    return max(1, min(count, capacity.slots("memory", stage.memory))) if stage.memory else count
