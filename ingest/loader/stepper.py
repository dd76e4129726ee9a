"""One rank's cursor over an executor. A loader shares one with its framework adapters."""

import copy
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ingest import arguments
from ingest.errors import ConfigError, IngestError
from ingest.loader.error_budget import ErrorBudget
from ingest.loader.finishing_ahead import Finish
from ingest.loader.planner import LoaderPlanner
from ingest.loader.prefetcher import Prefetcher
from ingest.order.batcher import Batcher, Batching
from ingest.order.cursor import Cursor
from ingest.order.state import Place
from ingest.pipeline.block import Rows
from ingest.pipeline.bound import BoundRecipe
from ingest.pipeline.collate import RawBatch, blank
from ingest.pipeline.pipeline import Pipeline
from ingest.pipeline.tickets import TicketWriter
from ingest.pool import Pool
from ingest.runtime import fork, ranks
from ingest.runtime.executor import Executor
from ingest.runtime.supervisor import Supervisor
from ingest.sources.source import Source
from ingest.sources.wrappers.in_memory import InMemory
from ingest.stats import Meter, Stats, Times

T = TypeVar("T")
_PUBLISH_SECONDS = 5
_CLOSE_SECONDS = 2
_BUSY_SECONDS = 0.01
"""If the trainer's step takes this long, the next batch is finished during that step."""
_CLOSED = "the loader was closed during this iteration; start another"
_steppers: "weakref.WeakSet[Stepper]" = weakref.WeakSet()


@dataclass(eq=False)
class Stepper:
    source: Source
    recipe: BoundRecipe
    batching: Batching
    pool: Pool
    budget: ErrorBudget
    given_rank: ranks.Rank | None
    keeps_samples: bool
    sample_timeout: float | None = None
    meter: Meter = field(default_factory=Meter)
    closings: int = 0
    failure: IngestError | None = None
    """The latest error, kept because tf.data raises its own type instead."""

    def __post_init__(self) -> None:
        self._known_cursor: Cursor | None = None
        self._last_place: Place | None = None
        self._start_unopened()
        # Raises now if a step cannot be filled; more ranks would only make it larger.
        self.batching.batcher(*self.given_rank or ranks.ALONE)

    def _start_unopened(self) -> None:
        _steppers.add(self)
        self.lock = threading.RLock()
        """The lock on the prefetcher, which tf.data calls from threads of its own."""
        self._found_rank = self.given_rank
        self._prefetcher: Prefetcher | None = None
        self._published = 0.0
        self.destination: str | None = None
        """The torch device that batches go to. It is read when the workers start."""

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the workers out, so that a copy keeps the position and finds its own rank."""
        own = ("lock", "_prefetcher", "_close_prefetcher")
        return {name: value for name, value in vars(self).items() if name not in own}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)
        self._start_unopened()

    @property
    def rank(self) -> ranks.Rank:
        # Looked for until found: `len(loader)` is often asked before the process group exists.
        self._found_rank = self._found_rank or ranks.find()
        return self._found_rank or ranks.ALONE

    @property
    def cursor(self) -> Cursor:
        rank, before = self.rank, self._known_cursor
        if before is not None and (before.batcher.rank, before.batcher.world_size) == rank:
            return before
        self._stop()
        # In evaluation, asking again and again for the first batch is a way to watch it.
        limits_looks = self.recipe.settings.train or self.batching.stream.shuffle
        cursor = Cursor(self.batching.batcher(*rank), limits_looks=limits_looks)
        if before is not None:
            cursor.adopt(before)
        self._known_cursor = cursor
        return cursor

    @property
    def pipeline(self) -> Pipeline:
        """The pipeline without a reader, which is enough to collate and finish."""
        return Pipeline(self.recipe)

    @property
    def steps(self) -> int:
        """The steps of the whole current epoch."""
        cursor = self.cursor
        return cursor.batcher.steps_in(cursor.place.epoch)

    def set_epoch(self, epoch: int, *, step: int | None = None) -> None:
        cursor = self.cursor
        epoch = arguments.integer("epoch", epoch, least=0)
        if step is None and epoch == cursor.place.epoch:
            return
        step = arguments.integer("step", 0 if step is None else step, least=0)
        if step > (steps := cursor.batcher.steps_in(epoch)):
            raise ConfigError(f"step {step} lies beyond an epoch of {steps} steps")
        if step == steps:
            epoch, step = epoch + 1, 0
        cursor.move_to(cursor.batcher.seek(cursor.place, epoch, step))

    def state_dict(self) -> dict[str, Any]:
        cursor = self.cursor
        return cursor.batcher.save(cursor.place, self.source.catalog.fingerprint)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        cursor = self.cursor
        cursor.move_to(cursor.batcher.restore(state, self.source.catalog.fingerprint))

    def iterate(self, finish: Callable[[Any], T], on_host: Finish | None = None) -> Iterator[T]:
        yield from self.cursor.iterate(lambda place: self.produce(place, finish, on_host))

    def produce(self, place: Place, finish: Callable[[Any], T], on_host: Finish | None = None) -> T:
        """Returns the batch at this place. The cursor does not move.

        `on_host` comes before `finish`, and another thread may run it ahead of time.
        """
        started = time.perf_counter()
        try:
            with self.lock:
                is_cold = self._prefetcher is None or self._last_place is None
                prefetcher = self._open()
                raw, times = self._collate(prefetcher, place)
                follows = (self._last_place or ())[:2] == (place.epoch, place.step - 1)
                made = prefetcher.finishing.take(place, on_host, raw) if on_host else raw
                if on_host and follows and started - self.meter.handed_out > _BUSY_SECONDS:
                    self._finish_ahead(prefetcher, prefetcher.batcher.after(place), on_host)
            batch = finish(made)
        except IngestError as error:
            self.failure = copy.copy(error)  # without the trace, which would keep blocks alive
            raise
        self._last_place = place
        samples = int((raw.index >= 0).sum())
        self.meter.record(started, times, samples, is_cold=is_cold, follows=follows)
        self.meter.dropped += prefetcher.batcher.left_out(place)
        ends_long_epoch = place.step + 1 == prefetcher.batcher.steps_in(place.epoch) > 8
        if ends_long_epoch or started > self._published + _PUBLISH_SECONDS:
            self._publish(prefetcher.executor, 0)
            self._published = started
        return batch

    def stats(self) -> Stats:
        number, size = self._found_rank or ranks.ALONE
        return self.meter.stats(rank=number, world_size=size, skipped=len(self.budget.skipped))

    def example(self) -> RawBatch:
        with self.lock:
            return self._open().example()

    @property
    def may_call_user_here(self) -> bool:
        """Whether `produce` may run the user's own code in this process."""
        with self.lock:
            executor = self._open().executor
        return not (executor.works_ahead and executor.plan.receives_ahead)

    def close(self) -> None:
        """Stops the workers.

        Any thread may call it, and one that is waiting for a batch gets an error.
        """
        self.closings += 1
        self._stop()
        if (lock := self.lock).acquire(timeout=_CLOSE_SECONDS):
            self._stop()  # another thread may just have started workers
            lock.release()
        else:  # a user's function is stuck in that thread
            self.lock = threading.RLock()

    def leave_to_parent(self) -> None:
        """Forgets the workers in a forked child, which keeps only the position."""
        if self._prefetcher is not None:
            self._close_prefetcher.detach()
            fork.keep_for_ever(self._prefetcher)
        self._prefetcher, self.lock = None, threading.RLock()

    def _publish(self, executor: Executor, stalled: float) -> None:
        use = "train" if self.recipe.settings.train else "eval"
        stats, self._published = self.stats(), 0.0
        tags = {"rank": str(stats["rank"]), "loader": use}
        executor.publish({**stats, "stalled_seconds": stalled}, tags)

    def _collate(self, prefetcher: Prefetcher, place: Place) -> tuple[RawBatch, Times]:
        try:
            rows, times = prefetcher.rows(place)
            self.budget.charge(rows)
            self.meter.count_places(rows.block.on_host, rows.good())
            self.meter.note_core(rows.block.why_no_core)
            batcher = prefetcher.batcher
            if not rows.good():
                return blank(prefetcher.example(batcher.bucket(place)), batcher.rows(place)), times
            return self._batch_of(rows, batcher, place), times
        except Exception:
            if self._prefetcher is not prefetcher:
                raise ConfigError(_CLOSED) from None
            self._stop()  # so that another attempt reads again, and nothing runs on meanwhile
            raise

    def _batch_of(self, rows: Rows, batcher: Batcher, place: Place) -> RawBatch:
        raw = self.pipeline.collate(rows, batcher.rows(place), self.source.name)
        raw.index[batcher.copies_from(place) :] = -1
        return raw

    def _finish_ahead(self, prefetcher: Prefetcher, place: Place, finish: Finish) -> None:
        if any(step.calls_user_code for step in self.recipe.on_batches):
            return
        with suppress(IngestError):  # it is raised at its own step
            if rows := prefetcher.rows_if_ready(place):
                raw = self._batch_of(rows, prefetcher.batcher, place)
                prefetcher.finishing.begin(place, finish, raw)

    def _open(self) -> Prefetcher:
        prefetcher, closings = self._prefetcher, self.closings
        if prefetcher is None or not prefetcher.executor.is_usable:
            self._stop()
            batcher, catalog = self.cursor.batcher, self.source.catalog
            catalog = InMemory(catalog) if self.keeps_samples else catalog
            pipeline = Pipeline.of(catalog, self.recipe)
            planner = LoaderPlanner(
                pipeline, catalog.waits, self.pool, batcher.world_size, self.destination
            )
            # A strong reference would keep a dropped loader alive.
            publish = weakref.WeakMethod(self._publish)
            supervisor = Supervisor(
                planner,
                catalog.name,
                in_process=self.pool.is_in_process,
                needs_ray=self.pool.needs_ray(has_own_gpu="cuda" in (self.destination or "")),
                timeout=self.sample_timeout,
                tolerated=self.budget.limit,
                report=lambda *stall: (method := publish()) and method(*stall),
            )
            write = TicketWriter(catalog, self.recipe.partners)
            prefetcher = Prefetcher(supervisor, pipeline, write, batcher)
            self._close_prefetcher = weakref.finalize(self, prefetcher.close)
            self._prefetcher = prefetcher
            if self.closings != closings:
                self._stop()
                raise ConfigError(_CLOSED)
        return prefetcher

    def _stop(self) -> None:
        if self._prefetcher is not None:
            self._prefetcher = None
            self._close_prefetcher()


def _after_fork() -> None:
    for stepper in _steppers:
        stepper.leave_to_parent()


os.register_at_fork(after_in_child=_after_fork)
