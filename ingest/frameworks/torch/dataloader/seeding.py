"""Seeds the generators for each sample, unless the dataset has no use for that.

Seeding takes longer than fetching a row of numbers, so a dataset of quick samples that seems to
draw nothing is fetched without it. If a batch draws after all, it is fetched again with seeds, so
the result never depends on this.
"""

import random
import re
import time
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

import numpy as np
import torch

from actors.user_code.generators import names_used_by, reachable
from actors.user_code.modules import is_installed
from ingest.frameworks.torch.dataloader.random_states import seed_all

T = TypeVar("T")
_WATCHED_SAMPLES, _LEAST_BATCH, _QUICK_SECONDS = 32, 8, 300e-6
_NAMES_OF_CHANCE = re.compile("rand|seed|rng|get_?state", re.IGNORECASE)


class Seeding:
    def __init__(self, dataset: Any, own: list[Any], has_state: bool) -> None:
        """Starts to watch the dataset. `own` are the generators that it holds."""
        self._dataset, self._own, self._is_skipping = dataset, own, False
        self._may_draw = bool(own) or has_state or _speaks_of_chance(dataset)
        self._watched: list[float] = []
        """The seconds that each of the first samples took."""

    def sample(self, key: int, index: Any) -> Any:
        """Fetches one sample, with the draws that its key gives."""
        if self._is_skipping:
            return self._dataset[index]
        seed_all(key, self._own)
        if self._may_draw or len(self._watched) == _WATCHED_SAMPLES:
            return self._dataset[index]
        started, sample = time.perf_counter(), self._dataset[index]
        self._watched.append(time.perf_counter() - started)
        self._may_draw = _has_drawn_since(key)
        return sample

    def batch(self, size: int, fetch: Callable[[], T]) -> T:
        """Runs `fetch`, which calls `sample` for each of `size` samples."""
        is_known = not self._may_draw and len(self._watched) == _WATCHED_SAMPLES
        if is_known and size >= _LEAST_BATCH and min(self._watched) < _QUICK_SECONDS:
            seed_all(0, [])
            self._is_skipping = True
            try:
                samples = fetch()
            finally:
                self._is_skipping = False
            if not _has_drawn_since(0):
                return samples
            self._may_draw = True
        return fetch()


def _has_drawn_since(key: int) -> bool:
    """Whether anything was drawn since seeding with this key. Comparing states is far slower."""
    found = _next_draws()
    seed_all(key, [])
    return found != _next_draws()


def _next_draws() -> tuple[float, ...]:
    torchs = torch.empty((), dtype=torch.float64, device="cpu").uniform_().item()
    return random.random(), np.random.random(), torchs


def _speaks_of_chance(dataset: Any) -> bool:
    """Whether the script's own code might draw now and then, or read a seed without drawing."""
    codes = (one.__code__ for one in reachable(dataset) if isinstance(one, FunctionType))
    own = (c for c in codes if c.co_name != "__init__" and not is_installed(c.co_filename))
    return any(_NAMES_OF_CHANCE.search(name) for code in own for name in names_used_by(code))
