"""Finishes an epoch that a version 1 state was saved in.

That loader always sharded, and drew each epoch's order from a seeded copy of the sampler.
"""

import copy
import hashlib
from collections.abc import Iterator, Mapping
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
    def entries(self, epoch: int) -> Iterator[Any]:
        assert self.seed is not None
        if self.is_plain_shuffle:
            return shuffled(len(self.dataset), self.seed, epoch)
        key = hashing.key(hashing.ORDER, self.seed, epoch)
        with seeded(key):
            entries = _copy_for(self.sampler, epoch, key)
            return iter([[*entry] if type(entry) is list else entry for entry in entries])


def sampling_of(sampling: Sampling, seed: int) -> Sampling:
    """With the order and the sharding of version 1."""
    share = sampling.share
    if sampling.seed is None and not sampling.is_distributed:
        share = ALONE if _replicas(sampling.sampler) else launchers_rank()
    changed: dict[str, Any] = {"share": share, "seed": seed}
    return _Sampling(**vars(sampling) | changed)


def load(state: Mapping[str, Any], sampling: Sampling) -> tuple[int, int, int]:
    """The epoch, the position within it, and the seed."""
    epoch, position, samples, seed = (
        arguments.integer(f"the state's {name}", state.get(name))
        for name in ("epoch", "position", "samples", "seed")
    )
    is_sized = not sampling.is_stream and hasattr(sampling.sampler, "__len__")
    has_length = is_sized and (sampling.is_distributed or samples == len(sampling.sampler))
    if not has_length or state.get("source", "") not in _fingerprints(sampling):
        raise ConfigError(
            "the loader state does not fit this loader: it is of another dataset or sampler. "
            "Build the loader as it was, or start from set_epoch instead"
        )
    if not 0 <= position - epoch * samples < samples:
        raise ConfigError("the loader state is damaged: its position lies outside its epoch")
    return epoch, position - epoch * samples, seed


def _fingerprints(sampling: Sampling) -> Iterator[str]:
    inner, ids = known_datasets.without_subsets(sampling.dataset)
    sampler, replicas = sampling.sampler, _replicas(sampling.sampler)
    is_plain = sampling.is_plain_shuffle or type(sampler) is data.SequentialSampler
    for one in [None, sampler] if is_plain else [sampler]:
        parts = [type(inner).__name__, len(inner), type(one).__name__, getattr(one, "seed", 0)]
        parts += [replicas] if replicas and not sampling.is_distributed else []
        indices = b"" if ids is None else ids.astype("<i8").tobytes()
        yield hashlib.sha256(repr(parts).encode() + indices).hexdigest()[:32]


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
