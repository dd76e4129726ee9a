"""The endless stream of samples: every epoch's order, laid end to end."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from ingest.order import hashing
from ingest.order.permutation import permute


@dataclass(frozen=True, eq=False)
class Order(ABC):
    """How a source is shuffled."""

    samples: int

    @abstractmethod
    def at(self, positions: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the sample ids at these positions, and the keys of their augmentations."""

    @property
    def period(self) -> int:
        """The number of lanes. Ranks read no chunk twice if their count divides it."""
        return 1

    @property
    def window_rows(self) -> int:
        """The number of positions for which a chunk may be in use."""
        return self.samples


@dataclass(frozen=True, eq=False)
class Permutations(Order):
    """An order in which each epoch is a permutation."""

    def at(self, positions: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
        epochs, ids = np.divmod(positions.astype(np.int64), self.samples)
        keys = np.empty(len(ids), np.uint64)
        for epoch in np.unique(epochs).tolist():
            rows = epochs == epoch
            ids[rows] = self._permute(ids[rows], hashing.key(hashing.ORDER, seed, epoch))
            keys[rows] = hashing.augmentation_keys(seed, epoch, ids[rows])
        return ids, keys

    def _permute(self, offsets: np.ndarray, key: int) -> np.ndarray:
        return permute(offsets, self.samples, key)


class _Unshuffled(Permutations):
    def _permute(self, offsets: np.ndarray, key: int) -> np.ndarray:
        return offsets


@dataclass(frozen=True)
class Stream:
    samples: int
    seed: int
    shuffle: bool
    order: Order | None = None

    def at(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the sample ids at these positions, and the keys of their augmentations."""
        if not self.shuffle:
            return _Unshuffled(self.samples).at(positions, self.seed)
        return (self.order or Permutations(self.samples)).at(positions, self.seed)
