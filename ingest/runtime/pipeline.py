"""Tickets in, blocks out, whatever happens to the cluster in between: never a silent wait."""

import contextlib
import logging
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import pyarrow as pa
import ray
import tenacity

from actors.failures import BackendBroken
from ingest.batches import Block
from ingest.errors import ClusterError, ConfigError
from ingest.runtime import capacity, cluster
from ingest.runtime.capacity import Capacity
from ingest.runtime.execution import Execution
from ingest.runtime.plan import Plan

PATIENCE_SECONDS = 20 * 60
"""For an autoscaler to add a node, or for a pool's first actor to start."""
_POLL_SECONDS = 0.25
_SURVEY_SECONDS = 2.0
_WARN_AFTER_SECONDS = 60.0
_DEATHS = (
    ray.exceptions.WorkerCrashedError,
    ray.exceptions.OutOfMemoryError,
    ray.exceptions.ActorUnavailableError,
)
_log = logging.getLogger("ingest")


@dataclass(eq=False)
class Order:
    ticket: pa.Table
    block: Future[Any]
    """An object reference, or the block itself where the trainer decodes."""


class Pipeline:
    def __init__(self, plan_for: Callable[[Capacity], Plan]) -> None:
        self._plan_for = plan_for
        self._orders: WeakKeyDictionary[Order, None] = WeakKeyDictionary()
        # A source of chunks submits from a thread of its own.
        self._submitting = threading.RLock()
        self._closed = self._was_late = False
        self._looked = time.monotonic()
        self.fetch_seconds = 0.0
        """Spent waiting for finished blocks to arrive."""
        self._start()
        self._threads = ThreadPoolExecutor(self.plan.trainer_threads, "ingest-decode")

    @property
    def is_connected(self) -> bool:
        return self._execution.is_connected

    def submit(self, ticket: pa.Table) -> Order:
        with self._submitting:
            if self._closed or not self.is_connected:  # any call into Ray would start a new one
                raise ClusterError("the loader was closed, or Ray was shut down")
            order = Order(ticket, self._send(ticket))
            self._orders[order] = None
        return order

    def collect(self, order: Order) -> Any:
        """A `Block`, if the plan decodes."""
        started = surveyed = time.monotonic()
        warned = False
        self._was_late |= not order.block.done()
        self._follow_cluster()
        while (block := self._poll(order)) is None:
            now = time.monotonic()
            if now - surveyed > _SURVEY_SECONDS:
                surveyed = now
                found = self._check_room(waited=now - started)
                if now - started > _WARN_AFTER_SECONDS and not warned:
                    warned = True
                    _log.warning("no batch for %.0f s; %s", now - started, found.arithmetic("CPU"))
        return block

    def map(self, tickets: Iterable[pa.Table]) -> Iterator[Any]:
        orders: deque[Order] = deque()
        for ticket in tickets:
            orders.append(self.submit(ticket))
            while len(orders) >= self.plan.open_tickets:
                yield self.collect(orders.popleft())
        while orders:
            yield self.collect(orders.popleft())

    def close(self) -> None:
        with self._submitting:
            self._closed = True
        self._execution.close()
        self._threads.shutdown(wait=False, cancel_futures=True)

    # The actors of a loader that was just closed take a moment to die.
    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(ClusterError),
        stop=tenacity.stop_after_delay(1),
        wait=tenacity.wait_fixed(0.1),
        reraise=True,
    )
    def _start(self) -> None:
        found = capacity.survey()
        plan = self._plan_for(found)
        if not found.autoscales and (shortage := plan.shortage(found)):
            raise ClusterError(shortage)
        try:
            ray.cloudpickle.dumps(plan.stages)
        except Exception as error:
            raise ConfigError(
                f"the recipe cannot be sent to the workers: {error}. "
                "Let a Map's function create such objects itself"
            ) from None
        self.plan, self._planned_cpus = plan, found.sum("CPU")
        self._execution = Execution(plan.stages)

    def _follow_cluster(self) -> None:
        """Resizes the plan. New nodes count only while blocks are late, so idle ones can go."""
        if time.monotonic() - self._looked < _SURVEY_SECONDS or cluster.is_private():
            return
        was_late, self._was_late, self._looked = self._was_late, False, time.monotonic()
        cpus = ray.cluster_resources().get("CPU", 0)
        if cpus < self._planned_cpus or (cpus > self._planned_cpus and was_late):
            new = self._plan_for(capacity.survey(without=self._execution.operator_ids))
            self._planned_cpus = cpus
            self.plan = replace(self.plan, open_tickets=new.open_tickets, open_bytes=new.open_bytes)
            self._execution.limit_tasks(new.stages[0].tasks)

    def _send(self, ticket: pa.Table) -> Future[Any]:
        read = self._execution.submit(ticket)
        decode, threads = self.plan.in_trainer, self._threads
        if decode is None:
            return read
        decoded: Future[Block] = Future()

        def finish(encoded: ray.ObjectRef) -> None:
            try:
                decoded.set_result(decode(ray.get(encoded)))
            except Exception as error:
                decoded.set_exception(error)

        def start(done: Future[ray.ObjectRef]) -> None:
            with contextlib.suppress(RuntimeError):  # the interpreter is exiting
                threads.submit(finish, done.result())

        read.add_done_callback(start)
        return decoded

    def _poll(self, order: Order) -> Block | pa.Table | None:
        if not order.block.done() and _in_task():
            self._execution.lend_cpu(_POLL_SECONDS)
        if not wait([order.block], _POLL_SECONDS).done:
            if (failure := self._execution.failure()) and not order.block.done():
                raise _explain(failure)
            return None
        try:
            result = order.block.result()
            if isinstance(result, Block):
                return result
            started = time.perf_counter()
            try:
                table = ray.get(result, timeout=_POLL_SECONDS)
            finally:
                self.fetch_seconds += time.perf_counter() - started
            return Block(table) if self.plan.decodes else table
        except ray.exceptions.GetTimeoutError:  # on its way, or being made again after a loss
            return None
        except (ray.exceptions.RayError, BackendBroken) as error:
            raise _explain(error) from None

    def _check_room(self, waited: float) -> Capacity:
        """Trainers may have come, or nodes gone, since the plan was made."""
        found = capacity.survey(without=self._execution.operator_ids)
        shortage = self.plan.shortage(found)
        if shortage and not (found.autoscales and self._plan_for(found).shortage(found)):
            with self._submitting:
                self._execution.close()
                self._start()
                for order in list(self._orders):
                    order.block = self._send(order.ticket)
        elif waited > PATIENCE_SECONDS and (shortage or self._execution.lacks_actors):
            raise ClusterError(
                f"no decode worker could start in {waited / 60:.0f} minutes: "
                + (shortage or f"no one GPU has enough left; {found.arithmetic('GPU')}")
            )
        return found


def _in_task() -> bool:
    context = ray.get_runtime_context()
    return (
        context.worker.mode == ray.WORKER_MODE
        and threading.current_thread() is threading.main_thread()
        and context.get_actor_id() is None
    )


def _explain(failure: BaseException) -> ClusterError:
    if isinstance(failure, _DEATHS):
        return ClusterError(
            "decode workers died again and again on the same samples: they ran out of memory, "
            "or a decoder or a Map crashes on one. Ray's logs name the signal"
        )
    # The last line that names an error: Ray puts traces before it, and advice after.
    lines = re.findall(r"^[\w.]*(?:Error|Exception|Broken): .*", str(failure), re.MULTILINE)
    message = f"decoding stopped: {lines[-1] if lines else failure}"
    if "ModuleNotFoundError" in message:
        message += ". Install it on every node, or ship it in the job's runtime_env"
    if isinstance(failure, BackendBroken):
        message += ". Pool('cpu') works on any machine"
    return ClusterError(message)
