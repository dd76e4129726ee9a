"""A keyed bijection of 0..n-1 that is computed only where it is asked for."""

import math

import numpy as np

from ingest.order import hashing

# A Feistel network on a few values is measurably uneven, and sorting a few is cheap.
_SORT_UP_TO = 1024
_ROUNDS = 6
_ROUNDS_FOR_ANY_SIZE = 10


def permute(positions: np.ndarray, n: int, key: int) -> np.ndarray:
    if n <= _SORT_UP_TO:
        return np.argsort(hashing.keys(key, np.arange(n)), kind="stable")[positions]
    side = np.uint64(math.isqrt(n - 1) + 1)
    values = _feistel(positions.astype(np.uint64), side, key)
    # The network permutes side² values; walking on along a cycle leads back below n.
    while (outside := values >= n).any():
        values[outside] = _feistel(values[outside], side, key)
    return values.astype(np.int64)


def permute_each(positions: np.ndarray, sizes: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Applies many permutations at once, since each position has its own n and key."""
    sides = np.ceil(np.sqrt(sizes)).astype(np.uint64)
    turns = hashing.keys(keys, np.arange(_ROUNDS_FOR_ANY_SIZE)[:, None])
    values = positions.astype(np.uint64)
    rows = np.arange(len(positions))
    while rows.size:
        side = sides[rows]
        left, right = np.divmod(values[rows], side)
        for key in turns[:, rows]:
            left, right = right, (left + hashing.keys(key, right) % side) % side
        values[rows] = left * side + right
        rows = rows[values[rows].astype(np.int64) >= sizes[rows]]
    return values.astype(np.int64)


def _feistel(values: np.ndarray, side: np.uint64, key: int) -> np.ndarray:
    left, right = np.divmod(values, side)
    for turn in range(_ROUNDS):
        left, right = right, (left + hashing.keys(hashing.key(key, turn), right) % side) % side
    return left * side + right
