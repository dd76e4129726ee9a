"""Cuts the stream into epochs and steps, and deals each step to the ranks."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple


class Place(NamedTuple):
    """The point just before a step. `position` counts samples from the start of the stream."""

    epoch: int
    step: int
    position: int


@dataclass(frozen=True)
class Schedule(ABC):
    global_batch: int
    steps: int
    """In a whole epoch."""

    @abstractmethod
    def span(self, place: Place) -> range:
        """The stream positions of this step. Rank r of R takes `span[r::R]`."""

    @abstractmethod
    def seek(self, origin: Place, epoch: int, step: int) -> Place: ...

    @abstractmethod
    def adopt(self, place: Place, steps: int) -> Place:
        """The same position, from a schedule of `steps` steps and any global batch."""

    def next_epoch(self, place: Place) -> Place:
        return self.seek(place, place.epoch + 1, 0)

    def rest_of_epoch(self, place: Place) -> range:
        """The positions of all ranks from this step to the epoch's last."""
        ahead = (self.steps - place.step - 1) * self.global_batch
        last = self.span(place._replace(position=place.position + ahead))
        return range(place.position, last.stop)

    def after(self, place: Place) -> Place:
        if place.step + 1 >= self.steps:
            return self.next_epoch(place)
        return Place(place.epoch, place.step + 1, place.position + self.global_batch)


@dataclass(frozen=True)
class Passes(Schedule):
    """An epoch is one pass over the source."""

    samples: int
    drop_last: bool

    @classmethod
    def over(cls, samples: int, global_batch: int, *, drop_last: bool) -> "Passes":
        return cls(global_batch, _count(samples, global_batch, drop_last), samples, drop_last)

    def span(self, place: Place) -> range:
        end = (place.epoch + 1) * self.samples
        return range(place.position, min(place.position + self.global_batch, end))

    def seek(self, origin: Place, epoch: int, step: int) -> Place:
        return Place(epoch, step, epoch * self.samples + step * self.global_batch)

    def adopt(self, place: Place, steps: int) -> Place:
        left = (place.epoch + 1) * self.samples - place.position
        return place._replace(step=self.steps - _count(left, self.global_batch, self.drop_last))


@dataclass(frozen=True)
class Pieces(Schedule):
    """An epoch is the next `steps` full steps, wherever the passes end."""

    def span(self, place: Place) -> range:
        return range(place.position, place.position + self.global_batch)

    def seek(self, origin: Place, epoch: int, step: int) -> Place:
        # Counted from the origin, since earlier steps may have had another global batch.
        ahead = (epoch - origin.epoch) * self.steps + step - origin.step
        position = origin.position + ahead * self.global_batch
        if epoch < origin.epoch or position < 0:
            position = (epoch * self.steps + step) * self.global_batch
        return Place(epoch, step, position)

    def adopt(self, place: Place, steps: int) -> Place:
        return place._replace(step=place.step * self.steps // steps)


def _count(samples: int, global_batch: int, drop_last: bool) -> int:
    return samples // global_batch if drop_last else -(-samples // global_batch)
