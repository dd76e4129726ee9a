"""Finishes an epoch that a version 1 state was saved in.

That loader always sharded, and drew each epoch's order from a seeded copy of the sampler.
"""

import copy
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch.utils import data

from actors.user_code.seeds import seeded
from ingest import arguments
from ingest.errors import ConfigError
from ingest.frameworks.torch.dataloader.sampling import (
    Sampling,
    for_all_ranks,
    launchers_rank,
    shuffled,
)
from ingest.order import hashing
from ingest.runtime.ranks import ALONE
from ingest.sources.readers import known_datasets


@dataclass(frozen=True)
class _Sampling(Sampling):
    order: Iterable[Any] = ()

    def entries(self, epoch: int) -> Iterator[Any]:
        return iter(self.order)


def sampling_of(sampling: Sampling, epoch: int, seed: int, shuffle: bool | None) -> Sampling:
    """Returns the sampling that version 1 had. `shuffle` is None for a sampler's own order."""
    share = sampling.share
    order: Iterable[Any]
    if sampling.seed is None and not sampling.is_distributed:
        share = ALONE if _replicas(sampling.sampler) else launchers_rank()
    if shuffle is None:
        with seeded(key := hashing.key(hashing.ORDER, seed, epoch)):
            entries = _copy_for(sampling.sampler, epoch, key)
            order = [[*entry] if type(entry) is list else entry for entry in entries]
    else:
        samples = len(sampling.dataset)
        order = [*shuffled(samples, seed, epoch)] if shuffle else range(samples)
    changed: dict[str, Any] = {"share": share, "seed": seed, "order": order}
    return _Sampling(**vars(sampling) | changed)


def load(state: Mapping[str, Any], sampling: Sampling) -> tuple[int, int, dict[str, Any]]:
    """Returns a state's epoch, its position there, and the last arguments of `sampling_of`."""
    epoch, position, samples, seed = (
        arguments.integer(f"the state's {name}", state.get(name))
        for name in ("epoch", "position", "samples", "seed")
    )
    source, sampler = state.get("source"), sampling.sampler
    is_sized = not sampling.is_stream and isinstance(sampler, Sized)
    # A script that relied on the sharding may now have a DistributedSampler, as Lightning adds one.
    is_plain = sampling.is_plain_shuffle or type(sampler) is data.SequentialSampler
    shuffle = None
    if is_sized and (is_plain or sampling.is_distributed) and source == _source(sampling, None):
        shuffle = bool(state.get("shuffle"))
        fits = samples == len(sampling.dataset)
    else:
        fits = is_sized and source == _source(sampling, sampler)
        fits = fits and (sampling.is_distributed or samples == len(sampler))
    if not fits:
        raise ConfigError(
            "the loader state does not fit this loader: it is of another dataset or sampler. "
            "Build the loader as it was, or start from set_epoch instead"
        )
    if not 0 <= position - epoch * samples < samples:
        raise ConfigError("the loader state is damaged: its position lies outside its epoch")
    return epoch, position - epoch * samples, {"seed": seed, "shuffle": shuffle}


def _source(sampling: Sampling, sampler: Any) -> str:
    """Returns version 1's hash of the dataset and the sampler, which is None if none was given."""
    inner, ids = known_datasets.without_subsets(sampling.dataset)
    parts = [type(inner).__name__, len(inner), type(sampler).__name__, getattr(sampler, "seed", 0)]
    if (replicas := _replicas(sampler)) and not sampling.is_distributed:
        parts.append(replicas)
    indices = b"" if ids is None else ids.astype("<i8").tobytes()
    return hashlib.sha256(repr(parts).encode() + indices).hexdigest()[:32]


def _chain(sampler: Any) -> Iterator[Any]:
    while hasattr(sampler, "__iter__"):
        yield sampler
        sampler = getattr(sampler, "sampler", None)


def _replicas(sampler: Any) -> int | None:
    own = (one for one in _chain(sampler) if hasattr(one, "num_replicas") and hasattr(one, "rank"))
    return next((int(one.num_replicas) for one in own), None)


def _copy_for(sampler: Any, epoch: int, key: int) -> Any:
    copies = [copy.copy(one) for one in _chain(sampler)]
    for one, inner in pairwise(copies):
        one.sampler = inner
    for one in copies:
        if isinstance(generator := getattr(one, "generator", None), torch.Generator):
            seed = hashing.key(key, generator.initial_seed())
            one.generator = torch.Generator().manual_seed(seed)
        if hasattr(one, "set_epoch"):
            one.set_epoch(epoch)
    return for_all_ranks(copies[0]) if type(sampler) is data.DistributedSampler else copies[0]
