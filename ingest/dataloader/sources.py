"""A dataset's source as a sampler sees it: an epoch need not be as long as the dataset."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ingest.dataloader.sampling import SamplerOrder, Sampling
from ingest.order.stream import Passwise
from ingest.sources import known_datasets
from ingest.sources.catalog import Catalog, Load, Reader, load_now
from ingest.sources.source import Source


class SampledSource(Source):
    def __init__(
        self, parent: Catalog, dataset: Any, sampling: Sampling, order: SamplerOrder | None
    ) -> None:
        super().__init__(_Sampled(parent, order, _identity(dataset, sampling)))

    def name(self, i: int) -> str:
        return self.catalog.name(int(i))


def _identity(dataset: Any, sampling: Sampling) -> list[bytes]:
    """The same on both paths, so that a state outlives a change of the transform."""
    inner, ids = known_datasets.without_subsets(dataset)
    sampler = sampling.sampler
    parts = [type(inner).__name__, len(inner), type(sampler).__name__, getattr(sampler, "seed", 0)]
    if (own := sampling.own_rank) and not sampling.is_distributed:
        parts.append(own[1])
    return [repr(parts).encode(), b"" if ids is None else ids.astype("<i8").tobytes()]


class _Sampled(Catalog):
    def __init__(self, parent: Catalog, order: SamplerOrder | None, identity: list[bytes]) -> None:
        self._parent, self._identity, self.schema = parent, identity, parent.schema
        self.order = order or Passwise(len(parent))

    def __len__(self) -> int:
        return self.order.samples

    def name(self, i: int) -> str:
        return self._parent.name(i)

    def locate(self, ids: np.ndarray, load: Load = load_now) -> Any:
        return self._parent.locate(ids, load)

    def reader(self) -> Reader:
        return self._parent.reader()

    def identify(self) -> Iterable[bytes]:
        return self._identity

    def version(self) -> str:
        return self._parent.version()
