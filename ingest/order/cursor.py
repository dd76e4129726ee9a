"""Where a loader stands, and how iterating, breaking and looking at the first batch move it."""

import inspect
import sys
from collections.abc import Callable, Generator
from typing import TypeVar

from ingest.errors import ConfigError
from ingest.order.batcher import Batcher
from ingest.order.state import Place

T = TypeVar("T")
_MOST_LOOKS = 8


class Cursor:
    """A loader's position.

    An iteration that ends after its first batch is a *look*, and the next one starts there again.
    """

    def __init__(self, batcher: Batcher, *, limits_looks: bool) -> None:
        self.batcher, self._limits_looks = batcher, limits_looks
        self.place = Place(0, 0, 0)
        self._epoch_begun = False
        self._iteration = self._looks = 0
        self._before_look: tuple[Place, bool] | None = None

    def move_to(self, place: Place) -> None:
        """Makes the next iteration start exactly here, and ends an open one."""
        self.place, self._epoch_begun, self._before_look = place, False, None
        self._iteration += 1
        self._looks = 0

    def adopt(self, other: "Cursor") -> None:
        """Takes the position over from a cursor of another global batch."""
        place, begun = other._before_look or (other.place, other._epoch_begun)
        self.move_to(self.batcher.adopt(place, other.batcher.steps))
        self._epoch_begun = begun

    def upcoming(self) -> Place:
        """Returns where a new iteration would start."""
        place, begun = self._before_look or (self.place, self._epoch_begun)
        return self.batcher.next_epoch(place) if begun else place

    def begin(self) -> tuple[int, Place]:
        """Ends any open iteration, and returns the number and first place of a new one."""
        self.undo_look()
        if self._limits_looks and self._looks >= _MOST_LOOKS:
            self._looks = 0
            raise ConfigError(
                f"{_MOST_LOOKS} iterations in a row took only their first batch, which is the same "
                "batch each time. To go through the data, keep one iterator: batches = "
                "iter(loader), then next(batches). To repeat a batch, keep that batch"
            )
        self._iteration += 1
        place = self.upcoming()
        if place.step >= self.batcher.steps_in(place.epoch):  # less than a step was left
            self.move_to(self.batcher.next_epoch(place))
        return self._iteration, place

    def require_open(self, iteration: int) -> None:
        if iteration != self._iteration:
            raise ConfigError(
                "this iteration cannot go on: the loader was iterated again, or moved "
                "by set_epoch or load_state_dict; use one loader for each open iteration"
            )

    def hand_out(self, place: Place, *, is_first: bool) -> None:
        """Moves past the batch at this place."""
        before = self.place, self._epoch_begun
        self.place = self.batcher.after(place)
        self._epoch_begun = self.place.epoch == place.epoch
        self._before_look = before if is_first and self._epoch_begun else None
        self._looks = self._looks + 1 if self._before_look else 0

    def undo_look(self) -> None:
        if self._before_look is not None:
            self.place, self._epoch_begun = self._before_look
            self._before_look = None

    def iterate(self, produce: Callable[[Place], T]) -> Generator[T, None, None]:
        """Yields one epoch. The cursor moves only as a batch is handed out."""
        iteration, first = self.begin()
        place, asked_at = first, _callers_instruction()
        is_exiting = sys.is_finalizing  # kept here, since Python empties its modules as it exits
        try:
            while place.epoch == first.epoch and place.step < self.batcher.steps_in(place.epoch):
                self.require_open(iteration)
                self._before_look = None  # asking for a second batch makes it no look
                # Held in a list that is emptied on the way out, so that the batch's memory
                # is free as soon as the user lets go of it.
                batch = [produce(place)]
                self.hand_out(place, is_first=place == first)
                place = self.place
                yield batch.pop()
        finally:
            # `next(iter(loader))` drops its iterator in the very call that takes the batch. A
            # loop has run its body by the time it breaks, so the saved state keeps that step.
            is_open = iteration == self._iteration and not is_exiting()
            if is_open and _callers_instruction() == asked_at:
                self.undo_look()


def _callers_instruction() -> tuple[int, int] | None:
    """Identifies the instruction that is running in the nearest caller that is no generator."""
    frame = inspect.currentframe()
    while frame and (frame := frame.f_back):
        if not frame.f_code.co_flags & inspect.CO_GENERATOR:
            return id(frame.f_code), frame.f_lasti
    return None
