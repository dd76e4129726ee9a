"""A keyed bijection of 0..n-1 that is computed only where it is asked for."""

import math

import numpy as np

from ingest.order import hashing

# A Feistel network on a few values is measurably uneven, and sorting a few is cheap.
_SORT_UP_TO = 1024
_ROUNDS = 6


def permute(positions: np.ndarray, n: int, key: int) -> np.ndarray:
    if n <= _SORT_UP_TO:
        return np.argsort(hashing.keys(key, np.arange(n)), kind="stable")[positions]
    side = np.uint64(math.isqrt(n - 1) + 1)
    values = _feistel(positions.astype(np.uint64), side, key)
    # The network permutes side² values; walking on along a cycle leads back below n.
    while (outside := values >= n).any():
        values[outside] = _feistel(values[outside], side, key)
    return values.astype(np.int64)


def _feistel(values: np.ndarray, side: np.uint64, key: int) -> np.ndarray:
    left, right = np.divmod(values, side)
    for turn in range(_ROUNDS):
        left, right = right, (left + hashing.keys(hashing.key(key, turn), right) % side) % side
    return left * side + right
