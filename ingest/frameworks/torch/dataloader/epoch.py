"""One iteration over a loader: the tasks that it sends out, and how far the script has come."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ingest.errors import ConfigError
from ingest.frameworks.torch.dataloader import plain_data
from ingest.frameworks.torch.dataloader.attributes import Changes
from ingest.frameworks.torch.dataloader.fetching import Fetched, FetchTask
from ingest.frameworks.torch.dataloader.recording import Recording
from ingest.frameworks.torch.dataloader.sampling import Sampling
from ingest.order import hashing


@dataclass
class WorkerStates:
    """The states of a dataset that has one in each worker."""

    count: int
    states: dict[int, Any] = field(default_factory=dict)
    turn: int = 0
    """The worker whose batch comes next."""

    def for_next_epoch(self) -> "WorkerStates":
        """Returns the states for the next epoch. A stream that was left unfinished has none."""
        states = self.states.items()
        kept = {n: s for n, s in states if s.get("has_ended") or s.keys() == {"dataset"}}
        return WorkerStates(self.count, {n: s | {"starts_epoch": True} for n, s in kept.items()})


@dataclass(eq=False)
class Epoch:
    number: int
    sampling: Sampling
    recording: Recording
    attributes: Changes
    """The sampler's changed attributes at the start of the epoch."""
    workers: WorkerStates
    base_seed: int = 0
    """As in torch, worker i is seeded with this plus i."""
    key: int = 0
    """The key from which the epoch's augmentations are drawn."""
    step: int = 0
    position: int = 0
    """How many of the sampler's entries all ranks have been handed."""
    ahead: set[int] = field(default_factory=set)
    """The starts of the steps that were handed out early, with `in_order=False`."""
    handed: int = 0
    """How many batches this iteration has given, which a resumed one counts from 0."""
    is_finished: bool = False

    def __post_init__(self) -> None:
        self._replayed: deque[Any] = deque()
        self._sent = 0
        self._peeked: list[FetchTask] = []
        self._under_way: dict[int, tuple[int, Any]] = {}
        """For the start of each step that was sent out, its end and its last entry."""
        self._first: list[Any] = []
        self._last: list[Any] = []
        own = None if self.sampling.is_dealt else self.sampling.samplers_rank
        self._salt = own.number if own else 0

    @cached_property
    def length(self) -> int | None:
        try:
            return len(self.sampling)
        except (TypeError, NotImplementedError):
            return None

    def open(self) -> None:
        self.recording.open(self._entries)

    def resume(self, position: int, log: list[Any], drawn: int, last: str | None) -> None:
        """Runs the sampler again, up to `drawn` entries, and goes on from `position`.

        `last` is the digest that the entry before that position must have.
        """
        before = min(position, 1)
        self._replayed += self.recording.replay(self._entries, log, drawn, position - before)
        if before and self._replayed:
            self._last = [self._replayed.popleft()]
        if last and self._last and plain_data.digest(self._last) != last:
            raise ConfigError(
                f"epoch {self.number} cannot be resumed, since "
                f"{type(self.sampling.sampler).__name__} now gives other samples than before the "
                "state was saved. Build it with the same seed and arguments, or start the epoch "
                f"again with set_epoch({self.number}, step=0)"
            )
        self.position = self._sent = position
        self.step = self.sampling.steps_before(position) + len(self.ahead)

    def peek_task(self) -> FetchTask:
        """Returns the task that `next_task` will give."""
        self._peeked = [self.next_task()]
        return self._peeked[0]

    def next_task(self) -> FetchTask:
        """Returns this rank's next task, or raises `StopIteration` at the sampler's end."""
        if self._peeked:
            return self._peeked.pop()
        size, (rank, ranks) = self.sampling.step_size, self.sampling.share
        while True:
            entries = [self._replayed.popleft() for _ in range(min(size, len(self._replayed)))]
            if len(entries) < size:
                entries += self.recording.take(size - len(entries))
            if not entries or (self.sampling.drop_last and len(entries) < size):
                raise StopIteration
            start, self._sent = self._sent, self._sent + len(entries)
            self._under_way[start] = self._sent, entries[-1]
            if start not in self.ahead:
                break
        mine = entries[rank::ranks] or self._first  # so that all ranks take as many steps
        key = hashing.key(self.key, self._salt)
        if self.sampling.batch_size:
            return FetchTask(
                mine, key, range(start + rank, start + size, ranks)[: len(mine)], start
            )
        entry = [*mine[0]] if type(mine[0]) is list else mine[0]  # some samplers refill one list
        return FetchTask(entry, hashing.key(key, start + rank), None, start)

    def advance(self, fetched: Fetched, in_order: bool) -> None:
        """Counts a batch as handed out. With `in_order`, earlier ones that failed count too."""
        self.handed += 1
        if self.sampling.is_stream:
            self.step += 1
            return
        passed = [s for s in self._under_way if s < fetched.start] if in_order else []
        starts = {*passed, fetched.start} - self.ahead
        self.step += len(starts)
        self.ahead |= starts
        while self.position in self.ahead and self.position in self._under_way:
            self.ahead.remove(self.position)
            self.position, *self._last = self._under_way.pop(self.position)

    def note_worker(self, fetched: Fetched) -> None:
        if fetched.state is not None:
            self.workers.states[fetched.worker] = fetched.state
            self.workers.turn = (fetched.worker + 1) % max(1, self.workers.count)

    def state(self) -> dict[str, Any]:
        """Returns what a resume needs besides the position."""
        return {
            "key": self.key,
            "attributes": self.attributes,
            "log": [*self.recording.log],
            "drawn": max(self.recording.position, self.position),
            "last": plain_data.digest(self._last) if self._last else None,
            "ahead": sorted(self.ahead),
        }

    def _entries(self) -> Iterator[Any]:
        entries = self.sampling.entries(self.number)
        return _keeping_first(entries, self._first) if self.sampling.is_dealt else entries


def _keeping_first(entries: Iterator[Any], first: list[Any]) -> Iterator[Any]:
    for entry in entries:
        if not first:
            first.append(entry)
        yield entry
