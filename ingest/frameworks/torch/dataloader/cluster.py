"""Runs a `DataLoader`'s workers as Ray actors, anywhere in a cluster."""

import io
import mmap
import os
import pickle
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import cycle
from typing import Any

import cloudpickle
import numpy as np
import ray
import torch
import xxhash
from PIL import Image, ImageFile
from torch.utils.data import dataloader as torchs

from ingest.errors import ClusterError, ConfigError
from ingest.frameworks.torch.dataloader import comparison
from ingest.frameworks.torch.dataloader.attributes import has_state
from ingest.frameworks.torch.dataloader.epoch import Epoch
from ingest.frameworks.torch.dataloader.fetching import Fetched, Fetcher, FetchTask, MapFetcher
from ingest.frameworks.torch.dataloader.iterators import EpochIterator, Tally
from ingest.frameworks.torch.dataloader.progress import Progress
from ingest.pool import Pool
from ingest.runtime.ray import cluster, internals

# An actor keeps what it reserves while its loader lives, so it leaves room for other loaders.
_CPUS = _GPUS = 0.25
_START_SECONDS, _AUTOSCALING_SECONDS = 300, 20 * 60
_RETRIES = 3
_SHIPPED = "dataset", "collate", "worker_init_fn", "baseline"


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Pickles a memory map as the name of its file."""
        is_map = isinstance(value, np.memmap) and isinstance(value.base, mmap.mmap)
        if not is_map or value.mode == "c":
            return super().reducer_override(value)
        order = "C" if value.flags.c_contiguous else "F"
        mode = "r" if value.mode == "r" else "r+"
        return np.memmap, (value.filename, value.dtype, mode, value.offset, value.shape, order)


class _Actor:
    """Keeps a fetcher for each open iterator. Every call can set one up, also after a restart."""

    def __init__(self) -> None:
        self._fetchers: dict[str, Fetcher] = {}
        self._streams: dict[str, tuple[int, Iterator[Fetched]]] = {}
        torch.set_num_threads(1)

    def start(self) -> None:
        """Returns once the actor is up."""

    def fetch(self, job: "_Job", worker: int, round: int, task: FetchTask | None) -> bytes | None:
        """Returns a pickled `Fetched`, or None at a stream's end. A new `round` restarts it."""
        if job.name not in self._fetchers:
            self._fetchers[job.name] = job.open(worker)
        fetcher: Any = self._fetchers[job.name]
        fetcher.show_worker_info(job.workers)
        if task is not None:
            return bytes(cloudpickle.dumps(fetcher[task]))
        if job.name not in self._streams or self._streams[job.name][0] != round:
            self._streams[job.name] = round, iter(fetcher)
        fetched = next(self._streams[job.name][1], None)
        return None if fetched is None else bytes(cloudpickle.dumps(fetched))

    def observe(self, job: "_Job", task: FetchTask | None) -> bytes:
        fetcher = job.open(None)
        return bytes(cloudpickle.dumps(comparison.observe(fetcher, task, job.workers)))

    def forget(self, name: str) -> None:
        self._fetchers.pop(name, None)
        self._streams.pop(name, None)


class _Job:
    """An iterator's fetcher, pickled in two parts: the script's objects, and the rest."""

    def __init__(self, shipped: Any, fetcher: Fetcher, workers: int) -> None:
        self.name, self.workers = uuid.uuid4().hex, workers
        rest = replace(fetcher, **{name: None for name in _SHIPPED if hasattr(fetcher, name)})  # type: ignore[arg-type]
        self._parts = shipped, ray.put(cloudpickle.dumps(rest))
        self._settings = os.getcwd(), ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS

    def open(self, worker: int | None) -> Fetcher:
        folder, ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS = self._settings
        with suppress(OSError):  # relative paths start there, if this node has it
            os.chdir(folder)
        shipped, rest = ray.get([*self._parts])
        try:
            fetcher: Fetcher = replace(pickle.loads(rest), **pickle.loads(shipped.data))
        except Exception as error:
            raise ConfigError(
                f"the dataset cannot be opened on the cluster: {error!r}. Its code and files must "
                "be at the same paths on every node"
            ) from None
        if worker is not None:
            fetcher.set_up_worker(worker, self.workers)
        return fetcher


class Cluster:
    """A loader's actors. They last from epoch to epoch, and end when nothing refers to them."""

    def __init__(self, pool: Pool, ranks: int) -> None:
        cluster.connect()
        self._pool, self._session = pool, internals.session()
        capacity = cluster.survey()
        sharing = ranks if capacity.own_node else 1
        least, most = pool.worker_range or (1, 1 << 30)
        self.size = min(most, max(least, int(sum(capacity.free("CPU"))) // sharing))
        gpus = pool.gpus_per_worker or (_GPUS if pool.device == "cuda" else 0)
        if gpus and not capacity.autoscales:
            self.size = min(self.size, capacity.slots("GPU", gpus) // sharing)
            if self.size < least:
                raise ClusterError(
                    f"{least} workers for each rank need {gpus:g} GPU each, but "
                    f"{capacity.arithmetic('GPU')}. Lower workers or gpus_per_worker"
                )
        # Where trainers hold every CPU, the workers share those, as torch's do.
        has_room = capacity.slots("CPU", _CPUS) >= self.size * sharing
        cpus = _CPUS if has_room or capacity.autoscales else 0
        options = {"num_cpus": cpus, "num_gpus": gpus, "scheduling_strategy": "SPREAD"}
        self._kind = ray.remote(max_restarts=-1, **options)(_Actor)
        self._patience = _AUTOSCALING_SECONDS if capacity.autoscales else _START_SECONDS
        self._actors: list[Any] = []
        self._shipped: tuple[str, Any] = "", None

    def is_usable(self, pool: Pool) -> bool:
        return pool == self._pool and internals.session() == self._session

    def iterate(
        self,
        loader: torchs.DataLoader[Any],
        fetcher: Fetcher,
        epoch: Epoch,
        progress: Progress,
        tally: Tally,
    ) -> "ClusterIterator":
        """Starts an epoch. It sends the dataset if that has changed, and always compares it."""
        data = _packed(fetcher)
        digest = xxhash.xxh3_128_hexdigest(data.data)
        workers = epoch.workers.count
        if digest != self._shipped[0]:
            self._shipped = digest, ray.put(data)
        job = _Job(self._shipped[1], fetcher, workers)
        self._grow(workers)
        with suppress(StopIteration), _explained():  # an empty epoch has nothing to compare
            task = None if epoch.sampling.is_stream else epoch.peek_task()
            there = self._actors[0].observe.options(max_task_retries=_RETRIES).remote(job, task)
            comparison.check(fetcher, task, workers, lambda: pickle.loads(ray.get(there)))
        arguments = loader, fetcher, epoch, progress, tally
        return ClusterIterator(*arguments, actors=self._actors[:workers], job=job)

    def _grow(self, count: int) -> None:
        added = [self._kind.remote() for _ in range(count - len(self._actors))]
        try:
            ray.get([actor.start.remote() for actor in added], timeout=self._patience)
        except ray.exceptions.GetTimeoutError:
            raise ClusterError(
                f"{count} workers did not start within {self._patience} seconds: "
                f"{cluster.survey().arithmetic('CPU')}. Use fewer workers, or add nodes"
            ) from None
        self._actors += added


class _ActorsIterator(torchs._BaseDataLoaderIter):
    """Sends tasks to the actors in turn, and takes their results in that order."""

    actors: list[Any]
    job: _Job

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._session, self._round = internals.session(), 0
        self._most_open = loader.prefetch_factor * len(self.actors)
        # An actor that restarts has lost what its dataset had reached.
        is_stateless = isinstance(loader.dataset, MapFetcher) and not has_state(
            loader.dataset.dataset
        )
        self._retries = _RETRIES if is_stateless else 0
        self._reset(loader)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        super()._reset(loader, first_iter)
        self._round += 1
        self._open: deque[tuple[int, FetchTask | None, Any]] = deque()
        self._active = {*range(len(self.actors))}
        self._worker_queue_idx_cycle = cycle(range(len(self.actors)))
        for _ in range(self._most_open):
            self._send()

    def _send(self) -> None:
        with suppress(StopIteration):
            if self._active:
                task = self._next_index()
                worker = next(n for n in self._worker_queue_idx_cycle if n in self._active)
                self._open.append((worker, task, self._call(worker, task)))

    def _call(self, worker: int, task: FetchTask | None) -> Any:
        return self.actors[worker].fetch.remote(self.job, worker, self._round, task)

    def _get(self, worker: int, task: FetchTask | None, result: Any) -> bytes | None:
        """Waits for a result. It retries by itself, as Ray gives up while an actor restarts."""
        for _ in range(self._retries):
            with suppress(ray.exceptions.RayActorError):
                return ray.get(result)
            start = self.actors[worker].start.options(max_task_retries=-1)
            ray.get(start.remote(), timeout=_START_SECONDS)
            result = self._call(worker, task)
        return ray.get(result)

    def _next_data(self) -> Any:
        while self._open:
            if internals.session() != self._session:
                raise ClusterError("Ray was shut down during this iteration; start another")
            worker, task, result = self._open[0]
            if not ray.wait([result], timeout=self._timeout or None)[0]:
                raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds")
            self._open.popleft()
            self._send()
            with _explained():
                data = self._get(worker, task, result)
            if data is not None:
                fetched = pickle.loads(data)
                return fetched.pin_memory() if self._pin_memory else fetched
            self._active.discard(worker)
        raise StopIteration

    def _shutdown_workers(self) -> None:
        actors, self.actors, self._open, self._active = self.actors, [], deque(), set()
        # Otherwise any call into Ray would start a new one.
        if internals.session() == self._session:
            for actor in actors:
                actor.forget.remote(self.job.name)

    def __del__(self) -> None:
        with suppress(Exception):  # the interpreter may be exiting
            self._shutdown_workers()


class ClusterIterator(EpochIterator, _ActorsIterator):
    def __init__(self, *arguments: Any, actors: list[Any], job: _Job) -> None:
        self.actors, self.job = actors, job
        super().__init__(*arguments)


def _packed(fetcher: Fetcher) -> np.ndarray:
    """Pickles the script's objects into an array, which Ray's workers see in shared memory."""
    shipped = {name: getattr(fetcher, name) for name in _SHIPPED if hasattr(fetcher, name)}
    try:
        _Pickler(file := io.BytesIO(), protocol=5).dump(shipped)
    except Exception as error:
        raise ConfigError(
            f"the dataset cannot be sent to the cluster: {error}. Let it open files and make locks "
            "on first use, or run it on this machine, without pool= and RAY_ADDRESS"
        ) from None
    return np.frombuffer(file.getbuffer(), np.uint8)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except ray.exceptions.RayTaskError as error:
        raise error.cause from error
    except ray.exceptions.RayError as error:
        raise ClusterError(f"a worker of the DataLoader was lost: {error}") from None
