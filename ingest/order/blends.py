"""Orders that draw from several parts, each of which cycles through its own permutations."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from ingest.order import hashing
from ingest.order.permutation import permute, permute_each
from ingest.order.stream import Order

_RUN = 256
"""Every run of this many draws holds the parts in proportion, in random order."""


@dataclass(frozen=True, eq=False)
class Mixture(Order):
    """Draws from parts by weight.

    Each of `period` lanes draws for itself, so a part's lanes keep their ranks.
    """

    parts: Sequence[Order]
    shares: Sequence[Fraction]

    @property
    def period(self) -> int:
        return max(part.period for part in self.parts)

    @property
    def window_rows(self) -> int:
        drawn = [(p, s) for p, s in zip(self.parts, self.shares, strict=True) if s]
        return max(int(part.window_rows / share) for part, share in drawn)

    def at(self, positions: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
        parts, draws = self._draws(positions.astype(np.int64), seed)
        ids, keys = np.empty(len(positions), np.int64), np.empty(len(positions), np.uint64)
        first = 0
        for number, part in enumerate(self.parts):
            if (rows := parts == number).any():
                ids[rows], keys[rows] = part.at(
                    draws[rows], hashing.key(hashing.BLEND, seed, number)
                )
                ids[rows] += first
            first += part.samples
        return ids, keys

    def _draws(self, positions: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the part at each position, and the position in that part's own stream."""
        period = self.period
        steps, lanes = np.divmod(positions, period)
        epochs = positions // self.samples
        # Runs end with the epoch, so that it holds the parts in proportion too.
        first, end = (-((lanes - epoch * self.samples) // period) for epoch in (epochs, epochs + 1))
        starts = steps - (steps - first) % _RUN
        runs = np.stack([lanes, starts, np.minimum(starts + _RUN, end)], axis=1)
        runs, run_of = np.unique(runs, axis=0, return_inverse=True)
        parts, draws = np.empty_like(positions), np.empty_like(positions)
        for number, (lane, start, stop) in enumerate(runs.tolist()):
            before = self._counts(start, lane, period)
            counts = self._counts(stop, lane, period) - before
            key = hashing.key(hashing.BLEND, seed, lane, start)
            shuffled = permute(np.arange(stop - start), stop - start, key)
            chosen = np.repeat(np.arange(len(counts)), counts)[shuffled]
            earlier = np.empty_like(chosen)
            firsts = np.repeat(np.cumsum(counts) - counts, counts)
            earlier[np.argsort(chosen, kind="stable")] = np.arange(len(chosen)) - firsts
            rows = run_of.ravel() == number
            within = steps[rows] - start
            parts[rows] = chosen[within]
            draws[rows] = (before[chosen[within]] + earlier[within]) * period + lane
        return parts, draws

    def _counts(self, draws: int, lane: int, period: int) -> np.ndarray:
        """Returns how a lane's first draws divide.

        No count ever falls, and lanes round differently.
        """
        counts, left, rounding = [], Fraction(1), Fraction(2 * lane + 1, 2 * period)
        for share in self.shares:
            counts.append(int(draws * share / left + rounding) if share else 0)
            draws, left = draws - counts[-1], left - share
        return np.array(counts)


@dataclass(frozen=True, eq=False)
class Balanced(Order):
    """Each round draws once from every class."""

    sizes: np.ndarray
    members: np.ndarray
    """The ids, class after class."""

    def at(self, positions: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
        key = hashing.key(hashing.BLEND, seed)
        rounds, turns = np.divmod(positions.astype(np.int64), len(self.sizes))
        counts = np.full(len(turns), len(self.sizes))
        classes = permute_each(turns, counts, hashing.keys(hashing.key(key, 0), rounds))
        cycles, offsets = np.divmod(rounds, self.sizes[classes])
        keys = hashing.keys(hashing.keys(hashing.key(key, 1), classes), cycles)
        firsts = np.cumsum(self.sizes) - self.sizes
        ids = self.members[firsts[classes] + permute_each(offsets, self.sizes[classes], keys)]
        return ids, hashing.keys(hashing.keys(hashing.key(key, 2), cycles), ids)
