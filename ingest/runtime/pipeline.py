"""Tickets in, blocks out, whatever happens to the cluster in between: never a silent wait."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import pyarrow as pa
import ray

from ingest.errors import ClusterError, ConfigError
from ingest.runtime import capacity
from ingest.runtime.capacity import Capacity
from ingest.runtime.execution import Execution
from ingest.runtime.plan import Plan

AUTOSCALER_PATIENCE_SECONDS = 20 * 60
_POLL_SECONDS = 0.25
_SURVEY_SECONDS = 2.0
_WARN_AFTER_SECONDS = 60.0
_log = logging.getLogger("ingest")


@dataclass(eq=False)
class Order:
    ticket: pa.Table
    block: Future[ray.ObjectRef]


class Pipeline:
    def __init__(self, plan_for: Callable[[Capacity], Plan]) -> None:
        self._plan_for = plan_for
        self._orders: WeakKeyDictionary[Order, None] = WeakKeyDictionary()
        self._start(capacity.survey())

    @property
    def is_connected(self) -> bool:
        return self._execution.is_connected

    def submit(self, ticket: pa.Table) -> Order:
        order = Order(ticket, self._execution.submit(ticket))
        self._orders[order] = None
        return order

    def collect(self, order: Order) -> pa.Table:
        started = surveyed = time.monotonic()
        warned = False
        while (block := self._poll(order)) is None:
            now = time.monotonic()
            if now - surveyed > _SURVEY_SECONDS:
                surveyed = now
                found = self._check_room(waited=now - started)
                if now - started > _WARN_AFTER_SECONDS and not warned:
                    warned = True
                    _log.warning("no batch for %.0f s; %s", now - started, found.arithmetic("CPU"))
        return block

    def close(self) -> None:
        self._execution.close()

    def _start(self, found: Capacity) -> None:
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
        self.plan = plan
        self._execution = Execution(plan.stages)

    def _poll(self, order: Order) -> pa.Table | None:
        if not order.block.done() and _in_task():
            self._execution.lend_cpu(_POLL_SECONDS)
        if not wait([order.block], _POLL_SECONDS).done:
            if (failure := self._execution.failure()) and not order.block.done():
                raise _explain(failure)
            return None
        try:
            return ray.get(order.block.result(), timeout=_POLL_SECONDS)
        except ray.exceptions.GetTimeoutError:  # on its way, or being made again after a loss
            return None
        except ray.exceptions.RayError as error:
            raise _explain(error) from None

    def _check_room(self, waited: float) -> Capacity:
        """Trainers may have come, or nodes gone, since the plan was made."""
        found = capacity.survey()
        shortage = self.plan.shortage(found)
        if shortage is None:
            return found
        if found.autoscales and self._plan_for(found).shortage(found):
            if waited < AUTOSCALER_PATIENCE_SECONDS:
                return found
            raise ClusterError(
                f"the autoscaler added no room in {waited / 60:.0f} minutes: {shortage}"
            )
        self._execution.close()
        self._start(found)
        for order in list(self._orders):
            order.block = self._execution.submit(order.ticket)
        return found


def _in_task() -> bool:
    context = ray.get_runtime_context()
    return (
        context.worker.mode == ray.WORKER_MODE
        and threading.current_thread() is threading.main_thread()
        and context.get_actor_id() is None
    )


def _explain(failure: BaseException) -> ClusterError:
    if isinstance(failure, ray.exceptions.WorkerCrashedError | ray.exceptions.OutOfMemoryError):
        return ClusterError(
            "decode workers died again and again on the same samples: they ran out of memory, "
            "or a decoder or a Map crashes on one. Ray's logs name the signal"
        )
    lines = [line.strip() for line in str(failure).splitlines() if line.strip()]
    message = f"decoding stopped: {lines[-1] if lines else repr(failure)}"
    if "ModuleNotFoundError" in message:
        message += ". Install it on every node, or ship it in the job's runtime_env"
    return ClusterError(message)
