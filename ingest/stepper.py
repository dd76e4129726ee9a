"""One rank's cursor over an executor. A loader and its faces for the frameworks share one."""

import copy
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from ingest import arguments
from ingest.batches.assembly import RawBatch
from ingest.batches.skipping import ErrorBudget
from ingest.errors import ConfigError, IngestError
from ingest.order import state as saved_state
from ingest.order.cursor import Cursor
from ingest.order.schedule import Passes, Pieces, Place, Schedule
from ingest.order.stream import Stream
from ingest.pool import Pool
from ingest.recipes.bound import BoundRecipe
from ingest.runtime import forking, ranks
from ingest.runtime.executor import Executor
from ingest.runtime.guard import Guard
from ingest.runtime.plan import LoaderPlanner
from ingest.runtime.prefetching import Prefetcher
from ingest.runtime.tickets import TicketWriter
from ingest.sources.source import Source
from ingest.sources.wrappers.in_memory import InMemory
from ingest.sources.wrappers.partnered import with_partners
from ingest.stats import Meter, Stats, Times

T = TypeVar("T")
_PUBLISH_SECONDS = 5
_CLOSE_SECONDS = 2
_CLOSED = "the loader was closed during this iteration; start another"
_steppers: "weakref.WeakSet[Stepper]" = weakref.WeakSet()


@dataclass(eq=False)
class Stepper:
    source: Source
    recipe: BoundRecipe
    stream: Stream
    batch_size: int
    last: Literal["drop", "short", "pad"]
    steps_per_epoch: int | None
    pool: Pool
    budget: ErrorBudget
    given_rank: ranks.Rank | None
    keeps_samples: bool
    global_batch: int | None = None
    """If set, it holds on any number of ranks, whose batches may then differ by a row."""
    sample_timeout: float | None = None
    steps_ahead: int | None = None
    """The most that are prefetched, if the user has set a bound."""
    meter: Meter = field(default_factory=Meter)
    closings: int = 0
    failure: IngestError | None = None
    """The latest, as itself: tf.data raises its own type instead."""

    def __post_init__(self) -> None:
        self._known_cursor: Cursor | None = None
        self._last_place: Place | None = None
        self._start_unopened()
        # Raises now if a step cannot be filled; more ranks would only make it larger.
        self._schedule(self.batch_size * (self.given_rank or ranks.ALONE).world_size)

    def _start_unopened(self) -> None:
        _steppers.add(self)
        self.lock = threading.RLock()
        """tf.data fetches from threads of its own."""
        self._found_rank = self.given_rank
        self._prefetcher: Prefetcher | None = None
        self._published = 0.0
        self.destination: str | None = None
        """The torch device that batches go to. It counts when the workers start."""

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the position but no workers, and finds its own rank."""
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
        global_batch = self.global_batch or self.batch_size * self.rank.world_size
        before = self._known_cursor
        if before is not None and before.schedule.global_batch == global_batch:
            return before
        self._stop()
        # In evaluation, asking again and again for the first batch is a way to watch it.
        limits_looks = self.recipe.settings.train or self.stream.shuffle
        cursor = Cursor(self._schedule(global_batch), limits_looks=limits_looks)
        if before is not None:
            cursor.adopt(before)
        self._known_cursor = cursor
        return cursor

    @property
    def fixed_batch_size(self) -> int | None:
        global_batch = self.cursor.schedule.global_batch
        # After a resume on another global batch, even a source that divides evenly may end short.
        offsets = len(self.source), self.cursor.upcoming().position
        is_full = self.steps_per_epoch or not any(offset % global_batch for offset in offsets)
        if global_batch != self.batch_size * self.rank.world_size:
            return None
        return self.batch_size if is_full or self.last != "short" else None

    def set_epoch(self, epoch: int, *, step: int | None = None) -> None:
        cursor = self.cursor
        epoch, steps = arguments.integer("epoch", epoch, least=0), cursor.schedule.steps
        if step is None and epoch == cursor.place.epoch:
            return
        step = arguments.integer("step", 0 if step is None else step, least=0)
        if step > steps:
            raise ConfigError(f"step {step} lies beyond an epoch of {steps} steps")
        if step == steps:
            epoch, step = epoch + 1, 0
        cursor.move_to(cursor.schedule.seek(cursor.place, epoch, step))

    def state_dict(self) -> dict[str, Any]:
        return saved_state.save(self._identity(), self.cursor.place, self.steps_per_epoch)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        place, steps = saved_state.load(state, self._identity(), self.steps_per_epoch)
        cursor = self.cursor
        cursor.move_to(cursor.schedule.adopt(place, steps or cursor.schedule.steps))

    def iterate(self, finish: Callable[[RawBatch], T]) -> Iterator[T]:
        yield from self.cursor.iterate(lambda place: self.produce(place, finish))

    def produce(self, place: Place, finish: Callable[[RawBatch], T]) -> T:
        """The batch at this place. The cursor does not move."""
        started = time.perf_counter()
        try:
            with self.lock:
                is_cold = self._prefetcher is None or self._last_place is None
                prefetcher = self._open()
                raw, times = self._assemble(prefetcher, place)
            batch = finish(raw)
        except IngestError as error:
            self.failure = copy.copy(error)  # without the trace, which would keep blocks alive
            raise
        before, self._last_place = self._last_place, place
        follows = before is not None and before[:2] == (place.epoch, place.step - 1)
        samples = int((raw.index >= 0).sum())
        self.meter.record(started, times, samples, is_cold=is_cold, follows=follows)
        ends_long_epoch = place.step + 1 == self.cursor.schedule.steps > 8
        if ends_long_epoch or started > self._published + _PUBLISH_SECONDS:
            self._publish(prefetcher.executor, 0)
            self._published = started
        return batch

    def stats(self) -> Stats:
        number, size = self._found_rank or ranks.ALONE
        return self.meter.stats(rank=number, world_size=size, skipped=len(self.budget.skipped))

    def example(self) -> RawBatch:
        with self.lock:
            return self._open().example

    @property
    def may_call_user_here(self) -> bool:
        """Whether `produce` may run the user's own code in this process."""
        with self.lock:
            executor = self._open().executor
        return not (executor.works_ahead and executor.plan.receives_ahead)

    def close(self) -> None:
        """From any thread. One that is waiting for a batch gets an error."""
        self.closings += 1
        self._stop()
        if (lock := self.lock).acquire(timeout=_CLOSE_SECONDS):
            self._stop()  # what another thread was just starting
            lock.release()
        else:  # a user's function is stuck in that thread
            self.lock = threading.RLock()

    def leave_to_parent(self) -> None:
        """In a forked child, which gets the position but not the workers."""
        if self._prefetcher is not None:
            self._close_prefetcher.detach()
            forking.keep_for_ever(self._prefetcher)
        self._prefetcher, self.lock = None, threading.RLock()

    def _publish(self, executor: Executor, stalled: float) -> None:
        use = "train" if self.recipe.settings.train else "eval"
        stats, self._published = self.stats(), 0.0
        tags = {"rank": str(stats["rank"]), "loader": use}
        executor.publish({**stats, "stalled_seconds": stalled}, tags)

    def _identity(self) -> saved_state.Identity:
        stream, fingerprint = self.stream, self.source.catalog.fingerprint
        return saved_state.Identity(stream.samples, fingerprint, stream.seed, stream.shuffle)

    def _schedule(self, global_batch: int) -> Schedule:
        if self.steps_per_epoch is not None:
            return Pieces(global_batch, self.steps_per_epoch)
        schedule = Passes.over(len(self.source), global_batch, drop_last=self.last == "drop")
        if not schedule.steps:
            raise ConfigError(
                f"{len(self.source)} samples do not fill one step of {global_batch} "
                f"(batch_size {self.batch_size} × {global_batch // self.batch_size} ranks). "
                "Lower batch_size, or pass last='short' or steps_per_epoch"
            )
        return schedule

    def _assemble(self, prefetcher: Prefetcher, place: Place) -> tuple[RawBatch, Times]:
        try:
            rows, times = prefetcher.rows(place)
            self.budget.charge(rows)
            self.meter.count_places(rows.block.on_host, rows.good())
            self.meter.note_core(rows.block.why_no_core)
            size = self.batch_size if self.last == "pad" else max(1, len(rows.span))
            raw = self.recipe.assemble(rows, size, self.source.name, lambda: prefetcher.example)
            return raw, times
        except Exception:
            if self._prefetcher is not prefetcher:
                raise ConfigError(_CLOSED) from None
            self._stop()  # so that another attempt reads again, and nothing runs on meanwhile
            raise

    def _open(self) -> Prefetcher:
        prefetcher, closings = self._prefetcher, self.closings
        if prefetcher is None or not prefetcher.executor.is_usable:
            self._stop()
            schedule, rank, catalog = self.cursor.schedule, self.rank, self.source.catalog
            catalog = InMemory(catalog) if self.keeps_samples else catalog
            catalog = with_partners(catalog, self.recipe.partners, self.source.catalog)
            planner = LoaderPlanner(
                catalog, self.recipe, self.pool, rank.world_size, self.destination
            )
            publish = weakref.WeakMethod(self._publish)  # or a dropped loader would live on
            guard = Guard(
                planner,
                catalog.name,
                in_process=self.pool.is_in_process,
                timeout=self.sample_timeout,
                tolerated=self.budget.limit,
                report=lambda *stall: (method := publish()) and method(*stall),
            )
            tickets = TicketWriter(catalog, self.stream)
            prefetcher = Prefetcher(guard, tickets, schedule, rank, self.steps_ahead)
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
