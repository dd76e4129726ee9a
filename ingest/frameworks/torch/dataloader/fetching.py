"""What a worker does: it is set up once, and then fetches and collates batches.

With no workers, the script's own process does the same.
"""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data
from torch.utils.data._utils import worker as torch_worker
from torch.utils.data._utils.pin_memory import pin_memory

from actors.deferred import usage
from ingest.errors import IngestError, SampleError, as_sample_error
from ingest.frameworks.torch import deferred
from ingest.frameworks.torch.dataloader import plain_data, random_states
from ingest.frameworks.torch.dataloader.attributes import has_state
from ingest.frameworks.torch.dataloader.fast import Collated, FastPath, recognise
from ingest.frameworks.torch.dataloader.random_states import seed_all
from ingest.frameworks.torch.dataloader.seeding import Seeding
from ingest.frameworks.torch.dataloader.tracing import Obstacle
from ingest.frameworks.torch.deferred import batches
from ingest.order import hashing
from ingest.pool import Pool
from ingest.sources.readers import known_datasets


class FetchTask(NamedTuple):
    """One batch to fetch. Its samples' augmentations depend on `key` and `positions` alone."""

    index: Any
    """What torch would fetch: a batch of indices, or one index without batching."""
    key: int
    positions: range | None
    """The positions of the samples in the epoch. None counts them from 0."""
    start: int
    """Where the step starts among the sampler's entries."""


@dataclass
class Fetched:
    """A batch on its way to the script."""

    batch: Any = None
    samples: int = 0
    has_batch: bool = True
    failures: list[SampleError] = field(default_factory=list)
    start: int = 0
    worker: int = 0
    state: dict[str, Any] | None = None
    """The state with which the worker's dataset would resume after this batch."""
    seconds: float = 0
    used: usage.Usage | None = None
    """How its images were decoded."""

    def pin_memory(self) -> "Fetched":
        return replace(self, batch=pin_memory(self.batch))


@dataclass
class Fetcher:
    """What torch's workers get in place of the dataset."""

    dataset: Any
    collate: Callable[[Any], Any]
    is_batched: bool
    worker_init_fn: Callable[[int], None] | None
    base_seed: int
    saved: dict[int, Any]
    """The states to resume, by worker."""
    worker: int = field(default=0, kw_only=True)
    is_in_worker: bool = field(default=False, kw_only=True)

    def set_up_worker(self, worker: int, workers: int) -> None:
        """Seeds this process as torch seeds a worker, and runs the script's `worker_init_fn`."""
        self.worker, self.is_in_worker = worker, True
        self.show_worker_info(workers)
        random.seed(self.base_seed + worker)
        torch.manual_seed(self.base_seed + worker)
        np.random.seed(torch_worker._generate_state(self.base_seed, worker))
        if self.worker_init_fn is not None:
            self.worker_init_fn(worker)
        deferred.speed_up_images()

    def show_worker_info(self, workers: int) -> None:
        """Makes `get_worker_info` give the script's dataset."""
        torch_worker._worker_info = torch_worker.WorkerInfo(
            id=self.worker,
            num_workers=workers,
            seed=self.base_seed + self.worker,
            dataset=self.dataset,
        )


@dataclass
class MapFetcher(Fetcher):
    """The fetcher for a dataset that is read by index."""

    max_errors: int
    pool: Pool | None

    def __getitem__(self, task: FetchTask) -> Fetched:
        started = time.perf_counter()
        fetched = Fetched(start=task.start, worker=self.worker)
        with nullcontext() if self.is_in_worker else random_states.restoring(self._generators):
            if (saved := self.saved.pop(self.worker, None)) is not None:
                self.dataset.load_state_dict(plain_data.decode(saved["dataset"]))
            self._fetch(task, fetched)
            if self._has_state:
                fetched.state = {"dataset": plain_data.encode(self.dataset.state_dict())}
        fetched.seconds, fetched.used = time.perf_counter() - started, usage.take()
        return fetched

    def _fetch(self, task: FetchTask, fetched: Fetched) -> None:
        indices = [*task.index] if self.is_batched else [task.index]
        positions = np.array(task.positions or range(len(indices)))
        keys, fetched.samples = hashing.keys(task.key, positions).tolist(), len(indices)
        collate = batches.collate if self._places_rows else self.collate
        items: Any = self._fast_path and self._fast_path.fetch(indices, keys)
        if isinstance(items, Collated):
            fetched.batch = items.batch
            return
        if items:
            items = self._one_by_one(indices, keys, items, fetched)
        elif self._takes_batches:
            items = self._at_once(task.index, indices, keys, fetched)
        else:
            items = self._seeding.batch(len(keys), partial(self._each, indices, keys, fetched))
        if fetched.has_batch:
            seed_all(hashing.key(*keys[:1]), self._generators)
            if self._places_rows and type(items) is list:
                items = [*items]  # which `collate` empties
            fetched.batch = collate(items if self.is_batched else items[0])

    def _at_once(self, batch: Any, indices: list[Any], keys: list[int], fetched: Fetched) -> Any:
        seed_all(keys[0] if keys else 0, self._generators)
        try:
            return self.dataset.__getitems__(indices if isinstance(batch, Iterator) else batch)
        except Exception as error:
            failure = self._failure(error, indices)
        # Asking for each alone finds the bad ones.
        items = self._one_by_one(indices, keys, [None] * len(indices), fetched)
        if not fetched.failures:
            fetched.failures, fetched.has_batch = [failure], False
        return items

    def _each(self, indices: list[Any], keys: list[int], fetched: Fetched) -> list[Any]:
        fetched.failures, fetched.has_batch = [], True
        return self._one_by_one(indices, keys, [None] * len(indices), fetched)

    def _one_by_one(
        self, indices: list[Any], keys: list[int], items: list[Any], fetched: Fetched
    ) -> list[Any]:
        """Fetches the items that are None. The first good one replaces each bad one."""
        bad = []
        for row, (index, key) in enumerate(zip(indices, keys, strict=True)):
            try:
                items[row] = self._item(index, key) if items[row] is None else items[row]
            except Exception as error:
                bad.append(row)
                fetched.failures.append(self._failure(error, index))
                if not self.max_errors:
                    fetched.has_batch = False
                    return items
        if bad:
            good = [item for row, item in enumerate(items) if row not in bad]
            good = good or self._substitute(indices[0], keys[0])
            fetched.has_batch = bool(good)
            items = [good[0] if good and row in bad else item for row, item in enumerate(items)]
        return items

    def _substitute(self, index: Any, key: int) -> list[Any]:
        """Returns the dataset's first good sample, if any, for a batch that has none."""
        for other in range(self.max_errors + 1 if hasattr(index, "__index__") else 0):
            try:
                return [self._item(other, key)]
            except Exception:
                continue
        return []

    def _item(self, index: Any, key: int) -> Any:
        if self._takes_batches:
            seed_all(key, self._generators)
            return self.dataset.__getitems__([index])[0]
        return self._seeding.sample(key, index)

    def _failure(self, error: Exception, index: Any) -> SampleError:
        if isinstance(error, IngestError | MemoryError) and not isinstance(error, SampleError):
            raise error  # it says nothing about the sample
        return as_sample_error(error, _name(self.dataset, index))

    @cached_property
    def _generators(self) -> list[Any]:
        found = random_states.generators_of((self.dataset, self.collate))
        return found[len(random_states.GLOBALS) :]

    @cached_property
    def _seeding(self) -> Seeding:
        return Seeding(self.dataset, self._generators, self._has_state)

    @cached_property
    def _has_state(self) -> bool:
        return has_state(self.dataset)

    @cached_property
    def _places_rows(self) -> bool:
        is_usual = self.is_batched and self.collate is data.default_collate
        return self.is_in_worker and is_usual and batches.start_placing()

    @cached_property
    def _takes_batches(self) -> bool:
        inner = self.dataset
        while type(inner) is data.Subset:  # it has `__getitems__` whatever it holds
            inner = inner.dataset
        return self.is_batched and bool(getattr(inner, "__getitems__", None))

    @cached_property
    def _fast_path(self) -> FastPath | None:
        try:
            return recognise(self.dataset, self.collate, self.is_batched, self.pool)
        except Obstacle:
            return None


def _name(dataset: Any, index: Any) -> str:
    """Returns a sample's name for messages, such as `ImageFolder[7] (cats/7.jpg)`."""
    index = index.tolist() if hasattr(index, "tolist") else index
    name = f"{type(dataset).__name__}[{index!r:.200}]"
    while known_datasets.is_exactly(dataset, "torch.utils.data", "Subset"):
        if not (isinstance(index, int) and 0 <= index < len(dataset)):
            return name
        dataset, index = dataset.dataset, int(dataset.indices[index])
    files = getattr(dataset, "samples", None) if hasattr(dataset, "class_to_idx") else None
    is_listed = isinstance(files, list) and isinstance(index, int) and 0 <= index < len(files)
    return f"{name} ({files[index][0]})" if files and is_listed else name
