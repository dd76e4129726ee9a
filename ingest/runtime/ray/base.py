"""What the executors on Ray share: following the cluster, so that no wait is a silent one."""

import contextlib
import re
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar, Protocol

import pyarrow as pa
import ray
import tenacity

from actors.blocks.failures import BackendBroken
from actors.process import heartbeat
from ingest.errors import ClusterError
from ingest.runtime.executor import RETRIES, ClusterChanged, Planner, Stage, WorkerDied
from ingest.runtime.ray import cluster, internals
from ingest.runtime.ray.metrics import Metrics
from ingest.runtime.ray.tasks import on_other_nodes
from ingest.runtime.receiver import Receiver
from ingest.runtime.resources import shortage
from ingest.runtime.shipment import pickled_stages

START_TIMEOUT_SECONDS = 20 * 60
"""How long to wait for an autoscaler to add a node, or for a pool's first actor to start."""
_POLL_SECONDS = 0.25
_SURVEY_SECONDS = 2.0
_PROBE_SECONDS = 15.0
Sent = Future[ray.ObjectRef]
"""The handle of a ticket. It gives the block's reference once the block is made."""

_DEATHS = (
    ray.exceptions.WorkerCrashedError,
    ray.exceptions.OutOfMemoryError,
    ray.exceptions.ActorUnavailableError,
    ray.exceptions.RayActorError,
    ray.exceptions.NodeDiedError,
    ray.exceptions.ObjectLostError,
    ray.exceptions.LocalRayletDiedError,
)


class Scheduler(Protocol):
    """Runs fixed stages, and is replaced when they no longer fit the cluster."""

    def __init__(self, stages: Sequence[Stage]) -> None: ...

    @property
    def actor_marks(self) -> Collection[str]:
        """The names or labels of its own actors."""

    @property
    def lacks_actors(self) -> bool: ...

    def send(self, ticket: pa.Table) -> Future[ray.ObjectRef]:
        """Starts work on a ticket. The future may be cancelled until that work has begun."""

    def limit_tasks(self, most: int | None) -> None:
        """Limits how many tasks of the first stage may run at once."""

    def running(self) -> ray.ObjectRef | None:
        """Returns a reference that is ready when some running task ends, or None."""

    def failure(self) -> BaseException | None:
        """Returns why no more blocks will come, if that is so."""

    def close(self) -> None: ...


def remote_options(stage: Stage) -> dict[str, Any]:
    # Ray Data would spread the work, and so keep an autoscaler from taking any node back.
    shared: dict[str, Any] = {"num_cpus": stage.cpus, "scheduling_strategy": "DEFAULT"}
    if stage.avoid:
        shared["label_selector"] = {"ray.io/node-id": f"!in({','.join(stage.avoid)})"}
    elif stage.home:
        shared["scheduling_strategy"] = internals.preferring(stage.home)
    if stage.actors:
        return {**shared, "num_gpus": stage.gpus, "max_restarts": -1, "max_task_retries": RETRIES}
    return {**shared, "max_retries": RETRIES, "memory": stage.memory or None}


class RayExecutor:
    scheduler: ClassVar[type[Scheduler]]
    works_ahead = True

    def __init__(self, planner: Planner) -> None:
        cluster.connect()
        self._planner, self._session = planner, internals.session()
        self._submitting = threading.RLock()
        self._closed = self._was_late = False
        self._looked = time.monotonic()
        self.fetch_seconds = 0.0
        self._start()
        self._receiver: Receiver[ray.ObjectRef] = Receiver(self.plan, ray.get)

    @property
    def is_usable(self) -> bool:
        return internals.session() == self._session

    def submit(self, ticket: pa.Table) -> Sent:
        with self._submitting, _explained():
            self._require_open()
            sent = self._scheduler.send(ticket)
            self._receiver.expect(sent)
        return sent

    def take(self, handle: Sent) -> Any:
        self._require_open()
        started = surveyed = time.monotonic()
        received = self._receiver.take(handle)
        self._was_late |= not (received or handle).done()
        self._follow_cluster()
        while (block := self._poll(handle, received)) is None:
            self._require_open()
            now = time.monotonic()
            if now - surveyed > _SURVEY_SECONDS:
                surveyed = now
                self._check_room(waited=now - started)
        return block

    def cancel(self, handle: Sent) -> None:
        handle.cancel()
        self._receiver.forget(handle)

    def publish(self, stats: Mapping[str, Any], tags: dict[str, str]) -> None:
        self._metrics.set(stats, tags)

    def progress_marks(self, owner: str) -> list[heartbeat.ProgressMark]:
        look = partial(heartbeat.on_this_node, cluster.scratch(), owner)
        answers = [look(), *(marks for _, marks in on_other_nodes(look, _PROBE_SECONDS))]
        return [mark for marks in answers for mark in marks]

    def hold_up(self) -> str:
        return f"no worker is making it, and {cluster.survey().arithmetic('CPU')}"

    def close(self) -> None:
        with self._submitting:
            was_closed, self._closed = self._closed, True
        if not was_closed:
            self._scheduler.close()
            self._receiver.close()

    def _require_open(self) -> None:
        if self._closed or not self.is_usable:  # any call into Ray would start a new one
            raise ClusterError("the loader was closed, or Ray was shut down")

    @cached_property
    def _metrics(self) -> Metrics:
        return Metrics()

    # The actors of a loader that was just closed take a moment to die.
    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(ClusterError),
        stop=tenacity.stop_after_delay(1),
        wait=tenacity.wait_fixed(0.1),
        reraise=True,
    )
    def _start(self) -> None:
        found = cluster.survey()
        plan = self._planner(found)
        if not found.autoscales and (lack := shortage(plan.stages, found)):
            raise ClusterError(lack)
        pickled_stages(plan.stages, ray.cloudpickle.dumps)
        self.plan, self._planned_cpus = plan, found.sum("CPU")
        with _explained():
            self._scheduler = self.scheduler(plan.stages)
        for stage in plan.stages:
            if stage.actors:
                internals.hide_retried_calls(stage.name)

    def _follow_cluster(self) -> None:
        """Resizes the plan. New nodes count only while blocks are late, so idle ones can go."""
        if time.monotonic() - self._looked < _SURVEY_SECONDS or cluster.is_private():
            return
        was_late, self._was_late, self._looked = self._was_late, False, time.monotonic()
        cpus = ray.cluster_resources().get("CPU", 0)
        if cpus < self._planned_cpus or (cpus > self._planned_cpus and was_late):
            new = self._planner(cluster.survey(without=self._scheduler.actor_marks))
            self._planned_cpus = cpus
            self.plan = replace(self.plan, open_tickets=new.open_tickets, open_bytes=new.open_bytes)
            self._scheduler.limit_tasks(new.stages[0].tasks)

    def _poll(self, sent: Sent, received: Future[Any] | None) -> Any:
        awaited = received or sent
        if not awaited.done() and _is_tasks_main_thread() and (task := self._scheduler.running()):
            # Ray lends this task's CPU to others while it waits.
            ray.wait([task], timeout=_POLL_SECONDS, fetch_local=False)
        if not wait([awaited], _POLL_SECONDS).done:
            if (failure := self._scheduler.failure()) and not awaited.done():
                raise _explain(failure)
            return None
        try:
            if received:
                return received.result()
            started = time.perf_counter()
            try:
                table = ray.get(sent.result(), timeout=_POLL_SECONDS)
            finally:
                self.fetch_seconds += time.perf_counter() - started
            return self.plan.receive(table)
        except ray.exceptions.GetTimeoutError:  # on its way, or being made again after a loss
            return None
        except (ray.exceptions.RayError, BackendBroken) as error:
            raise _explain(error) from None

    def _check_room(self, waited: float) -> None:
        """Raises an error if trainers have come or nodes gone, so that the plan has no room."""
        found = cluster.survey(without=self._scheduler.actor_marks)
        lack = shortage(self.plan.stages, found)
        if lack and not (found.autoscales and shortage(self._planner(found).stages, found)):
            raise ClusterChanged(lack)
        if waited > START_TIMEOUT_SECONDS and (lack or self._scheduler.lacks_actors):
            raise ClusterError(
                f"no decode worker could start in {waited / 60:.0f} minutes: "
                + (lack or f"no one GPU has enough left; {found.arithmetic('GPU')}")
            )


def _is_tasks_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread() and internals.is_task()


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except ray.exceptions.RayError as error:
        raise _explain(error) from None


def _explain(failure: BaseException) -> ClusterError:
    # A later stage wraps the death of an earlier one's worker.
    if isinstance(cause := getattr(failure, "cause", None) or failure, _DEATHS):
        return WorkerDied(str(cause).strip().splitlines()[0])
    if isinstance(cause, ray.exceptions.OutOfDiskError):
        return ClusterError(
            "Ray's object store is full, and so is the disk that it spills to. Free that disk, "
            "set RAY_TMPDIR to another, or give Ray more object_store_memory"
        )
    # The last line that names an error: Ray puts traces before it, and advice after.
    lines = re.findall(r"^[\w.]*(?:Error|Exception|Broken): .*", str(failure), re.MULTILINE)
    message = f"decoding stopped: {lines[-1] if lines else failure}"
    if "ModuleNotFoundError" in message:
        message += ". Install it on every node, or ship it in the job's runtime_env"
    if isinstance(failure, BackendBroken):
        message += f". {BackendBroken.remedy}"
    return ClusterError(message)
