"""One rank's iterator."""

import copy
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from ingest import arguments
from ingest.batches import RawBatch, assemble, blank
from ingest.errors import ConfigError, IngestError, SampleError
from ingest.frameworks.lazy import tensorflow_face
from ingest.frameworks.numpy import NumpyFinisher
from ingest.order import state as saved_state
from ingest.order.cursor import Cursor
from ingest.order.schedule import Passes, Pieces, Place, Schedule
from ingest.order.stream import Stream
from ingest.pool import Pool
from ingest.recipes import Recipe
from ingest.runtime import ranks
from ingest.skipping import ErrorBudget
from ingest.sources import Source
from ingest.sources.in_memory import InMemory
from ingest.stats import Meter, Stats, Times
from ingest.tickets import TicketWriter

if TYPE_CHECKING:
    import ray.data

    from ingest.frameworks.torch import TorchView
    from ingest.runtime.feed import Feed

T = TypeVar("T")


class Loader:
    """This rank's batches. Every rank builds the same loader, and none talks to another.

    `batch_size` is per rank. `last` says what becomes of a final step that is not full: "drop",
    "short" or "pad". It and `shuffle` default from the recipe. Up to `max_errors` bad samples
    are skipped. `rank` and `world_size` default to the launcher's.
    """

    def __init__(
        self,
        source: Source,
        recipe: Recipe,
        *,
        batch_size: int,
        seed: int = 0,
        shuffle: bool | None = None,
        last: Literal["drop", "short", "pad"] | None = None,
        steps_per_epoch: int | None = None,
        max_errors: int = 0,
        pool: Pool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self.source = arguments.instance("source", source, Source, "ingest.open")
        self.recipe = arguments.instance("recipe", recipe, Recipe, "ingest.recipes or Recipe")
        self._recipe = recipe._for(source)
        self.batch_size = arguments.integer("batch_size", batch_size, least=1)
        if not len(source):
            raise ConfigError("the source has no samples")
        arguments.choice("shuffle", shuffle, (None, True, False))
        shuffle = recipe.train if shuffle is None else bool(shuffle)
        self._stream = Stream(len(source), arguments.integer("seed", seed), shuffle, source._order)
        arguments.choice("last", last, (None, "drop", "short", "pad"))
        self._last = last or recipe._last
        self._steps_per_epoch = recipe._steps_per_epoch
        if steps_per_epoch is not None:
            self._steps_per_epoch = arguments.integer("steps_per_epoch", steps_per_epoch, least=1)
        self._budget = ErrorBudget(
            arguments.integer("max_errors", max_errors, least=0), source.name
        )
        self._pool = arguments.instance("pool", Pool() if pool is None else pool, Pool, "Pool")
        self._given_rank = ranks.given(rank, world_size)
        self._found_rank = self._given_rank
        self._known_cursor: Cursor | None = None
        self._feed: Feed | None = None
        self._finish = NumpyFinisher(self._recipe)
        self._meter = Meter()
        self._last_place: Place | None = None
        self._closings = 0
        self._global_batch: int | None = None
        """If set, it holds on any number of ranks, whose batches may then differ by a row."""
        self._lock = threading.RLock()
        """tf.data fetches from threads of its own."""
        self._failure: IngestError | None = None
        """The latest, as itself: tf.data raises its own type instead."""
        # Raises now if a step cannot be filled; more ranks would only make it larger.
        self._schedule(self.batch_size * (self._given_rank or ranks.ALONE).world_size)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """One epoch, as dicts of NumPy arrays."""
        return self._iterate(self._finish)

    def torch(
        self, device: Any = None, *, map: Callable[[dict[str, Any]], Any] | None = None
    ) -> "TorchView":
        """A re-iterable view with tensors, on this rank's GPU if it has one.

        `map` reshapes each batch, for example into a tuple.
        """
        if find_spec("torch") is None:
            raise ConfigError("torch is not installed: pip install 'ray-ingest[torch]'")
        from ingest.frameworks.torch import TorchView

        return TorchView(self, device, map)

    def tensorflow(self, *, map: Callable[[dict[str, Any]], Any] | None = None) -> Any:
        """A `tf.data.Dataset` of this rank's batches. Each full iteration is the next epoch.

        `map` reshapes each batch; `ingest.for_keras` suits `fit`, `evaluate` and `predict`.
        """
        return tensorflow_face().make_dataset(self, map)

    def distribute(
        self, strategy: Any, *, map: Callable[[dict[str, Any]], Any] | None = None
    ) -> Any:
        """The same batches for a `tf.distribute.Strategy`, dealt to this worker's replicas."""
        return tensorflow_face().distribute(self, strategy, map)

    def to_ray_dataset(self, epochs: int = 1) -> "ray.data.Dataset":
        """All ranks' samples in order, from where the next iteration would start."""
        from ingest.runtime.datasets import stream_dataset

        cursor = self._cursor()
        place, spans = cursor.upcoming(), []
        for _ in range(arguments.integer("epochs", epochs, least=1)):
            spans.append(cursor.schedule.rest_of_epoch(place))
            place = cursor.schedule.next_epoch(place)
        tickets = TicketWriter(self.source, self._stream)
        return stream_dataset(tickets, spans, self._recipe, self._pool, self._budget.limit)

    def __len__(self) -> int:
        """The steps of a whole epoch, also after a resume."""
        return self._cursor().schedule.steps

    @property
    def epoch(self) -> int:
        return self._cursor().place.epoch

    @property
    def step(self) -> int:
        """How many of this epoch's steps have been handed out."""
        return self._cursor().place.step

    @property
    def errors(self) -> list[SampleError]:
        """The samples that this rank has skipped."""
        return list(self._budget.skipped.values())

    def set_epoch(self, epoch: int, *, step: int | None = None) -> None:
        """Start the next iteration here. The current epoch without a step moves nothing."""
        cursor = self._cursor()
        epoch = arguments.integer("epoch", epoch, least=0)
        if step is None and epoch == cursor.place.epoch:
            return
        step = arguments.integer("step", 0 if step is None else step, least=0)
        if step > len(self):
            raise ConfigError(f"step {step} lies beyond an epoch of {len(self)} steps")
        if step == len(self):
            epoch, step = epoch + 1, 0
        cursor.move_to(cursor.schedule.seek(cursor.place, epoch, step))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out: plain JSON data, equal on all ranks."""
        return saved_state.save(self._identity(), self._cursor().place, self._steps_per_epoch)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume at a saved position, on any number of ranks and with any batch size."""
        place, steps = saved_state.load(state, self._identity(), self._steps_per_epoch)
        cursor = self._cursor()
        cursor.move_to(cursor.schedule.adopt(place, steps or len(self)))

    def stats(self) -> Stats:
        """A dict of this rank's speed and times. It ends in `diagnosis`, and prints as a report."""
        return self._meter.stats()

    def close(self) -> None:
        """Free the workers and prefetched blocks. The position stays, and iterating reopens."""
        with self._lock:
            self._closings += 1
            self._stop_feed()

    def _stop_feed(self) -> None:
        if self._feed is not None:
            self._feed = None
            self._close_feed()
            del self._close_feed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the position but no workers, and finds its own rank."""
        fields = {**vars(self), "_feed": None, "_found_rank": self._given_rank}
        fields.pop("_close_feed", None)
        del fields["_lock"]
        return fields

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields, _lock=threading.RLock())

    def _identity(self) -> saved_state.Identity:
        stream = self._stream
        return saved_state.Identity(
            stream.samples, self.source._fingerprint, stream.seed, stream.shuffle
        )

    def _rank(self) -> ranks.Rank:
        # Looked for until found: `len(loader)` is often asked before the process group exists.
        self._found_rank = self._found_rank or ranks.find()
        return self._found_rank or ranks.ALONE

    def _fixed_batch_size(self) -> int | None:
        global_batch = self._cursor().schedule.global_batch
        # After a resume on another global batch, even a source that divides evenly may end short.
        offsets = len(self.source), self._cursor().upcoming().position
        is_full = self._steps_per_epoch or not any(offset % global_batch for offset in offsets)
        if global_batch != self.batch_size * self._rank().world_size:
            return None
        return self.batch_size if is_full or self._last != "short" else None

    def _cursor(self) -> Cursor:
        global_batch = self._global_batch or self.batch_size * self._rank().world_size
        before = self._known_cursor
        if before is not None and before.schedule.global_batch == global_batch:
            return before
        self._stop_feed()
        cursor = Cursor(self._schedule(global_batch))
        if before is not None:
            cursor.adopt(before)
        self._known_cursor = cursor
        return cursor

    def _schedule(self, global_batch: int) -> Schedule:
        if self._steps_per_epoch is not None:
            return Pieces(global_batch, self._steps_per_epoch)
        schedule = Passes.over(len(self.source), global_batch, drop_last=self._last == "drop")
        if not schedule.steps:
            raise ConfigError(
                f"{len(self.source)} samples do not fill one step of {global_batch} "
                f"(batch_size {self.batch_size} × {global_batch // self.batch_size} ranks). "
                "Lower batch_size, or pass last='short' or steps_per_epoch"
            )
        return schedule

    def _iterate(self, finish: Callable[[RawBatch], T]) -> Iterator[T]:
        yield from self._cursor().iterate(lambda place: self._produce(place, finish))

    def _produce(self, place: Place, finish: Callable[[RawBatch], T]) -> T:
        started = time.perf_counter()
        try:
            with self._lock:
                is_cold = self._feed is None or self._last_place is None
                feed = self._open_feed()
                raw, times = self._assemble(feed, place)
            samples = int(raw.fields["mask"].sum())
            batch = finish(raw)
        except IngestError as error:
            self._failure = copy.copy(error)  # without the trace, which would keep blocks alive
            raise
        before, self._last_place = self._last_place, place
        follows = before is not None and before[:2] == (place.epoch, place.step - 1)
        self._meter.record(started, times, samples, is_cold=is_cold, follows=follows)
        feed.metrics.offer(self._meter.stats, now=place.step + 1 == len(self) > 8)
        return batch

    def _example(self) -> RawBatch:
        with self._lock:
            return self._open_feed().example

    def _assemble(self, feed: "Feed", place: Place) -> tuple[RawBatch, Times]:
        try:
            rows, times = feed.rows(place)
            self._budget.charge(rows)
            size = self.batch_size if self._last == "pad" else max(1, len(rows.span))
            if rows.good():
                return assemble(rows, size, self.source.name), times
            return blank(feed.example, size), times
        except Exception:
            self._stop_feed()  # so that another attempt reads again, and nothing runs on meanwhile
            raise

    def _open_feed(self) -> "Feed":
        if self._feed is None or not self._feed.is_connected:
            from ingest.runtime.feed import Feed

            self._stop_feed()
            schedule = self._cursor().schedule
            source = InMemory(self.source) if self.recipe.cache else self.source
            tickets = TicketWriter(source, self._stream)
            self._feed = Feed(tickets, self._recipe, self._pool, schedule, self._rank())
            self._close_feed = weakref.finalize(self, self._feed.close)
        return self._feed
