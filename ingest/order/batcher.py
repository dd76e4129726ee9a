"""A batcher says which samples make a step, and in which shape. It owns the saved state."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ingest.errors import ConfigError
from ingest.order import state
from ingest.order.state import Place
from ingest.order.stream import Stream

Last = Literal["drop", "short", "pad"]


@dataclass(frozen=True)
class Batcher(ABC):
    """Cuts the stream into epochs and steps, and deals each step to the ranks in turn."""

    stream: Stream
    global_batch: int
    last: Last = "short"
    rank: int = 0
    world_size: int = 1
    steps_per_epoch: int | None = None

    @property
    @abstractmethod
    def steps(self) -> int:
        """The number of steps in a whole epoch."""

    @abstractmethod
    def span(self, place: Place) -> range | np.ndarray:
        """Returns the stream positions of this step, for all ranks."""

    @abstractmethod
    def seek(self, origin: Place, epoch: int, step: int) -> Place:
        """Returns the place of this step of this epoch."""

    @abstractmethod
    def adopt(self, place: Place, steps: int) -> Place:
        """Converts a place of another batcher, whose epochs have `steps` steps."""

    @property
    def steps_vary(self) -> bool:
        """Whether epochs differ in length. `steps` is then the first one's."""
        return False

    def steps_in(self, epoch: int) -> int:
        return self.steps

    def bucket(self, place: Place) -> int | None:
        """Returns the number of this step's shape, if steps have shapes."""
        return None

    def copies_from(self, place: Place) -> int:
        """Returns the first row of this rank's share from which on all rows repeat samples."""
        return self.most_rows

    def left_out(self, place: Place) -> int:
        """Returns how many samples of all ranks are dropped, if this step ends a pass."""
        return 0

    def share(self, place: Place) -> range | np.ndarray:
        """Returns the stream positions of this rank's part of the step."""
        return self.span(place)[self.rank :: self.world_size]

    def samples(self, places: Iterable[Place]) -> tuple[np.ndarray, np.ndarray]:
        """Returns this rank's sample ids and augmentation keys for these steps, end to end."""
        return self.stream.at(np.array([at for p in places for at in self.share(p)], np.int64))

    @property
    def most_rows(self) -> int:
        return -(-self.global_batch // self.world_size)

    def rows(self, place: Place) -> int:
        """Returns the size of this rank's batch, filler rows included."""
        return self.most_rows if self.last == "pad" else max(1, len(self.share(place)))

    def fixed_rows(self, start: Place) -> int | None:
        """Returns the size of every batch from here on, or None if batches differ."""
        # After a resume on another global batch, even a source that divides evenly may end short.
        offsets = self.stream.samples, start.position
        is_full = self.steps_per_epoch or not any(offset % self.global_batch for offset in offsets)
        is_even = not self.global_batch % self.world_size and (is_full or self.last == "drop")
        return self.most_rows if is_even or self.last == "pad" else None

    def after(self, place: Place) -> Place:
        if place.step + 1 >= self.steps_in(place.epoch):
            return self.next_epoch(place)
        return self.ahead(place, 1)

    def ahead(self, place: Place, steps: int) -> Place:
        """Returns the place that lies `steps` steps later in the same epoch."""
        return Place(place.epoch, place.step + steps, place.position + steps * self.global_batch)

    def next_epoch(self, place: Place) -> Place:
        return self.seek(place, place.epoch + 1, 0)

    def rest_of_epoch(self, place: Place) -> range:
        """Returns the positions of all ranks, from this step to the epoch's last."""
        last = self.ahead(place, self.steps - place.step - 1)
        return range(place.position, last.position + len(self.span(last)))

    def save(self, place: Place, source: str) -> dict[str, Any]:
        """Returns the state at this place. `source` is the source's fingerprint."""
        return state.save(self._identity(source), place, self.steps_per_epoch)

    def restore(self, saved: Mapping[str, Any], source: str) -> Place:
        """Returns the place at which a state resumes, whichever global batch saved it."""
        place, steps = state.load(saved, self._identity(source), self.steps_per_epoch)
        return self.adopt(place, steps or self.steps)

    def _identity(self, source: str) -> state.StateIdentity:
        stream = self.stream
        return state.StateIdentity(stream.samples, source, stream.seed, stream.shuffle)


class PassBatcher(Batcher):
    """A batcher whose epoch is one pass over the source."""

    @property
    def steps(self) -> int:
        return self._count(self.stream.samples)

    def span(self, place: Place) -> range:
        end = (place.epoch + 1) * self.stream.samples
        return range(place.position, min(place.position + self.global_batch, end))

    def left_out(self, place: Place) -> int:
        is_last = place.step + 1 == self.steps
        return (place.epoch + 1) * self.stream.samples - self.span(place).stop if is_last else 0

    def seek(self, origin: Place, epoch: int, step: int) -> Place:
        return Place(epoch, step, epoch * self.stream.samples + step * self.global_batch)

    def adopt(self, place: Place, steps: int) -> Place:
        left = (place.epoch + 1) * self.stream.samples - place.position
        return place._replace(step=self.steps - self._count(left))

    def _count(self, samples: int) -> int:
        whole, rest = divmod(samples, self.global_batch)
        return whole + (rest > 0 and self.last != "drop")


class EndlessBatcher(Batcher):
    """A batcher whose epoch is the next `steps_per_epoch` full steps, wherever passes end."""

    @property
    def steps(self) -> int:
        return self.steps_per_epoch or 1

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


@dataclass(frozen=True)
class Batching:
    """The batch sizes that the user has asked for. It makes a batcher once the rank is known."""

    stream: Stream
    batch_size: int | None
    global_batch_size: int | None
    last: Last
    steps_per_epoch: int | None

    def global_batch(self, world_size: int) -> int:
        return self.global_batch_size or (self.batch_size or 1) * world_size

    def batcher(self, rank: int, world_size: int) -> Batcher:
        size = self.global_batch(world_size)
        kind = EndlessBatcher if self.steps_per_epoch else PassBatcher
        batcher = kind(self.stream, size, self.last, rank, world_size, self.steps_per_epoch)
        if not batcher.steps:
            name = "batch_size" if self.batch_size else "global_batch_size"
            product = f" (batch_size {self.batch_size} × {world_size} ranks)"
            raise ConfigError(
                f"{self.stream.samples} samples do not fill one step of {size}"
                f"{product if self.batch_size else ''}. "
                f"Lower {name}, or pass last='short' or steps_per_epoch"
            )
        return batcher
