"""Orders that draw from several parts, each of which cycles through its own permutations."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from ingest.order import hashing
from ingest.order.permutation import permute_each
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
        _, rows, run_of = np.unique(starts * period + lanes, return_index=True, return_inverse=True)
        stops = np.minimum(starts + _RUN, end)
        parts, draws = self._runs(lanes[rows], starts[rows], stops[rows], seed)
        return parts[run_of, steps - starts], draws[run_of, steps - starts] * period + lanes

    def _runs(
        self, lanes: np.ndarray, starts: np.ndarray, stops: np.ndarray, seed: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns a row for each run, with each draw's part and its lane's count of that part."""
        slots, before = np.arange(_RUN), self._counts(starts, lanes)
        # A last part stands for the slots that a short run lacks.
        counts = np.column_stack([self._counts(stops, lanes) - before, _RUN - stops + starts])
        numbers = np.arange(counts.shape[1], dtype=np.min_scalar_type(counts.shape[1]))
        in_turn = np.repeat(np.tile(numbers, len(counts)), counts.ravel()).reshape(-1, _RUN)
        offsets = np.pad(before, ((0, 0), (0, 1))) - (np.cumsum(counts, axis=1) - counts)
        keys = hashing.keys(hashing.keys(hashing.key(hashing.BLEND, seed), lanes), starts)
        lots = hashing.keys(keys[:, None], slots)
        lots[slots >= (stops - starts)[:, None]] = hashing.MASK
        parts = np.take_along_axis(in_turn, np.argsort(lots), 1)
        draws = np.empty(lots.shape, int)
        draws_in_turn = np.repeat(offsets.ravel(), counts.ravel()).reshape(-1, _RUN) + slots
        np.put_along_axis(draws, np.argsort(parts, kind="stable"), draws_in_turn, 1)
        return parts, draws

    def _counts(self, draws: np.ndarray, lanes: np.ndarray) -> np.ndarray:
        """Returns how many of each lane's first `draws` draws go to each part.

        The arithmetic is exact. No count ever falls, and each lane rounds in its own way.
        """
        counts = []
        left = Fraction(1)
        halves = 2 * self.period
        draws, rounding = draws.astype(object), (2 * lanes + 1).astype(object)
        for share in self.shares:
            above, below = (share and share / left).as_integer_ratio()
            counts.append((draws * above * halves + rounding * below) // (below * halves))
            draws, left = draws - counts[-1], left - share
        return np.array(counts, np.int64).T


@dataclass(frozen=True, eq=False)
class Balanced(Order):
    """An order in which each round draws once from every class."""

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
