"""Fetches and resumes the batches of an `IterableDataset`.

Its order often comes from the worker's generators, so they are seeded only as torch seeds them.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from actors.deferred import usage
from ingest.errors import as_sample_error
from ingest.frameworks.torch.dataloader import plain_data, random_states
from ingest.frameworks.torch.dataloader.attributes import Baseline, has_state, nested
from ingest.frameworks.torch.dataloader.fetching import Fetched, Fetcher
from ingest.frameworks.torch.dataloader.random_states import GLOBALS, States
from ingest.frameworks.torch.dataloader.recording import Recording
from ingest.frameworks.torch.dataloader.sampling import only_next


@dataclass
class StreamFetcher(Fetcher):
    batch_size: int | None
    drop_last: bool
    baseline: Baseline
    states: States
    """The states from which the script's own process draws, in place of its global generators."""

    def __iter__(self) -> "_Stream":
        return _Stream(self, self.saved.pop(self.worker, None))


class _Stream:
    """One worker's epoch. Its last result has no batch, only the state for the next epoch."""

    def __init__(self, fetcher: StreamFetcher, saved: dict[str, Any] | None) -> None:
        self._fetcher, self._dataset = fetcher, fetcher.dataset
        generators = random_states.generators_of((fetcher.dataset, fetcher.collate))
        self._recording = Recording(generators, {} if fetcher.is_in_worker else fetcher.states)
        self._own = range(0 if fetcher.is_in_worker else len(GLOBALS), len(generators))
        self._items: Iterator[Any] = iter(())
        self._stateful: dict[str, Any] = {}
        self._is_exhausted = self._has_ended = False
        saved = saved or {}
        if "attributes" in saved:
            rewinds = saved.get("rewinds", True)
            fetcher.baseline.restore(self._dataset, saved["attributes"], rewinds=rewinds)
        self._attributes = fetcher.baseline.changes(self._dataset)
        if "log" in saved:
            self._recording.replay(self._open, saved["log"], saved["batches"], saved["batches"])
            self._put(self._recording.left)
            return
        if "dataset" in saved:
            self._dataset.load_state_dict(plain_data.decode(saved["dataset"]))
        self._put({place: random_states.decode(s) for place, s in saved.get("generators", ())})
        if saved.get("has_ended") and not saved.get("starts_epoch"):
            return
        self._recording.open(self._open)
        if "iterator" in saved:
            self._stateful["iterator"].load_state_dict(plain_data.decode(saved["iterator"]))

    def __iter__(self) -> "_Stream":
        return self

    def __next__(self) -> Fetched:
        if self._has_ended:
            raise StopIteration
        started, taken = time.perf_counter(), self._recording.take(1)
        self._has_ended = not taken
        fetched = taken[0] if taken else Fetched(has_batch=False)
        if isinstance(fetched, Exception):
            raise fetched
        fetched.worker, fetched.state = self._fetcher.worker, self._state()
        fetched.seconds, fetched.used = time.perf_counter() - started, usage.take()
        return fetched

    def _open(self) -> Iterator[Fetched | Exception]:
        self._items = only_next(iterator := iter(self._dataset))
        # As in torchdata, a dataset that is its own iterator gets its state after `__iter__`.
        parts = {"iterator": iterator}
        if iterator is not self._dataset:
            parts["dataset"] = self._dataset
        if not _has_shuffle_buffer(self._dataset):
            self._stateful = {name: part for name, part in parts.items() if has_state(part)}
        return iter(self._fetch, None)

    def _fetch(self) -> Fetched | Exception | None:
        """Returns the next batch, or None at the end.

        It returns an error instead of raising it, so that a replay gets past it.
        """
        size = self._fetcher.batch_size
        try:
            items = [] if self._is_exhausted else [*islice(self._items, size or 1)]
        except Exception as error:
            failure = as_sample_error(error, f"an item of {type(self._dataset).__name__}")
            return Fetched(has_batch=False, failures=[failure])
        self._is_exhausted = len(items) < (size or 1)
        if not items or (self._is_exhausted and self._fetcher.drop_last):
            return None
        try:
            return Fetched(self._fetcher.collate(items if size else items[0]), len(items))
        except Exception as error:
            return error

    def _state(self) -> dict[str, Any]:
        recording = self._recording
        if not (self._has_ended or self._is_exhausted or self._stateful):
            log = [*recording.log]
            return {"attributes": self._attributes, "log": log, "batches": recording.position}
        used = (place for place in self._own if place in recording.left or self._has_ended)
        states = ((place, random_states.get(recording.generators[place])) for place in used)
        state: dict[str, Any] = {"generators": [[at, random_states.encode(s)] for at, s in states]}
        if self._has_ended or self._is_exhausted:
            changes = self._fetcher.baseline.changes(self._dataset)
            return state | {"has_ended": True, "attributes": changes}
        return state | {n: plain_data.encode(p.state_dict()) for n, p in self._stateful.items()}

    def _put(self, states: States) -> None:
        for place in states.keys() & self._own:
            random_states.put(self._recording.generators[place], states[place])


def _has_shuffle_buffer(dataset: Any) -> bool:
    """Whether it holds Hugging Face's shuffle buffer, whose samples its `state_dict` would lose."""
    return any(type(part).__name__.startswith("BufferShuffled") for _, part in nested(dataset))
