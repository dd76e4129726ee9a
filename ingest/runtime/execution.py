"""One endless Ray Data execution that takes tickets while it runs.

A Dataset must know all its inputs before it starts, so this builds the operators directly. It
is the only file that knows Ray Data's internals.
"""

import atexit
import logging
import math
import threading
import time
import uuid
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any
from unittest import mock

import pyarrow as pa
import ray
from ray.data import ActorPoolStrategy, DataContext, TaskPoolStrategy
from ray.data._internal.execution import streaming_executor
from ray.data._internal.execution.execution_callback import ExecutionCallback
from ray.data._internal.execution.interfaces import BlockEntry, ExecutionResources, RefBundle
from ray.data._internal.execution.metadata_fetcher import InlineMetadataFetcher
from ray.data._internal.execution.operators.input_data_buffer import InputDataBuffer
from ray.data._internal.execution.operators.map_operator import MapOperator
from ray.data._internal.execution.operators.map_transformer import (
    BlockMapTransformFn,
    MapTransformer,
)
from ray.data._internal.execution.streaming_executor import StreamingExecutor
from ray.data.block import BlockMetadata
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ingest.runtime import cluster, console

CALLS_PER_ACTOR = 2
"""While one thread reads headers and draws in Python, the other's batch keeps the GPU busy."""

_NAME = "ingest-loader"
# Ray warns that these may go out of scope, but the operator keeps them.
_ACTOR_NOTICE = b"has constructor arguments in the object store"
# A sample that crashes its decoder would otherwise be retried for ever.
_RETRIES = 5
_IDLE_TURN_SECONDS = _STUCK_SECONDS = 2.0

_running: "weakref.WeakSet[Execution]" = weakref.WeakSet()
_starting = threading.Lock()


@dataclass(frozen=True)
class Stage:
    name: str
    function: Callable[[pa.Table], pa.Table]
    cpus: float
    tasks: int | None = None
    """The most that may be submitted at once."""
    avoid: tuple[str, ...] = ()
    """Node ids."""
    gpus: float = 0
    actors: tuple[int, int] | None = None
    """The least and most, if the stage is an actor pool."""
    memory: int = 0
    """Bytes for each task."""
    home: str | None = None
    """The node to run on while it has room."""

    def compute(self) -> ActorPoolStrategy | TaskPoolStrategy:
        if self.actors is None:
            return TaskPoolStrategy(self.tasks)
        least, most = self.actors
        return ActorPoolStrategy(
            min_size=least, max_size=most, max_concurrent_calls_per_actor=CALLS_PER_ACTOR
        )

    def remote_arguments(self) -> dict[str, Any]:
        # Ray Data would spread the work, and so keep an autoscaler from taking any node back.
        shared: dict[str, Any] = {"num_cpus": self.cpus, "scheduling_strategy": "DEFAULT"}
        if self.avoid:
            shared["label_selector"] = {"ray.io/node-id": f"!in({','.join(self.avoid)})"}
        elif self.home:
            shared["scheduling_strategy"] = NodeAffinitySchedulingStrategy(
                self.home, soft=True, _spill_on_unavailable=True
            )
        if self.actors:
            return {**shared, "num_gpus": self.gpus, "max_task_retries": _RETRIES}
        return {**shared, "max_retries": _RETRIES, "memory": self.memory or None}


class Execution(ExecutionCallback):
    """Blocks come back in the order of their tickets, one for one.

    Ray's own backpressure and CPU budgets are off: the caller limits the open tickets.
    """

    def __init__(self, stages: Sequence[Stage]) -> None:
        self._session = cluster.session()
        self._open: deque[Future[ray.ObjectRef]] = deque()
        self._wake = threading.Event()
        self._closed = False
        self._moved = time.monotonic()
        context = _context()
        self._tickets = last = _Tickets(context)
        self._operators: list[MapOperator] = []
        for stage in stages:
            last = _operator(stage, last, context)
            self._operators.append(last)
            if stage.actors:
                console.hide_retried_calls(stage.name)
        self._tickets.taker = self._operators[0]
        self.limit_tasks(stages[0].tasks)
        _silence_console()
        self._executor = _Executor(context, f"{_NAME}-{uuid.uuid4().hex[:8]}")
        # The threaded fetcher delivers each block a turn of the scheduling loop later.
        self._executor._metadata_fetcher = InlineMetadataFetcher()
        with console.without_lines(_ACTOR_NOTICE) if stages[-1].actors else nullcontext():
            # Kept because dropping the iterator shuts the executor down.
            self._output = self._executor.execute(last, callbacks=[self])
        _running.add(self)
        # Registered anew so that it runs before Ray's own exit handler.
        atexit.unregister(_close_all)
        atexit.register(_close_all)

    @property
    def is_connected(self) -> bool:
        return cluster.session() == self._session

    @property
    def operator_ids(self) -> list[str]:
        return [operator.id for operator in self._operators]

    @property
    def lacks_actors(self) -> bool:
        return any(not pool.num_running_actors() for pool in self._actor_pools())

    def _actor_pools(self) -> list[Any]:
        return [pool for op in self._operators for pool in op.get_autoscaling_actor_pools()]

    def limit_tasks(self, most: int | None) -> None:
        """Of the first stage."""
        self._tickets.most_tasks = most or math.inf

    def submit(self, ticket: pa.Table) -> Future[ray.ObjectRef]:
        future: Future[ray.ObjectRef] = Future()
        entry = BlockEntry(ray.put(ticket), BlockMetadata(len(ticket), ticket.nbytes, None, None))
        if not self._open:
            self._moved = time.monotonic()
        self._open.append(future)
        self._tickets.queue.append(RefBundle([entry], schema=None, owns_blocks=True))
        self._wake.set()
        return future

    def failure(self) -> BaseException | None:
        """Why no more blocks will come, if that is so."""
        if self._executor.is_alive():
            return None
        return self._executor._output_node[1]._exception or RuntimeError("Ray Data has stopped")

    def lend_cpu(self, seconds: float) -> None:
        """Wait through Ray, which frees the CPU of a task whose main thread does so."""
        tasks = [task for op in self._operators for task in list(op._data_tasks.values())]
        if tasks:
            ray.wait([tasks[0].get_waitable().completed()], timeout=seconds, fetch_local=False)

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
        if self.is_connected:
            self._executor.join(_IDLE_TURN_SECONDS)
            # Ray aborts this process if a task is cancelled just as it ends. So unless they are
            # stuck, the few open tasks are left to finish.
            if time.monotonic() - self._moved < _STUCK_SECONDS:
                for operator in self._operators:
                    operator._data_tasks.clear()
            # Ray Data would let actors finish their queues, and hold their GPUs meanwhile.
            for pool in self._actor_pools():
                pool.shutdown(force=True)
            self._executor.shutdown(force=False)
        else:
            self._executor._shutdown = True  # any call into Ray would now start a new cluster
        self._executor._callbacks = []
        self._tickets.queue.clear()
        self._open.clear()

    def on_execution_step(self, executor: StreamingExecutor) -> None:
        """Runs on the executor's thread, after each turn of its loop."""
        _, output = executor._output_node
        while output.output_queue.has_next(None):
            (block,) = output.get_output_blocking(None).block_refs
            ray.wait([block], timeout=0, fetch_local=True)  # starts the transfer from another node
            self._open.popleft().set_result(block)
            self._moved = time.monotonic()
        for operator in self._operators:
            operator._output_blocks_stats.clear()  # Ray adds a record per block, without end
        if not any(operator.num_active_tasks() for operator in self._operators):
            # With no task to wait for, the loop would spin. Open tickets may await an actor.
            self._wake.wait(0.02 if self._open else _IDLE_TURN_SECONDS)
            self._wake.clear()
        if self._closed or not self.is_connected:
            raise InterruptedError("the execution was closed")


class _Executor(StreamingExecutor):
    """Ray Data would ask for nodes by utilisation, and hold them for minutes after.

    Here, waiting tasks and actors are the only demand that the cluster's autoscaler sees.
    """

    def execute(self, *arguments: Any, **options: Any) -> Any:
        theirs, thread = streaming_executor.create_cluster_autoscaler, threading.current_thread()

        def create(*arguments: Any, **options: Any) -> Any:
            is_ours = threading.current_thread() is thread
            return _NoRequests() if is_ours else theirs(*arguments, **options)

        with _starting, mock.patch.object(streaming_executor, "create_cluster_autoscaler", create):
            return super().execute(*arguments, **options)

    def _report_current_usage(self) -> None:
        """Only the progress bars, which are off, would show it."""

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
    """It also limits the first stage's tasks, which Ray does only as part of its backpressure."""

    taker: MapOperator
    most_tasks: float

    def __init__(self, context: DataContext) -> None:
        super().__init__(context, [])
        self.queue: deque[RefBundle] = deque()
        self._estimated_num_output_bundles = None
        self._given = 0

    def has_next(self) -> bool:
        unfinished = self._given - self.taker.metrics.num_tasks_finished
        return bool(self.queue) and unfinished < self.most_tasks

    def _get_next_inner(self) -> RefBundle:
        self._given += 1
        return self.queue.popleft()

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
    function = stage.function

    def run(blocks: Iterable[pa.Table], task: Any) -> Iterator[pa.Table]:
        return map(function, blocks)

    return MapOperator.create(
        MapTransformer([BlockMapTransformFn(run, disable_block_shaping=True)]),
        upstream,
        context,
        name=stage.name,
        compute_strategy=stage.compute(),
        ray_remote_args=stage.remote_arguments(),
    )


def _is_not_ours(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    ours = _NAME in message or _NAME in (record.threadName or "")
    return not (ours or message.startswith("Progress bars disabled"))


def _silence_console() -> None:
    """Ray's log files keep everything, and the user's own datasets log as before."""
    for handler in logging.getLogger("ray.data").handlers:
        if handler.name == "console":
            handler.addFilter(_is_not_ours)


def _close_all() -> None:
    for execution in list(_running):
        execution.close()
