"""One endless Ray Data execution that takes tickets while it runs.

A Dataset must know all its inputs before it starts, so this builds the operators directly.
Only this file and `internals` know Ray's internals. On a Ray that lacks any of those used here,
importing it fails, and the executor on plain Ray takes over.
"""

import atexit
import inspect
import logging
import math
import os
import threading
import uuid
import warnings
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any
from unittest import mock

import pyarrow as pa
import ray
from ray.data import ActorPoolStrategy, DataContext
from ray.data._internal.execution import streaming_executor, streaming_executor_state
from ray.data._internal.execution.execution_callback import ExecutionCallback
from ray.data._internal.execution.interfaces import BlockEntry, ExecutionResources, RefBundle
from ray.data._internal.execution.metadata_fetcher import InlineMetadataFetcher
from ray.data._internal.execution.operators.actor_pool_map_operator import ActorPoolMapOperator
from ray.data._internal.execution.operators.input_data_buffer import InputDataBuffer
from ray.data._internal.execution.operators.map_operator import MapOperator
from ray.data._internal.execution.operators.map_transformer import (
    BlockMapTransformFn,
    MapTransformer,
)
from ray.data._internal.execution.streaming_executor import StreamingExecutor
from ray.data.block import BlockMetadata

from ingest.runtime.executor import Stage
from ingest.runtime.ray import compute, internals
from ingest.runtime.ray.base import RayExecutor, remote_options
from ingest.runtime.ray.tasks import end_later

_NAME = "ingest-loader"
_IDLE_TURN_SECONDS = 2.0

_HOOKS = {
    StreamingExecutor: "_metadata_fetcher _output_node _shutdown _callbacks _report_current_usage "
    "_refresh_progress_manager _update_stats_metrics _StatsManager create_cluster_autoscaler",
    streaming_executor_state.OpState: "_exception output_queue get_output_blocking",
    MapOperator: "_data_tasks _output_blocks_stats _map_transformer map_task_kwargs",
    ActorPoolMapOperator: "_data_context_ref _map_transformer_ref get_autoscaling_actor_pools",
    InputDataBuffer: "_estimated_num_output_bundles _get_next_inner has_execution_finished",
    ActorPoolStrategy: "max_concurrent_calls_per_actor",
    BlockMapTransformFn: "disable_block_shaping",
    ExecutionCallback: "on_execution_step",
    DataContext: "op_resource_reservation_enabled execution_no_progress_timeout_s",
}
"""The names that Ray's classes must use in their own code, or setting them would do nothing."""


def _require_hooks() -> None:
    for owner, hooks in _HOOKS.items():
        used = {*dir(owner)}
        for member in (value for base in owner.__mro__ for value in vars(base).values()):
            if code := getattr(inspect.unwrap(member), "__code__", None):
                used.update(code.co_names, code.co_varnames)
        if missing := {*hooks.split()} - used:
            raise ImportError(f"Ray {ray.__version__} has no {owner.__name__}.{min(missing)}")


_require_hooks()
_running: "weakref.WeakSet[_Execution]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_running.clear)
_starting = threading.Lock()


class _Execution(ExecutionCallback):
    """One execution, which gives a block for each ticket, in the order of the tickets.

    Ray's own backpressure and CPU budgets are off: the caller limits the open tickets.
    """

    def __init__(self, stages: Sequence[Stage]) -> None:
        self._session = internals.session()
        self._wake = threading.Event()
        self._closed = False
        context = _context()
        self._tickets = last = _Tickets(context)
        self._operators: list[MapOperator] = []
        for stage in stages:
            last = _operator(stage, last, context)
            self._operators.append(last)
        self._tickets.taker = self._operators[0]
        self.limit_tasks(stages[0].tasks)
        _silence_console()
        self._executor = _QuietExecutor(context, f"{_NAME}-{uuid.uuid4().hex[:8]}")
        # The threaded fetcher delivers each block a turn of the scheduling loop later.
        self._executor._metadata_fetcher = InlineMetadataFetcher()
        # Kept because dropping the iterator shuts the executor down.
        self._output = self._executor.execute(last, callbacks=[self])
        _running.add(self)
        # Registered anew so that it runs before Ray's own exit handler.
        atexit.unregister(_close_all)
        atexit.register(_close_all)

    @property
    def _is_connected(self) -> bool:
        return internals.session() == self._session

    @property
    def actor_marks(self) -> list[str]:
        return [operator.id for operator in self._operators]

    @property
    def lacks_actors(self) -> bool:
        return any(not pool.num_running_actors() for pool in self._actor_pools())

    def _actor_pools(self) -> list[Any]:
        return [pool for op in self._operators for pool in op.get_autoscaling_actor_pools()]

    def limit_tasks(self, most: int | None) -> None:
        self._tickets.most_tasks = most or math.inf

    def send(self, ticket: pa.Table) -> Future[ray.ObjectRef]:
        future: Future[ray.ObjectRef] = Future()
        entry = BlockEntry(ray.put(ticket), BlockMetadata(len(ticket), ticket.nbytes, None, None))
        self._tickets.queue.append((RefBundle([entry], schema=None, owns_blocks=True), future))
        self._wake.set()
        return future

    def failure(self) -> BaseException | None:
        if self._executor.is_alive():
            return None
        return self._executor._output_node[1]._exception or RuntimeError("Ray Data has stopped")

    def running(self) -> ray.ObjectRef | None:
        tasks = [task for op in self._operators for task in list(op._data_tasks.values())]
        return tasks[0].get_waitable().completed() if tasks else None

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._wake.set()
        if threading.current_thread() is self._executor:  # the garbage collector runs anywhere
            threading.Thread(target=self._shut_down, daemon=True).start()
        else:
            self._shut_down()

    def _shut_down(self) -> None:
        if self._is_connected:
            self._executor.join(_IDLE_TURN_SECONDS)
            for operator in self._operators:
                if not operator.get_autoscaling_actor_pools():
                    tasks = operator._data_tasks.values()
                    end_later([task.get_waitable().completed() for task in tasks])
                # Ray Data would cancel the running tasks at once, which can abort a worker.
                operator._data_tasks.clear()
            # Ray Data would let actors finish their queues, and hold their GPUs meanwhile.
            for pool in self._actor_pools():
                pool.shutdown(force=True)
            self._executor.shutdown(force=False)
        else:
            self._executor._shutdown = True  # any call into Ray would now start a new cluster
        self._executor._callbacks = []
        self._tickets.queue.clear()
        self._tickets.begun.clear()

    def on_execution_step(self, executor: StreamingExecutor) -> None:
        """Runs on the executor's thread, after each turn of its loop."""
        _, output = executor._output_node
        while output.output_queue.has_next(None):
            (block,) = output.get_output_blocking(None).block_refs
            ray.wait([block], timeout=0, fetch_local=True)  # starts the transfer from another node
            self._tickets.begun.popleft().set_result(block)
        for operator in self._operators:
            operator._output_blocks_stats.clear()  # Ray adds a record per block, without end
        if not any(operator.num_active_tasks() for operator in self._operators):
            # With no task to wait for, the loop would spin. Open tickets may await an actor.
            self._wake.wait(_IDLE_TURN_SECONDS if self._tickets.are_done else 0.02)
            self._wake.clear()
        if self._closed or not self._is_connected:
            raise InterruptedError("the execution was closed")


class RayDataExecutor(RayExecutor):
    scheduler = _Execution


class _QuietExecutor(StreamingExecutor):
    """An executor that asks the autoscaler for no nodes.

    Ray Data would ask by utilisation, and hold the nodes for minutes. Here, waiting tasks and
    actors are the only demand that the autoscaler sees.
    """

    def execute(self, *arguments: Any, **options: Any) -> Any:
        thread = threading.current_thread()

        def create(*arguments: Any, **options: Any) -> Any:
            is_ours = threading.current_thread() is thread
            return _NoRequests() if is_ours else theirs(*arguments, **options)

        def register(*arguments: Any, **options: Any) -> None:
            if threading.current_thread() is not thread:
                registers(*arguments, **options)

        with _starting:
            theirs = streaming_executor.create_cluster_autoscaler
            registers = (stats := streaming_executor._StatsManager).register_dataset_to_stats_actor
            with (
                mock.patch.object(streaming_executor, "create_cluster_autoscaler", create),
                mock.patch.object(stats, "register_dataset_to_stats_actor", register),
            ):
                return super().execute(*arguments, **options)

    def _update_stats_metrics(self, state: str, force_update: bool = False) -> None:
        """Skips Ray Data's metrics, whose actor delays the first batch. We publish our own."""

    def _report_current_usage(self) -> None:
        """Skips a report that only the progress bars, which are off, would show."""

    def _refresh_progress_manager(self, topology: Any) -> None:
        pass


class _NoRequests:
    def try_trigger_scaling(self) -> None:
        pass

    def on_executor_shutdown(self) -> None:
        pass

    def get_total_resources(self) -> ExecutionResources:
        return ExecutionResources.zero()


class _Tickets(InputDataBuffer):
    """The input of tickets. It also limits the first stage's tasks, as Ray's backpressure would."""

    taker: MapOperator
    most_tasks: float

    def __init__(self, context: DataContext) -> None:
        super().__init__(context, [])
        self.queue: deque[tuple[RefBundle, Future[ray.ObjectRef]]] = deque()
        self.begun: deque[Future[ray.ObjectRef]] = deque()
        self._estimated_num_output_bundles = None
        self._given = 0

    @property
    def are_done(self) -> bool:
        return not (self.queue or self.begun)

    def has_next(self) -> bool:
        while self.queue and self._given - self.taker.metrics.num_tasks_finished < self.most_tasks:
            if (future := self.queue[0][1]).running() or future.set_running_or_notify_cancel():
                return True
            self.queue.popleft()
        return False

    def _get_next_inner(self) -> RefBundle:
        self._given += 1
        self.begun.append(self.queue[0][1])
        return self.queue.popleft()[0]

    def has_execution_finished(self) -> bool:
        return False


def _context() -> DataContext:
    with warnings.catch_warnings(action="ignore"):  # it warns about its own defaults
        context = DataContext()
    context.execution_options.preserve_order = True
    context.op_resource_reservation_enabled = False
    context.set_config("backpressure_policies.enabled", [])
    context.execution_no_progress_timeout_s = -1
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    context.memory_usage_poll_interval_s = None
    context.enable_stats_summary_collection = False
    return context


def _operator(stage: Stage, upstream: Any, context: DataContext) -> MapOperator:
    function = None

    def run(blocks: Iterable[pa.Table], task: Any) -> Iterator[pa.Table]:
        nonlocal function
        function = function or ray.get(*task.kwargs["function"])
        return map(function, blocks)

    if not stage.actors:
        function = stage.function
    operator = MapOperator.create(
        MapTransformer([BlockMapTransformFn(run, disable_block_shaping=True)]),
        upstream,
        context,
        name=stage.name,
        compute_strategy=compute.strategy(stage.tasks, stage.actors),
        ray_remote_args=remote_options(stage),
        map_task_kwargs={"function": [ray.put(stage.function)]} if stage.actors else None,
    )
    if stage.actors:
        # By value, and the function with each call: Ray's native code warns on the console of
        # an actor whose constructor takes anything from the object store.
        operator._data_context_ref = context
        operator._map_transformer_ref = operator._map_transformer
    return operator


def _is_not_ours(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    ours = _NAME in message or _NAME in (record.threadName or "")
    return not (ours or message.startswith("Progress bars disabled"))


def _silence_console() -> None:
    """Keeps this execution off the console.

    Ray's log files and the user's own datasets are unchanged.
    """
    for handler in logging.getLogger("ray.data").handlers:
        if handler.name == "console":
            handler.addFilter(_is_not_ours)


def _close_all() -> None:
    for execution in list(_running):
        execution.close()
