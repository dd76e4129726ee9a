"""torch's constructor, and the choice between the fast path and the dataset's own code."""

import logging
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Self

import torch
from torch.utils import data
from torch.utils.data._utils.pin_memory import pin_memory as pinned

from ingest import arguments
from ingest.batches.assembly import RawBatch
from ingest.dataloader.as_written import AsWritten, Calls
from ingest.dataloader.calling import UsersCode
from ingest.dataloader.fast import Recognised, recognise
from ingest.dataloader.sampling import SamplerOrder, Sampling
from ingest.dataloader.sources import SampledSource
from ingest.dataloader.tracing import Obstacle
from ingest.errors import ConfigError, SampleError
from ingest.loader import Loader
from ingest.pool import Pool
from ingest.sources.shipping import Shipment
from ingest.stats import Stats

_CANNOT = {
    "worker_init_fn": "workers have no number, and every sample is seeded already",
    "multiprocessing_context": "the workers are Ray's",
    "pin_memory_device": "memory is pinned for the current device",
}
_log = logging.getLogger("ingest")


class _Refused(ConfigError, ValueError):
    """torch raises `ValueError` for the same arguments."""


class DataLoader:
    """torch's `DataLoader`, but exact: it shards itself across ranks, and resumes at any step.

    A plain `ImageFolder` or Hugging Face image dataset takes the fast path if we have all its
    transforms. Any other dataset runs as it is written. `path` and `reason` say which, and why.

    The arguments up to `in_order` are torch's. `seed` fixes the order and the augmentations, and
    defaults to the generator's, or 0. The others are those of `Loader`.

    >>> dataset = torch.utils.data.TensorDataset(torch.arange(5))
    >>> [batch for (batch,) in DataLoader(dataset, batch_size=3)]
    [tensor([0, 1, 2]), tensor([3, 4])]
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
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
        max_errors: int = 0,
        pool: Pool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        refused = (worker_init_fn, multiprocessing_context, pin_memory_device)
        for (name, why), value in zip(_CANNOT.items(), refused, strict=True):
            if value:
                raise _Refused(f"{name} cannot be honoured, since {why}; leave it out")
        if isinstance(dataset, data.IterableDataset) or not hasattr(dataset, "__len__"):
            raise _Refused("the dataset needs __len__ and __getitem__, or it could not resume")
        self.num_workers = arguments.integer("num_workers", num_workers, least=0)
        if pool is not None and num_workers:
            raise _Refused("pass either num_workers or pool, as in Pool(workers=4)")
        self._pool = Pool("cpu", workers=num_workers) if pool is None else pool
        in_process = arguments.instance("pool", self._pool, Pool, "Pool").is_in_process
        if in_process and (timeout or prefetch_factor is not None or persistent_workers):
            raise _Refused("timeout, prefetch_factor and persistent_workers need num_workers > 0")
        try:
            self._theirs = theirs = data.DataLoader(
                dataset,
                batch_size,
                shuffle,
                sampler,
                batch_sampler,
                collate_fn=collate_fn,
                drop_last=drop_last,
                generator=generator,
            )
        except ValueError as error:
            raise _Refused(str(error)) from None
        self.dataset, self.batch_size, self.drop_last = dataset, theirs.batch_size, theirs.drop_last
        self.sampler, self.batch_sampler = theirs.sampler, theirs.batch_sampler
        self.collate_fn, self.generator, self.in_order = theirs.collate_fn, generator, in_order
        self.pin_memory, self.persistent_workers = pin_memory, persistent_workers
        self.timeout = arguments.number("timeout", timeout, 0)
        self.prefetch_factor = prefetch_factor
        if prefetch_factor is not None:
            arguments.integer("prefetch_factor", prefetch_factor, least=1)
        if pin_memory and not torch.accelerator.is_available():
            _log.warning("pin_memory=True, but there is no accelerator to pin memory for")
        self._seed = seed if seed is not None else generator.initial_seed() if generator else 0
        self._options: dict[str, Any] = {
            "max_errors": max_errors,
            "sample_timeout": timeout or None,
        }
        self._options |= self._ranks(Sampling.of(theirs), rank, world_size)
        self._told_epoch: int | None = 0
        self.path = self.reason = ""
        self._build()

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        """The next epoch, or the rest of one that was resumed."""
        self._follow_the_script()
        batches = self._loader.stepper.iterate(self._finish)
        if self.pin_memory and torch.accelerator.is_available():
            return (pinned(batch) for batch in batches)
        return batches

    def __repr__(self) -> str:
        how = "takes the fast path" if self.path == "fast" else "runs the dataset as written"
        return f"ingest.DataLoader {how}: {self.reason}"

    @property
    def epoch(self) -> int:
        """The current epoch, counted from 0."""
        return self._loader.epoch

    @property
    def step(self) -> int:
        """How many of this epoch's batches have been handed out."""
        return self._loader.step

    @property
    def errors(self) -> list[SampleError]:
        """The samples that this rank has skipped."""
        return self._loader.errors

    def set_epoch(self, epoch: int, *, step: int | None = None) -> None:
        """Start the next iteration here. The current epoch without a step moves nothing."""
        self._loader.set_epoch(epoch, step=step)
        self._told_epoch = self._sampling.told_epoch

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out: plain JSON data, equal on all ranks."""
        return self._loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume at a saved position, on any number of ranks and with any batch size."""
        if self._sampling.is_distributed and {"samples", "position", "epoch"} <= {*state}:
            # That sampler pads an epoch to a multiple of the ranks.
            samples = len(self._loader.source)
            done = min(samples, state["position"] - state["epoch"] * state["samples"])
            position = state["epoch"] * samples + done
            state = {
                **state,
                "samples": samples,
                "position": position,
                "epoch": position // samples,
            }
        self._loader.load_state_dict(state)
        self._told_epoch = self._sampling.told_epoch

    def stats(self) -> Stats:
        """As `Loader.stats`."""
        return self._loader.stats()

    def close(self) -> None:
        """Free the workers and prefetched batches. The position stays, and iterating reopens."""
        self._loader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @staticmethod
    def _ranks(sampling: Sampling, rank: int | None, world_size: int | None) -> dict[str, Any]:
        if (own := sampling.own_rank) is not None:
            if (rank, world_size) not in ((None, None), own):
                raise _Refused(f"the sampler is for rank {own[0]} of {own[1]}; pass no other")
            rank, world_size = own if sampling.is_distributed else (0, 1)
        return {"rank": rank, "world_size": world_size}

    def _build(self) -> None:
        self._sampling = sampling = Sampling.of(self._theirs)
        self._order = None if sampling.sampler is None else SamplerOrder.of(sampling, self._seed)
        before = repr(self)
        try:
            fast, self.path = self._recognise(), "fast"
            self.reason = ", ".join(type(step).__name__ for step in fast.recipe.steps)
            catalog, recipe = fast.source.catalog, fast.recipe
        except Obstacle as obstacle:
            self.path, self.reason = "as written", str(obstacle)
            code = UsersCode(self.dataset, self.collate_fn, self.batch_sampler is not None)
            catalog = calls = Calls(code, sampling, self._order, self._pool.is_in_process)
            recipe = AsWritten([], train=sampling.shuffle)
            if self._pool.backend not in ("auto", "cpu") or self._pool.device == "cuda":
                raise _Refused(f"this pool needs the fast path, but {obstacle}") from None
        self._loader = Loader(
            SampledSource(catalog, self.dataset, sampling, self._order),
            recipe,
            batch_size=sampling.batch_size,
            seed=self._seed,
            shuffle=sampling.shuffle,
            last="drop" if sampling.drop_last else "short",
            pool=self._pool,
            **self._options,
        )
        if self.prefetch_factor:
            workers = self._pool.worker_range or (1, 1)
            self._loader.stepper.steps_ahead = self.prefetch_factor * workers[1]
        self._finish: Callable[[RawBatch], Any] = (
            partial(fast.finish, self._loader.stepper.recipe.finisher())
            if self.path == "fast"
            else calls.finish
        )
        self._built_from = self._signature()
        if repr(self) != before:
            _log.log(logging.INFO if self.path == "fast" else logging.WARNING, "%r", self)

    def _recognise(self) -> Recognised:
        if self.batch_sampler is None:
            raise Obstacle("batch_size is None")
        if self._order and not self._order.gives_indices:
            raise Obstacle(f"{type(self._order.sampling.sampler).__name__} gives no plain indices")
        return recognise(self.dataset, self.collate_fn, self._sampling.shuffle)

    def _signature(self) -> object:
        """Changes with whatever the workers, or we, hold a copy of."""
        sampler = None if self._order is None else self._sampling.sampler_for(0, 0)
        if self._pool.is_in_process and self.path != "fast":
            return len(self.dataset), sampler and len(sampler), self.collate_fn
        if self._pool.is_in_process:
            return Shipment(self.dataset).packed.digest, sampler and len(sampler), self.collate_fn
        return Shipment((self.dataset, self.collate_fn, sampler)).packed.digest

    def _follow_the_script(self) -> None:
        """torch's workers start anew in each epoch, so they see what the script has changed."""
        if (told := self._sampling.told_epoch) not in (None, self._told_epoch):
            self.set_epoch(told or 0)
        if not self.persistent_workers and self._signature() != self._built_from:
            old = self._loader.stepper
            old.close()
            self._build()
            new = self._loader.stepper
            new.budget.skipped, new.meter = old.budget.skipped, old.meter
            if len(new.source) == len(old.source):
                new.cursor.adopt(old.cursor)
            else:
                new.set_epoch(old.cursor.upcoming().epoch)
        elif self._pool.is_in_process:
            self._loader.close()
            if self._order:
                self._order.forget()
