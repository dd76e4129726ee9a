"""Batchers whose steps each come from one bucket.

Each queue is cut into steps from what has been taken of it. One sample of each step, drawn from
the seed, says when it comes: steps follow each other as those samples do in the stream. So the next
step depends only on how many samples each bucket has given, and on the global batch.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ingest.errors import ConfigError
from ingest.order import hashing, state
from ingest.order.batcher import Batcher, Batching
from ingest.order.buckets import Queues
from ingest.order.state import Place


@dataclass(frozen=True)
class BucketBatcher(Batcher):
    """A batcher of buckets whose epoch is one pass over the source."""

    queues: Queues = field(kw_only=True)

    @property
    def steps(self) -> int:
        return self.steps_in(0)

    @property
    def steps_vary(self) -> bool:
        return self.queues.vary and not self.steps_per_epoch

    def steps_in(self, epoch: int) -> int:
        return self.steps_per_epoch or int(self._steps_left(self._start(epoch)).sum())

    def bucket(self, place: Place) -> int:
        return int(self._coming(place, 1)[0])

    def span(self, place: Place) -> np.ndarray:
        positions = self._head(place, self.bucket(place))
        return np.resize(positions, self.global_batch) if self._fills_steps else positions

    def copies_from(self, place: Place) -> int:
        return len(self._head(place, self.bucket(place))[self.rank :: self.world_size])

    def waiting(self, place: Place) -> np.ndarray:
        """Returns this rank's positions in this step, and its earlier ones in later steps."""
        buckets = np.flatnonzero(self._steps_left(place)).tolist()
        heads = [self._head(place, bucket)[self.rank :: self.world_size] for bucket in buckets]
        own = np.concatenate(heads)
        return np.union1d(own[own <= self.span(place).max()], self.share(place))

    def left_out(self, place: Place) -> int:
        if self._steps_left(place).sum() > 1:
            return 0
        rest = self.stream.samples - place.position % self.stream.samples
        return rest - len(self._head(place, self.bucket(place)))

    def fixed_rows(self, start: Place) -> int | None:
        is_even = self._fills_steps and not self.global_batch % self.world_size
        return self.most_rows if is_even or self.last == "pad" else None

    def ahead(self, place: Place, steps: int) -> Place:
        target = place.step + steps
        while steps >= (left := int(self._steps_left(place).sum())):
            place = self._start(self._pass(place) + 1, place.epoch)
            steps = steps - left
        counts = np.bincount(self._coming(place, steps), minlength=len(self.queues.shapes))
        lengths = self.queues.lengths(number := self._pass(place))
        taken = np.minimum(self._taken(place) + counts * self.global_batch, lengths)
        position = number * self.stream.samples + int(taken.sum())
        return Place(place.epoch, target, position, (*taken.tolist(),) if taken.any() else ())

    def seek(self, origin: Place, epoch: int, step: int) -> Place:
        return self.ahead(self._start(epoch), step) if step else self._start(epoch)

    def adopt(self, place: Place, steps: int) -> Place:
        return place._replace(step=self.steps_in(place.epoch) - int(self._steps_left(place).sum()))

    def restore(self, saved: Mapping[str, Any], source: str) -> Place:
        place, steps = state.load(saved, self._identity(source), self.steps_per_epoch)
        lengths = self.queues.lengths(self._pass(place))
        taken = self._taken(place)
        if len(taken) != len(lengths) or (taken > lengths).any():
            raise ConfigError("the loader state is damaged: `taken` does not fit the buckets")
        return self.adopt(place, steps or 1)

    def _identity(self, source: str) -> state.StateIdentity:
        return replace(super()._identity(source), buckets=self.queues.fingerprint)

    @property
    def _fills_steps(self) -> bool:
        """Whether a step that lacks samples is filled up with copies of them."""
        return self.last == "drop" or bool(self.steps_per_epoch)

    def _start(self, number: int, epoch: int | None = None) -> Place:
        return Place(number if epoch is None else epoch, 0, number * self.stream.samples)

    def _pass(self, place: Place) -> int:
        return place.position // self.stream.samples

    def _taken(self, place: Place) -> np.ndarray:
        return np.array(place.taken or [0] * len(self.queues.shapes), np.int64)

    def _steps_left(self, place: Place) -> np.ndarray:
        """Returns how many steps each bucket has yet to give in this pass."""
        lengths = self.queues.lengths(self._pass(place))
        whole, rest = np.divmod(lengths - self._taken(place), self.global_batch)
        # To drop the rest of a bucket that fills no step would be to drop it in every epoch.
        keeps_rest = (lengths < self.global_batch) | (self.last != "drop")
        return np.asarray(whole + (keeps_rest & (rest > 0)))

    def _head(self, place: Place, bucket: int) -> np.ndarray:
        """Returns the stream positions of the bucket's next step."""
        number, start = self._pass(place), self._taken(place)[bucket]
        places = np.arange(
            start, min(start + self.global_batch, self.queues.lengths(number)[bucket])
        )
        return number * self.stream.samples + self.queues.offsets(number, bucket, places)

    def _coming(self, place: Place, steps: int) -> np.ndarray:
        """Returns the buckets of the next steps of this pass."""
        number = self._pass(place)
        counts = np.minimum(self._steps_left(place), steps)
        buckets = np.repeat(np.arange(len(counts)), counts)
        turns = np.arange(len(buckets)) - np.repeat(np.cumsum(counts) - counts, counts)
        starts = self._taken(place)[buckets] + turns * self.global_batch
        rows = np.minimum(self.queues.lengths(number)[buckets] - starts, self.global_batch)
        chosen = rows - 1
        if not self.queues.is_read_in_turn:
            key = hashing.key(hashing.BUCKETS, self.stream.seed, number)
            keys = hashing.keys(hashing.keys(key, buckets), starts)
            chosen = (keys % rows.astype(np.uint64)).astype(np.int64)
        return buckets[np.argsort(self.queues.offsets(number, buckets, starts + chosen))[:steps]]


class EndlessBucketBatcher(BucketBatcher):
    """A batcher of buckets whose epoch is the next `steps_per_epoch` steps."""

    def seek(self, origin: Place, epoch: int, step: int) -> Place:
        # Counted from the origin, since earlier steps may have had another global batch.
        if (ahead := (epoch - origin.epoch) * self.steps + step - origin.step) < 0:
            origin, ahead = self._start(0), epoch * self.steps + step
        return self.ahead(origin, ahead)._replace(epoch=epoch, step=step)

    def adopt(self, place: Place, steps: int) -> Place:
        return self.ahead(place, 0)._replace(step=place.step * self.steps // steps)


@dataclass(frozen=True)
class BucketBatching(Batching):
    queues: Queues

    def batcher(self, rank: int, world_size: int) -> Batcher:
        kind = EndlessBucketBatcher if self.steps_per_epoch else BucketBatcher
        settings = self.global_batch(world_size), self.last, rank, world_size, self.steps_per_epoch
        return kind(self.stream, *settings, queues=self.queues)
