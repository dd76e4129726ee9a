"""Stages as Ray's own tasks and actors, through its public calls alone."""

import math
import queue
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
import ray

from ingest.runtime.executor import CALLS_PER_ACTOR, Stage
from ingest.runtime.ray import internals
from ingest.runtime.ray.base import RayExecutor, remote_options
from ingest.runtime.ray.tasks import end_later

_IDLE_ACTOR_SECONDS = 2.0
_CALLS_IN_FLIGHT = 2 * CALLS_PER_ACTOR

PendingBlock = tuple[pa.Table | ray.ObjectRef, Future[ray.ObjectRef]]
Event = Callable[[], None]


def _run(function: Callable[[pa.Table], pa.Table], table: pa.Table) -> tuple[pa.Table, None]:
    """Runs a stage. Its second result says that the block is done, without fetching it."""
    return function(table), None


class _Runner:
    """An actor that gets its function with each call, as Ray warns of one in a constructor."""

    _function = None

    def start(self) -> None:
        pass

    def run(self, function: list[ray.ObjectRef], table: pa.Table) -> tuple[pa.Table, None]:
        self._function = self._function or ray.get(*function)
        return _run(self._function, table)


@dataclass(eq=False)
class _Actor:
    name: str
    handle: Any
    calls: float = math.inf
    """The number of calls under way. An actor that has not started takes none."""
    used: float = math.inf


class _Lane:
    """One stage: the jobs that wait for it, and the tasks or actors that do them."""

    def __init__(self, stage: Stage, after: Callable[[ray.ObjectRef, Event], None]) -> None:
        self._stage = stage
        self._after = after
        self._function = ray.put(stage.function)
        self.waiting: deque[PendingBlock] = deque()
        self.running: set[ray.ObjectRef] = set()
        self.actors: list[_Actor] = []
        self.most_tasks = stage.tasks or math.inf
        self.following: _Lane | None = None
        if stage.actors:
            options = {"max_concurrency": CALLS_PER_ACTOR, **remote_options(stage)}
            self._remote = ray.remote(**options)(type(stage.name, (_Runner,), {}))
        else:
            self._remote = ray.remote(num_returns=2, name=stage.name, **remote_options(stage))(_run)

    def advance(self) -> None:
        if self._stage.actors:
            self._advance_actors(*self._stage.actors)
            return
        while len(self.running) < self.most_tasks and (job := self._next()):
            self._watch(self._remote.remote(self._function, job[0]), job[1], None)

    def close(self) -> None:
        if not self._stage.actors:
            end_later([*self.running])
        for actor in self.actors:
            ray.kill(actor.handle)

    def _advance_actors(self, least: int, most: int) -> None:
        while len(self.actors) < least:
            self._add_actor()
        while (actor := min(self.actors, key=lambda a: a.calls)).calls < _CALLS_IN_FLIGHT:
            if (job := self._next()) is None:
                break
            actor.calls += 1
            call = actor.handle.run.options(num_returns=2)
            self._watch(call.remote([self._function], job[0]), job[1], actor)
        if (
            all(CALLS_PER_ACTOR <= a.calls < math.inf for a in self.actors)
            and len(self.actors) < most
        ):
            self._add_actor()
        for actor in self.actors[least:]:
            is_idle = not actor.calls and time.monotonic() - actor.used > _IDLE_ACTOR_SECONDS
            if is_idle or (actor.calls == math.inf and not self.running):
                self.actors.remove(actor)
                ray.kill(actor.handle)

    def _add_actor(self) -> None:
        name = f"{self._stage.name}-{uuid.uuid4().hex}"
        self.actors.append(actor := _Actor(name, self._remote.options(name=name).remote()))

        def started() -> None:
            actor.calls, actor.used = 0, time.monotonic()

        self._after(actor.handle.start.remote(), started)

    def _next(self) -> PendingBlock | None:
        while self.waiting:
            _, future = job = self.waiting.popleft()
            if future.running() or future.set_running_or_notify_cancel():
                return job
        return None

    def _watch(
        self, results: list[ray.ObjectRef], future: Future[Any], actor: _Actor | None
    ) -> None:
        block, done = results

        def finished() -> None:
            self.running.remove(done)
            if actor:
                actor.calls, actor.used = actor.calls - 1, time.monotonic()
            # A failure is the block's value, and passes through later stages to whoever takes it.
            if self.following:
                self.following.waiting.append((block, future))
            else:
                ray.wait([block], timeout=0, fetch_local=True)  # starts the transfer
                future.set_result(block)

        self.running.add(done)
        self._after(done, finished)


class _Dispatcher:
    """One thread owns the lanes, and sleeps until a ticket comes or a call ends."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self._session = internals.session()
        self._events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._lanes = [_Lane(stage, self._after) for stage in stages]
        for lane, following in zip(self._lanes, self._lanes[1:], strict=False):
            lane.following = following
        self._failure: BaseException | None = None
        self._thread = threading.Thread(target=self._loop, name="ingest-dispatch", daemon=True)
        self._thread.start()

    @property
    def actor_marks(self) -> list[str]:
        return [actor.name for lane in self._lanes for actor in list(lane.actors)]

    @property
    def lacks_actors(self) -> bool:
        pools = (list(lane.actors) for lane in self._lanes if lane.actors)
        return any(all(actor.calls == math.inf for actor in pool) for pool in pools)

    def send(self, ticket: pa.Table) -> Future[ray.ObjectRef]:
        future: Future[ray.ObjectRef] = Future()
        self._events.put(partial(self._lanes[0].waiting.append, (ticket, future)))
        return future

    def limit_tasks(self, most: int | None) -> None:
        self._events.put(partial(setattr, self._lanes[0], "most_tasks", most or math.inf))

    def running(self) -> ray.ObjectRef | None:
        return next((done for lane in self._lanes for done in list(lane.running)), None)

    def failure(self) -> BaseException | None:
        return None if self._thread.is_alive() else self._failure or RuntimeError("Ray has stopped")

    def close(self) -> None:
        self._events.put(None)
        if threading.current_thread() is not self._thread:  # the garbage collector runs anywhere
            self._thread.join(_IDLE_ACTOR_SECONDS)

    def _after(self, done: ray.ObjectRef, event: Event) -> None:
        done.future().add_done_callback(lambda _: self._events.put(event))

    def _loop(self) -> None:
        try:
            # Once Ray is shut down, any call into it would start a new cluster.
            while internals.session() == self._session:
                for lane in self._lanes:
                    lane.advance()
                with suppress(queue.Empty):
                    event = self._events.get(timeout=_IDLE_ACTOR_SECONDS)
                    if internals.session() != self._session:
                        break
                    if event is None:
                        for lane in self._lanes:
                            lane.close()
                        break
                    event()
        except Exception as error:
            self._failure = error
        self._lanes.clear()


class RayCoreExecutor(RayExecutor):
    scheduler = _Dispatcher
