"""The endless stream of samples: every epoch's permutation, laid end to end."""

from dataclasses import dataclass

import numpy as np

from ingest.order import hashing
from ingest.order.permutation import permute


@dataclass(frozen=True)
class Stream:
    samples: int
    seed: int
    shuffle: bool

    def at(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The sample ids at these positions, and the keys of their augmentations."""
        epochs, ids = np.divmod(positions.astype(np.int64), self.samples)
        keys = np.empty(len(ids), np.uint64)
        for epoch in np.unique(epochs).tolist():
            rows = epochs == epoch
            if self.shuffle:
                key = hashing.key(hashing.ORDER, self.seed, epoch)
                ids[rows] = permute(ids[rows], self.samples, key)
            keys[rows] = hashing.augmentation_keys(self.seed, epoch, ids[rows])
        return ids, keys
