"""Records one iteration over a sampler or a stream, so that it can be repeated after a restart."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice, pairwise
from typing import Any

from ingest.frameworks.torch.dataloader import random_states
from ingest.frameworks.torch.dataloader.random_states import States

_OPENING = -1
"""The position at which the iterator is made."""
_LONGEST_LOG = 1000


class Recording:
    """Logs a generator's state whenever the iteration draws from it after other code has.

    Most samplers draw only at their start, so the log has one entry. Where `states` has one for a
    generator, the iteration draws from that and leaves the generator alone.
    """

    def __init__(self, generators: list[Any], states: States, first: int = 0) -> None:
        """Starts a recording. The generators before the place `first` are known to be unused."""
        self.generators, self.states = generators, states
        self._places = range(first, len(generators))
        self.position = 0
        """How many entries have been asked for."""
        self.log: list[list[Any]] = []
        """Each entry holds a position, a generator's place, and its state at that position."""
        self.left: States = {}
        """The states in which the iteration left the generators that it uses."""
        self._entries: Iterator[Any] = iter(())

    def open(self, make_iterator: Callable[[], Iterator[Any]]) -> None:
        with self._watching(_OPENING, self.states):
            self._entries = make_iterator()

    def take(self, count: int) -> list[Any]:
        with self._watching(self.position, self.states):
            self.position += count
            return [*islice(self._entries, count)]

    def replay(
        self,
        make_iterator: Callable[[], Iterator[Any]],
        log: list[list[Any]],
        stop: int,
        keep_from: int,
    ) -> list[Any]:
        """Repeats a recorded iteration up to `stop`, and returns the entries from `keep_from`."""
        states, kept = dict(self.states), list[Any]()
        marks = {_OPENING, 0, keep_from, stop, *(entry[0] for entry in log if entry[0] < stop)}
        for start, end in pairwise(sorted(marks)):
            states |= {place: random_states.decode(s) for at, place, s in log if at == start}
            with self._watching(start, states):
                if start == _OPENING:
                    self._entries = make_iterator()
                elif start < keep_from:
                    deque(islice(self._entries, end - start), maxlen=0)
                else:
                    kept += islice(self._entries, end - start)
        self.position = stop
        # A generator that is not in the log was not repeated, so it has moved on.
        logged = {place for _, place, _ in log}
        self.states |= {place: states[place] for place in self.states.keys() - logged}
        return kept

    @contextmanager
    def _watching(self, position: int, states: States) -> Iterator[None]:
        swaps = {place: states[place] for place in self._places if place in states}
        with random_states.swapped(self.generators, swaps):
            before = {place: random_states.get(self.generators[place]) for place in self._places}
            try:
                yield
            finally:
                for place in self._places:
                    after = random_states.get(self.generators[place])
                    if place in swaps:
                        states[place] = after
                    if after == before[place]:
                        continue
                    if before[place] != self.left.get(place):
                        self.log.append([position, place, random_states.encode(before[place])])
                    self.left[place] = after
                if len(self.log) > _LONGEST_LOG:  # the first and the latest draws matter most
                    del self.log[_LONGEST_LOG // 2]
