"""What a loader's sampler gives, and how that is cut into steps and dealt to the ranks."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import repeat
from numbers import Integral
from typing import Any

import numpy as np
from torch.utils import data
from torch.utils.data.dataloader import DataLoader

from ingest.errors import ConfigError
from ingest.frameworks.torch.dataloader.attributes import nested
from ingest.order import hashing
from ingest.order.permutation import permute
from ingest.runtime import ranks
from ingest.runtime.ranks import ALONE, Rank

_INDICES_AT_ONCE = 1 << 14


@dataclass(frozen=True)
class Sampling:
    """A loader's sampler, cut into steps of `step_size` entries, which are dealt to the ranks."""

    dataset: Any
    sampler: Any
    batch_size: int | None
    """The batch size, or None if one entry is a step, as a batch sampler's batch is."""
    drop_last: bool
    share: Rank = ALONE
    seed: int | None = None
    """If set, it decides the order in place of the script's generators."""

    @classmethod
    def of(cls, loader: DataLoader[Any], share: Rank | None, seed: int | None) -> "Sampling":
        """Describes the loader's sampling. `share` is the rank to shard for, if any."""
        batches: Any = loader.batch_sampler
        if type(batches) is data.BatchSampler:
            plain = cls(loader.dataset, batches.sampler, batches.batch_size, batches.drop_last)
        else:
            plain = cls(loader.dataset, loader.sampler if batches is None else batches, None, False)
        if type(plain.sampler) is data.DistributedSampler:
            return replace(plain, share=Rank(plain.sampler.rank, plain.sampler.num_replicas))
        if plain.samplers_rank:
            return plain
        return replace(plain, share=share or ALONE, seed=(seed or 0) if share else seed)

    def __len__(self) -> int:
        return self._steps_from(0)

    def steps_before(self, position: int) -> int:
        """Returns the step at this position, counted back from the end of the epoch.

        The epoch then ends at its length, even if its first steps had another size.
        """
        if self.is_stream or not hasattr(self.sampler, "__len__"):
            return position // self.step_size
        return len(self) - self._steps_from(position)

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, data.IterableDataset)

    @property
    def step_size(self) -> int:
        return (self.batch_size or 1) * self.share.world_size

    @property
    def is_distributed(self) -> bool:
        """Whether it is a `DistributedSampler`, whose order we can take for all ranks at once."""
        return type(self.sampler) is data.DistributedSampler

    @property
    def is_torchs_own(self) -> bool:
        """Whether the sampler is one of torch's, which draw from torch's generators alone."""
        is_wrapper = isinstance(self.sampler, data.BatchSampler)
        return type(self.sampler).__module__.startswith(data.__name__) and not is_wrapper

    @property
    def keeps_iterator(self) -> bool:
        """Whether the sampler holds a running iterator, whose place cannot be saved."""
        holders = (one for _, one in nested(self.sampler, self.dataset))
        parts = [part for one in holders for part in vars(one).values()]
        parts += [part[0] for part in parts if isinstance(part, list) and part]
        return any(isinstance(part, Iterator) for part in parts)

    @property
    def is_dealt(self) -> bool:
        """Whether all ranks go through one order, so that a position suits any number of them."""
        return self.is_distributed or self.share != ALONE

    @property
    def is_plain_shuffle(self) -> bool:
        is_random = type(self.sampler) is data.RandomSampler and not self.sampler.replacement
        return is_random and len(self.sampler) == len(self.dataset)

    @property
    def samplers_rank(self) -> Rank | None:
        """The rank for which a sampler that shards by itself was made."""
        for _, sampler in nested(self.sampler, self.dataset):
            number = _integer(sampler, "rank", "process_index")
            size = _integer(sampler, "num_replicas", "world_size", "num_processes")
            if number is not None and size is not None:
                return Rank(number, size)
        return None

    @property
    def rank(self) -> Rank:
        """This process's rank, whoever does the sharding."""
        return self.share if self.share != ALONE else self.samplers_rank or launchers_rank()

    @property
    def told_epoch(self) -> int | None:
        """What the sampler's `set_epoch` was last given."""
        return next((_integer(sampler, "epoch") for sampler in self._with_epochs()), None)

    def set_epoch(self, epoch: int) -> None:
        for sampler in self._with_epochs():
            sampler.set_epoch(epoch)

    def entries(self, epoch: int) -> Iterator[Any]:
        """Returns the entries of all ranks.

        As in torch, a sampler within a `BatchSampler` starts on first use.
        """
        if self.seed is not None and self.is_plain_shuffle:
            return shuffled(len(self.dataset), self.seed, epoch)
        if self.batch_size or self.is_distributed:
            return self._entries()
        return only_next(iter(self.sampler))

    def _steps_from(self, position: int) -> int:
        sized = self.dataset if self.is_stream else self.sampler
        entries = self.sampler.total_size if self.is_distributed else len(sized)
        left = max(0, entries - position)
        return left // self.step_size if self.drop_last else -(-left // self.step_size)

    def _entries(self) -> Iterator[Any]:
        yield from for_all_ranks(self.sampler) if self.is_distributed else self.sampler

    def _with_epochs(self) -> list[Any]:
        return [one for _, one in nested(self.sampler, self.dataset) if hasattr(one, "set_epoch")]


def only_next(iterator: Iterator[Any]) -> Iterator[Any]:
    """Shields an iterator from further calls of `__iter__`, which would restart some."""
    return map(next, repeat(iterator))


def shuffled(samples: int, seed: int, epoch: int) -> Iterator[int]:
    """Yields the order that `Loader` has for this seed and epoch."""
    key = hashing.key(hashing.ORDER, seed, epoch)
    for start in range(0, samples, _INDICES_AT_ONCE):
        positions = np.arange(start, min(samples, start + _INDICES_AT_ONCE))
        yield from permute(positions, samples, key).tolist()


def for_all_ranks(sampler: Any) -> Any:
    """Returns a copy of a `DistributedSampler` that gives the padded order of all ranks."""
    whole = copy.copy(sampler)
    whole.rank, whole.num_replicas, whole.num_samples = 0, 1, sampler.total_size
    return whole


def launchers_rank() -> Rank:
    """Returns the launcher's rank, or that of a lone process if it cannot be found."""
    with suppress(ConfigError):
        return ranks.find() or ALONE
    return ALONE


def _integer(holder: Any, *names: str) -> int | None:
    values = (getattr(holder, name, None) for name in names)
    return next((int(value) for value in values if isinstance(value, Integral)), None)
