"""One sample's random numbers."""

import math
from typing import TypeVar

import numpy as np

from ingest.order.hashing import GAMMA, MASK, scramble

T = TypeVar("T")


class Rng:
    """Gives one sample's random numbers. The n-th number depends on the key and n alone.

    Args:
        key: An integer of 64 bits, which is made from the seed, the epoch and the sample.
    """

    __slots__ = ("_state",)

    def __init__(self, key: int) -> None:
        self._state = key

    def key(self) -> int:
        self._state = state = (self._state + GAMMA) & MASK
        return scramble(state)

    def uniform(self, low: float, high: float) -> float:
        return low + (high - low) * (self.key() >> 11) * 2.0**-53

    def integer(self, low: int, high: int) -> int:
        """Returns an integer from `low` to `high`, with both ends included."""
        return low + (self.key() * (high - low + 1) >> 64)

    def normal(self, mean: float, deviation: float) -> float:
        radius = math.sqrt(-2 * math.log(1 - self.uniform(0, 1)))
        return mean + deviation * radius * math.cos(self.uniform(0, math.tau))

    def happens(self, probability: float) -> bool:
        return self.uniform(0.0, 1.0) < probability

    def shuffle(self, items: list[T]) -> None:
        for last in range(len(items) - 1, 0, -1):
            other = self.integer(0, last)
            items[last], items[other] = items[other], items[last]

    def fork(self) -> "Rng":
        """Returns an independent generator for a view. It takes one number of this one."""
        return Rng(self.key())

    def generator(self) -> np.random.Generator:
        """Returns an independent stream, whose use does not shift the numbers drawn after it."""
        return np.random.Generator(np.random.PCG64(self.key()))
