"""From torch's samplers to an order that depends on the seed and the epoch alone."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch.utils import data

from actors.seeding import seeded
from ingest.errors import ConfigError
from ingest.order import hashing
from ingest.order.stream import Order


@dataclass(frozen=True)
class Sampling:
    """What fills the places of an epoch, and how many places make a rank's batch."""

    batch_size: int
    drop_last: bool
    shuffle: bool
    sampler: Any = None
    """None for every sample once."""
    gives_batches: bool = False
    """Whether each of the sampler's entries is a whole batch."""

    @classmethod
    def of(cls, loader: data.DataLoader[Any]) -> "Sampling":
        batches: Any = loader.batch_sampler
        sampler, size, drop_last = loader.sampler, 1, False
        if type(batches) is data.BatchSampler:
            sampler, size, drop_last = batches.sampler, batches.batch_size, batches.drop_last
        elif batches is not None:
            return cls(1, False, True, _sized(batches, "batch_sampler"), gives_batches=True)
        is_whole = len(_sized(sampler, "sampler")) == len(_sized(loader.dataset, "dataset"))
        if is_whole and type(sampler) is data.SequentialSampler:
            return cls(size, drop_last, False)
        is_shuffle = type(sampler) is data.RandomSampler and not sampler.replacement
        if is_whole and is_shuffle and sampler.generator is loader.generator:  # type: ignore[attr-defined]
            return cls(size, drop_last, True)
        return cls(size, drop_last, True, sampler)

    @property
    def own_rank(self) -> tuple[int, int] | None:
        """The rank and world size for which the sampler was made, if it was made for one."""
        for sampler in _nested(self.sampler):
            if hasattr(sampler, "num_replicas") and hasattr(sampler, "rank"):
                return int(sampler.rank), int(sampler.num_replicas)
        return None

    @property
    def is_distributed(self) -> bool:
        """`DistributedSampler` deals as we do, so we take its order for all ranks at once."""
        return type(self.sampler) is data.DistributedSampler

    @property
    def told_epoch(self) -> int | None:
        """What the script last gave to the sampler's `set_epoch`."""
        told = (s for s in _nested(self.sampler) if hasattr(s, "set_epoch"))
        epoch = next((getattr(sampler, "epoch", None) for sampler in told), None)
        return int(epoch) if isinstance(epoch, Integral) else None

    def sampler_for(self, epoch: int, key: int) -> Any:
        """A copy, since the order is asked for ahead of the script's own epoch."""
        own = outer = copy.copy(self.sampler)
        while True:
            if isinstance(generator := getattr(own, "generator", None), torch.Generator):
                own.generator = torch.Generator().manual_seed(
                    hashing.key(key, generator.initial_seed())
                )
            if not _is_sampler(getattr(own, "sampler", None)):
                break
            own.sampler = copy.copy(own.sampler)
            own = own.sampler
        for sampler in _nested(outer):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        if type(outer) is data.DistributedSampler:
            outer.rank, outer.num_replicas, outer.num_samples = 0, 1, outer.total_size
        return outer


@dataclass(frozen=True, eq=False)
class SamplerOrder(Order):
    """If the sampler gives anything but indices, an id is a position, and `entry` looks it up."""

    sampling: Sampling
    seed: int
    _epochs: dict[int, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, sampling: Sampling, seed: int) -> "SamplerOrder":
        if not (samples := len(sampling.sampler_for(0, 0))):
            raise ConfigError("the sampler is empty")
        return cls(samples, sampling, seed)

    @cached_property
    def gives_indices(self) -> bool:
        return isinstance(self._entries(0), np.ndarray)

    def at(self, positions: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
        ids, keys = positions.astype(np.int64), np.empty(len(positions), np.uint64)
        epochs, offsets = np.divmod(ids, self.samples)
        for epoch in np.unique(epochs).tolist():
            rows = epochs == epoch
            # By place, so that a sample that is drawn twice is augmented in two ways.
            keys[rows] = hashing.augmentation_keys(seed, epoch, offsets[rows])
            if self.gives_indices:
                ids[rows] = self._entries(epoch)[offsets[rows]]
        return ids, keys

    def entry(self, position: int) -> Any:
        epoch, offset = divmod(position, self.samples)
        return self._entries(epoch)[offset]

    def forget(self) -> None:
        self._epochs.clear()

    def _entries(self, epoch: int) -> Any:
        if epoch not in self._epochs:
            key = hashing.key(hashing.ORDER, self.seed, epoch)
            with seeded(key):
                entries = [_plain(entry) for entry in self.sampling.sampler_for(epoch, key)]
            if len(entries) != self.samples:
                raise ConfigError(
                    f"the sampler gives {len(entries)} entries in epoch {epoch}, but its length "
                    f"was {self.samples}; every epoch must be as long"
                )
            for old in [*self._epochs][:-2]:
                del self._epochs[old]
            are_indices = all(type(entry) is int and entry >= 0 for entry in entries)
            self._epochs[epoch] = np.array(entries, np.int64) if are_indices else entries
        return self._epochs[epoch]


def _plain(entry: Any) -> Any:
    if isinstance(entry, np.ndarray | np.integer | torch.Tensor):
        return entry.tolist()
    return list(entry) if isinstance(entry, list) else entry  # some samplers fill one list anew


def _is_sampler(value: Any) -> bool:
    return hasattr(value, "__iter__")


def _nested(sampler: Any) -> Iterator[Any]:
    while _is_sampler(sampler):
        yield sampler
        sampler = getattr(sampler, "sampler", None)


def _sized(value: Any, name: str) -> Any:
    if not hasattr(value, "__len__"):
        raise ConfigError(f"the {name} has no __len__, so no position in it can be saved")
    return value
