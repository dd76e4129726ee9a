"""torch's own iterators, which take their tasks from an `Epoch` and count what they hand out."""

import copy
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch.utils.data import dataloader as torchs

from actors.deferred.usage import Usage
from ingest.errors import SampleError, advice_on_skipping
from ingest.frameworks.torch.dataloader.epoch import Epoch
from ingest.frameworks.torch.dataloader.fetching import Fetched, Fetcher
from ingest.frameworks.torch.dataloader.progress import Progress, Start
from ingest.frameworks.torch.deferred import WorkerStart
from ingest.stats import Meter, Times

_QUICKLY_REPEATED = 100
_log = logging.getLogger("ingest")


@dataclass
class Tally:
    """What a loader has handed out and skipped, over all its epochs."""

    max_errors: int
    skipped: dict[str, SampleError] = field(default_factory=dict)
    meter: Meter = field(default_factory=Meter)
    used: Usage = field(default_factory=Usage)

    def charge(self, fetched: Fetched, can_skip: bool) -> None:
        """Records the batch's bad samples, or raises the first that cannot be skipped."""
        for error in fetched.failures:
            if fetched.has_batch and error.name in self.skipped:
                continue
            if len(self.skipped) >= self.max_errors or not fetched.has_batch:
                error._remedy = self._remedy() if can_skip else ""
                try:
                    raise error
                # Otherwise its traceback would keep the workers until a garbage collection.
                finally:
                    del error, fetched.failures
            self.skipped[error.name] = copy.copy(error)  # without the frames, which hold the batch
            _log.warning("skipping %s", error)

    def _remedy(self) -> str:
        if len(self.skipped) < self.max_errors:
            return "No good sample was found to take its place"
        return advice_on_skipping(self.max_errors)


def _unchanged(fetched: Fetched) -> Fetched:
    return fetched


class EpochIterator(torchs._BaseDataLoaderIter):
    """A mixin for torch's iterators that gives them a `Fetcher` as their dataset."""

    def __init__(
        self,
        loader: torchs.DataLoader[Any],
        fetcher: Fetcher,
        epoch: Epoch,
        progress: Progress,
        tally: Tally,
    ) -> None:
        self.epoch, self._progress, self._tally = epoch, progress, tally
        self._turns_to_pass, self._keeps_order = epoch.workers.turn, loader.in_order
        self._next: list[Fetched | Exception] = []
        self.workers = workers = epoch.workers.count
        settings = vars(loader) | {
            "dataset": fetcher,
            "collate_fn": _unchanged,
            "worker_init_fn": WorkerStart(partial(fetcher.set_up_worker, workers=workers)),
            # The workers' seed has been drawn already, so torch draws from a spare generator.
            "generator": torch.Generator(torch.get_default_device()),
            "num_workers": workers,
            "prefetch_factor": 2 if loader.prefetch_factor is None else loader.prefetch_factor,
            "timeout": loader.timeout if workers or not loader.num_workers else 0,
            "multiprocessing_context": loader.multiprocessing_context,
            "_auto_collation": False,
            "_index_sampler": (),
        }
        super().__init__(SimpleNamespace(**settings))  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self.epoch.sampling)

    def start(self, start: Start) -> Self:
        """Makes this the loader's current iteration, and skips a resumed stream's batches."""
        self._run = self._progress.run(self.epoch, start, self)
        if self.epoch.sampling.is_stream and start.step > _QUICKLY_REPEATED and self._starts_over:
            _log.warning(
                "making the first %d batches of the stream again, to resume after them. To avoid "
                "that, give the dataset state_dict and load_state_dict, and save on every rank",
                start.step,
            )
        while self.epoch.sampling.is_stream and self.epoch.step < start.step and self.has_more():
            self._next.clear()
            self.epoch.step += 1
        return self

    @property
    def _starts_over(self) -> bool:
        states = self.epoch.workers.states.values()
        return not states or any("log" in state for state in states)

    def restart(self, loader: torchs.DataLoader[Any], epoch: Epoch) -> None:
        """Gives persistent workers their next epoch."""
        self.epoch, self._next = epoch, []
        self._reset(loader)

    def has_more(self) -> bool:
        """Whether the epoch has another batch. It fetches ahead to find out."""
        while not self._next:
            try:
                fetched: Any = super()._next_data()
            except StopIteration:
                return False
            except Exception as error:
                self._next.append(error)
                break
            if fetched.has_batch or fetched.failures:
                self._next.append(fetched)
            else:
                self.epoch.note_worker(fetched)
        return True

    def _next_index(self) -> Any:
        while self._turns_to_pass:  # a resumed epoch goes on with the worker whose turn it was
            self._turns_to_pass -= 1
            next(self._worker_queue_idx_cycle)  # type: ignore[attr-defined]
        return None if self.epoch.sampling.is_stream else self.epoch.next_task()

    def _next_data(self) -> Any:
        started, epoch = time.perf_counter(), self.epoch
        if not self.has_more():
            epoch.is_finished = True
            raise StopIteration
        if isinstance(self._next[0], Exception):
            raise self._next.pop()  # type: ignore[misc]
        return self._hand_out(self._next.pop(), started)  # type: ignore[arg-type]

    def _hand_out(self, fetched: Fetched, started: float) -> Any:
        epoch = self.epoch
        self._tally.charge(fetched, can_skip=not epoch.sampling.is_stream)
        if fetched.used:
            self._tally.used.add(fetched.used)
        epoch.advance(fetched, self._keeps_order or not self.workers)
        epoch.note_worker(fetched)
        self._progress.latest = self._run
        times = Times(workers=time.perf_counter() - started, decode=fetched.seconds)
        samples = fetched.samples - len(fetched.failures)
        is_first = epoch.handed == 1
        self._tally.meter.record(started, times, samples, is_cold=is_first, follows=not is_first)
        return fetched.batch


class InProcessIterator(EpochIterator, torchs._SingleProcessDataLoaderIter):
    pass


class WorkersIterator(EpochIterator, torchs._MultiProcessingDataLoaderIter):
    pass


class LateIterator:
    """Begins a resumed epoch at its first batch. Lightning calls `set_epoch` only after `iter`."""

    def __init__(self, begin: Callable[[], Iterator[Any]], length: Callable[[], int]) -> None:
        self._begin, self._length = begin, length

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return next(self._iterator)

    def __len__(self) -> int:
        return self._length()

    @cached_property
    def _iterator(self) -> Iterator[Any]:
        return self._begin()
