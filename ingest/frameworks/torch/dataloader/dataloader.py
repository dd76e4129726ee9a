"""The subclass of torch's `DataLoader`: its arguments, and which workers an epoch gets."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypeVar

import torch
from torch.utils.data import IterDataPipe, MapDataPipe
from torch.utils.data import dataloader as torchs

from actors.core import library
from ingest import arguments
from ingest.errors import ConfigError, SampleError
from ingest.frameworks.torch.dataloader import fast, lightning_loop, state
from ingest.frameworks.torch.dataloader.epoch import Epoch, WorkerStates
from ingest.frameworks.torch.dataloader.fetching import Fetcher, MapFetcher
from ingest.frameworks.torch.dataloader.iterators import (
    EpochIterator,
    InProcessIterator,
    LateIterator,
    Tally,
    WorkersIterator,
)
from ingest.frameworks.torch.dataloader.progress import Progress, Start
from ingest.frameworks.torch.dataloader.sampling import Sampling, launchers_rank
from ingest.frameworks.torch.dataloader.streams import StreamFetcher
from ingest.frameworks.torch.dataloader.tracing import Obstacle
from ingest.frameworks.torch.deferred import WorkerStart
from ingest.pool import Pool
from ingest.runtime import executors, ranks
from ingest.stats import Stats

if TYPE_CHECKING:
    from ingest.frameworks.torch.dataloader.cluster import Cluster

T = TypeVar("T")
_log = logging.getLogger("ingest")


class _Refused(ConfigError, ValueError):
    """A bad argument. It is also a `ValueError`, which is what torch raises."""


class _Options(NamedTuple):
    """Our own arguments, kept apart because subclasses often have a `rank` or a `seed` too."""

    pool: Pool | None
    shards: bool
    rank: ranks.Rank | None
    shuffles: bool


class _computed(Generic[T]):
    """A property that scripts and subclasses may replace by an attribute of the same name."""

    def __init__(self, function: Callable[[Any], T]) -> None:
        self._function, self.__doc__ = function, function.__doc__

    def __get__(self, instance: Any, owner: type) -> T:
        return self if instance is None else self._function(instance)  # type: ignore[return-value]


class DataLoader(torchs.DataLoader[T]):
    """torch's `DataLoader`, which also resumes at any step, skips bad samples and decodes faster.

    It gives the samples that torch's would, in the same order. A plain `ImageFolder` or Hugging
    Face image dataset takes the fast path if we have all its transforms. Any other dataset runs as
    it is written, in workers where Pillow and torchvision give the same bytes sooner. The
    arguments up to `in_order` are torch's.

    Args:
        seed: Fixes the order and the augmentations, in place of torch's generator.
        shard: Deal the samples to the launcher's ranks, from one order that `seed` or 0 fixes.
        max_errors: How many bad samples to replace by good ones and list in `errors`.
        pool: Run the workers on Ray. Its `workers` takes the place of `num_workers`.
        rank: With `world_size`, shard for this rank in place of the launcher's.
        world_size: The number of ranks.

    Raises:
        ConfigError: The arguments do not fit each other. It is also a `ValueError`.
        SampleError: While iterating, the dataset raised an exception, whose type it also has.

    >>> dataset = torch.utils.data.TensorDataset(torch.arange(5))
    >>> [batch for (batch,) in DataLoader(dataset, batch_size=3)]
    [tensor([0, 1, 2]), tensor([3, 4])]
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        shard: bool = False,
        max_errors: int = 0,
        pool: Pool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        try:
            super().__init__(
                dataset,
                batch_size,
                shuffle,
                sampler,
                batch_sampler,
                num_workers if pool is None else _workers_of(pool, num_workers),
                collate_fn,
                pin_memory,
                drop_last,
                timeout,
                worker_init_fn,
                multiprocessing_context,
                generator,
                prefetch_factor=prefetch_factor,
                persistent_workers=persistent_workers,
                pin_memory_device=pin_memory_device,
                in_order=in_order,
            )
        except ValueError as error:
            raise _Refused(str(error)) from None
        # Lightning rebuilds a loader from the attributes that are named as its arguments.
        ours = {"seed": seed, "shard": shard, "max_errors": max_errors, "pool": pool}
        vars(self).update(ours | {"rank": rank, "world_size": world_size} | vars(self))
        given = ranks.given(rank, world_size)
        self._options = _Options(pool, arguments.flag("shard", shard), given, bool(shuffle))
        self._tally = Tally(arguments.integer("max_errors", max_errors, least=0))
        seed = None if seed is None else arguments.integer("seed", seed)
        self._progress = Progress(Sampling.of(self, given, seed), generator, seed)
        self._cluster: Cluster | None = None
        self._description: tuple[int | None, str] | None = None
        self._check_and_report()

    def __iter__(self) -> Any:
        """Starts the next epoch, or the rest of one that was resumed."""
        if self._is_data_pipe:
            return super().__iter__()
        if not (self._progress.next or self._progress.latest):
            self._follow_lightning()
        if self._progress.next and self._progress.next.is_loaded:
            return LateIterator(self._next_epoch, self.__len__)
        return self._next_epoch()

    def __len__(self) -> int:
        sampling = self._sampling()
        return len(sampling) if sampling.is_dealt else super().__len__()

    def __repr__(self) -> str:
        return self._summary(*self._path_and_reason())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_iterator": None, "_cluster": None}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def worker_init_fn(self) -> Callable[[int], None] | None:
        """The script's function, wrapped so that a loader that a trainer rebuilds is fast too."""
        own = vars(self)["worker_init_fn"]
        is_left_to_lightning = own is None and os.environ.get("PL_SEED_WORKERS", "0") != "0"
        return WorkerStart(own) if self.num_workers and not is_left_to_lightning else own

    @worker_init_fn.setter
    def worker_init_fn(self, function: Any) -> None:
        is_wrapped = isinstance(function, WorkerStart)
        vars(self)["worker_init_fn"] = function.__wrapped__ if is_wrapped else function

    @_computed
    def path(self) -> str:
        """Either "fast" or "as written"."""
        return self._path_and_reason()[0]

    @_computed
    def reason(self) -> str:
        """The steps of the fast path, or what keeps the dataset from it."""
        return self._path_and_reason()[1]

    @_computed
    def epoch(self) -> int:
        """The current epoch, counted from 0. It ends when its last batch is handed out."""
        return self._progress.standing().epoch

    @_computed
    def step(self) -> int:
        """How many of this epoch's batches have been handed out."""
        return self._progress.standing().step

    @_computed
    def errors(self) -> list[SampleError]:
        """The samples that this rank has skipped."""
        return [*self._tally.skipped.values()]

    def set_epoch(self, epoch: int, *, step: int | None = None) -> None:
        """Start the next iteration here, and call the sampler's `set_epoch` if it has one.

        Args:
            epoch: Counted from 0. Without a step, the epoch of a loaded state moves nothing.
            step: How many of its batches to leave out.

        Raises:
            ConfigError: The step lies beyond the epoch.
        """
        sampling, progress = self._sampling(), self._progress
        epoch = arguments.integer("epoch", epoch, least=0)
        start = progress.upcoming()
        if step is not None or epoch != start.epoch:
            step = arguments.integer("step", step or 0, least=0)
            if step and not sampling.is_stream and hasattr(sampling.sampler, "__len__"):
                if step > len(sampling):
                    raise ConfigError(f"step {step} lies beyond an epoch of {len(sampling)} steps")
                epoch, step = (epoch + 1, 0) if step == len(sampling) else (epoch, step)
            start = Start(epoch, step, step * sampling.step_size)
        if not start.begun:
            sampling.set_epoch(epoch)
        progress.move_to(start, sampling)

    def state_dict(self) -> dict[str, Any]:
        """Returns the position after the last batch, with the sampler's and dataset's states.

        Returns:
            JSON data, unless the dataset's own `state_dict` holds objects of other types.
        """
        return state.save(self._progress, self._sampling(), self.generator, self._describe())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next iteration give the rest of the epoch in which the state was saved.

        Args:
            state_dict: What `state_dict()` gave, with any number of workers.

        Raises:
            ConfigError: The state is of another dataset, seed or kind of sampler, or the dataset is
                a `DataPipe`.
        """
        if self._is_data_pipe:
            raise ConfigError("a DataPipe cannot be resumed; use a Dataset or an IterableDataset")
        state.load(state_dict, self._progress, self._sampling(), self.generator, self._describe())
        self._iterator = None

    def stats(self) -> Stats:
        """Returns this rank's speed and times, as a dict that prints as a report.

        It ends in `diagnosis`. Its `core_share` is the share of the images that went through the
        compiled core, or None.
        """
        rank, size = self._sampling().rank
        stats = self._tally.meter.stats(
            rank=rank, world_size=size, skipped=len(self._tally.skipped)
        )
        diagnosis = f"{stats.pop('diagnosis')} {self._use_of_core()}"
        stats.update(core_share=self._tally.used.share, diagnosis=diagnosis)
        return stats

    def close(self) -> None:
        """Ends the workers. The position stays, and iterating starts new ones."""
        runs = self._progress.latest, self._progress.current()
        for iterator in (self._iterator, *(run.iterator() for run in runs if run)):
            if hasattr(iterator, "_shutdown_workers"):
                iterator._shutdown_workers()  # type: ignore[union-attr]
        self._iterator = self._cluster = None

    def check_worker_number_rationality(self) -> None:
        """Warns of more workers than this machine has cores, unless they run on a cluster."""
        if hasattr(self, "_options") and not self._is_on_cluster:
            super().check_worker_number_rationality()

    def _follow_lightning(self) -> None:
        epoch, saved = lightning_loop.standing(self) or (0, None)
        if saved:
            # Between epochs, a script may go on with other data, as it can with torch's loader.
            with suppress(ConfigError):
                self.load_state_dict(saved)
        start = self._progress.upcoming()
        if start.epoch != epoch:  # as after limit_train_batches, which leaves an epoch unfinished
            self._progress.move_to(Start(epoch, is_loaded=start.is_loaded), self._sampling())

    def _next_epoch(self) -> Any:
        """Starts an epoch. Persistent workers stay, unless it is resumed or their count changed."""
        sampling, progress = self._sampling(), self._progress
        if self._options.shuffles and not (self._options.shards or self._options.rank):
            _warn_of_no_sharding(launchers_rank().world_size)
        if not (self.persistent_workers and self.num_workers):
            return self._get_iterator()
        start = progress.next_start(sampling)
        count = self._worker_count()
        kept = self._iterator
        if not isinstance(kept, EpochIterator) or start.begun or kept.workers != count:
            self._iterator = self._get_iterator()
            return self._iterator
        start_here = replace(start, base_seed=kept.epoch.base_seed)
        workers = kept.epoch.workers.for_next_epoch()
        kept.restart(self, progress.begin(start_here, sampling, self.generator, workers, True))
        return kept.start(start)

    def _get_iterator(self) -> Any:
        if self._is_data_pipe:
            return super()._get_iterator()
        sampling, count = self._sampling(), self._worker_count()
        start = self._progress.next_start(sampling)
        persists = self.persistent_workers and count > 0
        workers = _workers_for(start, count, persists, sampling.is_stream)
        epoch = self._progress.begin(start, sampling, self.generator, workers, persists)
        return self._iterate(epoch).start(start)

    def _iterate(self, epoch: Epoch) -> EpochIterator:
        saved, progress = dict(epoch.workers.states), self._progress
        common = self.dataset, self.collate_fn, self._auto_collation, vars(self)["worker_init_fn"]
        fetcher: Fetcher
        if epoch.sampling.is_stream:
            own = self.batch_size, self.drop_last, progress.stream_baseline, progress.states
            fetcher = StreamFetcher(*common, epoch.base_seed, saved, *own)
        else:
            own_options = self._tally.max_errors, self._options.pool
            fetcher = MapFetcher(*common, epoch.base_seed, saved, *own_options)
        if not epoch.workers.count:
            return InProcessIterator(self, fetcher, epoch, progress, self._tally)
        if self._cluster:
            return self._cluster.iterate(self, fetcher, epoch, progress, self._tally)
        self.check_worker_number_rationality()
        return WorkersIterator(self, fetcher, epoch, progress, self._tally)

    def _worker_count(self) -> int:
        """Returns the number of workers. If they run on a cluster, it connects to that."""
        if not self._is_on_cluster:
            self._cluster = None
            return self.num_workers
        from ingest.frameworks.torch.dataloader.cluster import Cluster

        pool = self._options.pool or Pool("cpu", workers=self.num_workers)
        if not (self._cluster and self._cluster.is_usable(pool)):
            self._cluster, self._iterator = Cluster(pool, self._sampling().rank.world_size), None
        return self._cluster.size

    @property
    def _is_on_cluster(self) -> bool:
        is_asked_for = self._options.pool is not None or os.environ.get("RAY_ADDRESS")
        return bool(is_asked_for and self.num_workers and not executors.is_in_process())

    @property
    def _is_data_pipe(self) -> bool:
        """Whether the dataset is a `DataPipe`, which torch's own iterators must seed and shard."""
        return isinstance(self.dataset, IterDataPipe | MapDataPipe)

    def _sampling(self) -> Sampling:
        share = self._options.rank
        if self._options.shards and not share:
            share = ranks.find() or ranks.ALONE
        return Sampling.of(self, share, self._progress.seed)

    def _describe(self) -> str:
        size = state.size_of(self.dataset)
        if not self._description or self._description[0] != size:
            self._description = size, state.describe(self.dataset)
        return self._description[1]

    def _path_and_reason(self) -> tuple[str, str]:
        try:
            return "fast", fast.recognise(self.dataset, self.collate_fn, self._auto_collation).steps
        except Obstacle as obstacle:
            return "as written", str(obstacle)

    def _summary(self, path: str, reason: str) -> str:
        if path == "fast":
            return f"ingest.DataLoader takes the fast path: {reason}"
        return f"ingest.DataLoader runs the dataset as written: {reason}. {self._use_of_core()}"

    def _use_of_core(self) -> str:
        if why_not := library.why_not():
            return f"Images are no faster without the compiled core: {why_not}."
        if self._tally.used.share is not None or (self.num_workers and self._progress.latest):
            return str(self._tally.used)
        if self.num_workers:
            return "Its workers run Pillow's and torchvision's steps in the core."
        return "Only workers run Pillow's and torchvision's steps in the core, so set num_workers."

    def _check_and_report(self) -> None:
        pool, shards, given, _ = self._options
        sampling = Sampling.of(self, None, None)
        if (shards or (given and given.world_size > 1)) and (
            sampling.is_stream or self._is_data_pipe
        ):
            raise _Refused(
                "shard=, rank= and world_size= deal indices, which this dataset does not take; "
                "let it give each rank its share"
            )
        if given and (own := sampling.samplers_rank) and own != given:
            raise _Refused(f"the sampler is for rank {own[0]} of {own[1]}; pass no other")
        path, reason = self._path_and_reason()
        if path != "fast" and fast.needs_fast_path(pool):
            raise _Refused(f"this pool needs the fast path, but {reason}")
        is_faster = path == "fast" or (self.num_workers and library.load())
        _log.log(logging.INFO if is_faster else logging.WARNING, "%s", self._summary(path, reason))
        self.check_worker_number_rationality()


def _workers_of(pool: Pool, num_workers: int) -> int:
    """Returns the pool's size as `num_workers`, for trainers that read that attribute."""
    arguments.instance("pool", pool, Pool, "Pool")
    count = pool.worker_range[1] if pool.worker_range else max(2, os.cpu_count() or 1)
    count = 0 if pool.is_in_process or pool.placement == "trainer" else count
    if num_workers not in (0, count):
        raise _Refused("pass either num_workers or pool, as in Pool(workers=4)")
    return count


def _workers_for(start: Start, usual: int, persists: bool, is_stream: bool) -> WorkerStates:
    """Returns an epoch's workers. One that they began with own states keeps their number."""
    saved = start.workers
    if saved and (start.begun or (saved.count == usual and (persists or not usual))):
        return replace(saved, states=dict(saved.states))
    return WorkerStates(usual, turn=0 if is_stream else start.step % max(1, usual))


@cache
def _warn_of_no_sharding(world_size: int) -> None:
    if world_size > 1:
        _log.warning(
            "like torch's loader, ingest.DataLoader gives each of the %d ranks the whole dataset. "
            "To give each its share, pass shard=True or a DistributedSampler",
            world_size,
        )
