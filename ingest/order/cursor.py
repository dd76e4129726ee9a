"""Where a loader stands, and how iterating, breaking and peeking move it."""

from collections.abc import Callable, Generator
from typing import TypeVar

from ingest.errors import ConfigError
from ingest.order.schedule import Place, Schedule

T = TypeVar("T")


class Cursor:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.place = Place(0, 0, 0)
        self._epoch_begun = False
        self._iteration: object | None = None
        self._before_peek: tuple[Place, bool] | None = None

    def move_to(self, place: Place) -> None:
        """The next iteration starts exactly here, and an open one is over."""
        self.place = place
        self._epoch_begun = False
        self._iteration = self._before_peek = None

    def adopt(self, other: "Cursor") -> None:
        """Take over from a cursor of another global batch."""
        place, begun = other._before_peek or (other.place, other._epoch_begun)
        self.move_to(self.schedule.adopt(place, other.schedule.steps))
        self._epoch_begun = begun

    def upcoming(self) -> Place:
        """Where a new iteration would start."""
        place, begun = self._before_peek or (self.place, self._epoch_begun)
        return self.schedule.next_epoch(place) if begun else place

    def iterate(self, produce: Callable[[Place], T]) -> Generator[T, None, None]:
        """One epoch. The cursor moves only as a batch is handed out."""
        self._undo_peek()
        place = self.upcoming()
        if place.step >= self.schedule.steps:  # resumed with less than one step left
            self.move_to(self.schedule.next_epoch(place))
            return
        self._iteration = iteration = object()
        first = place
        try:
            while place.epoch == first.epoch:
                if self._iteration is not iteration:
                    raise ConfigError(
                        "this iteration cannot go on: the loader was iterated again, or moved "
                        "by set_epoch or load_state_dict; use one loader for each open iteration"
                    )
                self._before_peek = None  # asking for a second batch makes it no peek
                # Held in a list that is emptied on the way out, so that the batch's memory
                # is free as soon as the user lets go of it.
                batch = [produce(place)]
                before, is_first = (self.place, self._epoch_begun), place == first
                self.place = place = self.schedule.after(place)
                self._epoch_begun = place.epoch == first.epoch
                self._before_peek = before if is_first and self._epoch_begun else None
                yield batch.pop()
        finally:
            if self._iteration is iteration:
                self._undo_peek()

    def _undo_peek(self) -> None:
        if self._before_peek is not None:
            self.place, self._epoch_begun = self._before_peek
            self._before_peek = None
