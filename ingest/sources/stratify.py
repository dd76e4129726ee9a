"""Divides a source's ids into parts, class by class."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from ingest.order import hashing


def stratified(classes: np.ndarray, shares: Sequence[Fraction], seed: int) -> list[np.ndarray]:
    """Divides ids into parts, each of which has every class within one sample of its share.

    Args:
        classes: Each sample's class.
        shares: Each part's share. They add up to 1.
        seed: It fixes which samples go where.

    Returns:
        Each part's ids, in order.
    """
    rng = hashing.keys(hashing.key(hashing.SPLIT, seed), np.arange(len(classes)))
    counts: list[int] = []
    owed = [Fraction(0)] * len(shares)
    for size in np.unique(classes, return_counts=True)[1].tolist():
        due = [size * share for share in shares]
        given = [math.floor(amount) for amount in due]
        owed = [debt + amount % 1 for debt, amount in zip(owed, due, strict=True)]
        # Odd samples go to the parts that rounding has cost most, so the totals fit too.
        takers = sorted((p for p, amount in enumerate(due) if amount % 1), key=lambda p: -owed[p])
        for part in takers[: size - sum(given)]:
            given[part] += 1
            owed[part] -= 1
        counts += given
    part_of = np.empty(len(classes), np.int64)
    part_of[np.lexsort((rng, classes))] = np.repeat(np.arange(len(counts)) % len(shares), counts)
    return [np.flatnonzero(part_of == part) for part in range(len(shares))]
