"""SplitMix64, the one source of chance.

It is written out because NumPy does not promise the same streams from version to version.
Saved states rely on these values, so they never change.
"""

import numpy as np

MASK = (1 << 64) - 1
GAMMA = 0x9E3779B97F4A7C15
_FIRST, _SECOND = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB

ORDER, AUGMENTATION, BLEND, BUCKETS = 1, 2, 3, 4
"""Each use of keys has its own number, so that they never correlate."""
SPLIT = 4
"""The number for splits. `BUCKETS` has it too, but its keys are hashed twice more."""


def scramble(x: int) -> int:
    x = (x ^ x >> 30) * _FIRST & MASK
    x = (x ^ x >> 27) * _SECOND & MASK
    return x ^ x >> 31


def key(*parts: int) -> int:
    """Returns a seed of 64 bits that depends on all these numbers, and on their order.

    Args:
        *parts: Integers, such as a seed, an epoch and a step.
    """
    result = 0
    for part in parts:
        result = scramble((result + (part + 1) * GAMMA) & MASK)
    return result


def keys(parent: int | np.ndarray, parts: np.ndarray) -> np.ndarray:
    """Returns a uint64 key for each part.

    It holds that `keys(key(*a), parts)[i] == key(*a, parts[i])`.
    """
    x = (parts.astype(np.uint64) + np.uint64(1)) * np.uint64(GAMMA) + np.asarray(parent, np.uint64)
    x = (x ^ x >> np.uint64(30)) * np.uint64(_FIRST)
    x = (x ^ x >> np.uint64(27)) * np.uint64(_SECOND)
    return x ^ x >> np.uint64(31)


def augmentation_keys(seed: int, epoch: int, ids: np.ndarray) -> np.ndarray:
    return keys(key(AUGMENTATION, seed, epoch), ids)
