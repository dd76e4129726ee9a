"""One sample's random numbers."""

from typing import TypeVar

import numpy as np

from ingest.order.hashing import GAMMA, MASK, scramble

T = TypeVar("T")


class Chance:
    """A counter-based generator: the n-th number depends on the key and n alone."""

    __slots__ = ("_state",)

    def __init__(self, key: int) -> None:
        self._state = key

    def _bits(self) -> int:
        self._state = state = (self._state + GAMMA) & MASK
        return scramble(state)

    def uniform(self, low: float, high: float) -> float:
        return low + (high - low) * (self._bits() >> 11) * 2.0**-53

    def integer(self, low: int, high: int) -> int:
        """Both ends are included."""
        return low + (self._bits() * (high - low + 1) >> 64)

    def happens(self, probability: float) -> bool:
        return self.uniform(0.0, 1.0) < probability

    def shuffle(self, items: list[T]) -> None:
        for last in range(len(items) - 1, 0, -1):
            other = self.integer(0, last)
            items[last], items[other] = items[other], items[last]

    def fork(self) -> "Chance":
        """For a view. Like `generator`, it takes one number, however many it gives."""
        return Chance(self._bits())

    def generator(self) -> np.random.Generator:
        """An independent stream, whose use does not shift the numbers drawn after it."""
        return np.random.Generator(np.random.PCG64(self._bits()))
