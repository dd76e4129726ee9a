"""Batches as a `tf.data.Dataset`.

An iteration keeps its place in tensors and not in a Python generator, so an abandoned one leaves
nothing behind, and the loader moves as each batch leaves the dataset.
"""

import json
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import tensorflow as tf

from actors.kinds import Attached, Media, Video
from actors.kinds.schema import LABEL
from actors.kinds.video import FRAMES, VIDEO
from ingest.errors import ConfigError
from ingest.order.state import Place
from ingest.pipeline.collate import RawBatch

if TYPE_CHECKING:
    from ingest.loader.stepper import Stepper

Tensors = dict[str, Any]
Reshape = Callable[[Tensors], Any] | None
_PREFETCHED = 2


def make_dataset(stepper: "Stepper", map: Reshape, replicas: int = 1) -> tf.data.Dataset:
    dataset = _Bridge(stepper).dataset()
    if replicas > 1:  # TensorFlow hands each replica a batch of its own
        dataset = dataset.flat_map(lambda batch: _dealt(batch, replicas))
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    # A prefetch after ours would count batches that the trainer has not received.
    options.experimental_optimization.inject_prefetch = False
    options.autotune.enabled = False  # its thread delays the end of every iteration
    return (dataset if map is None else dataset.map(map)).with_options(options)


def distribute(stepper: "Stepper", strategy: Any, map: Reshape) -> Any:
    if not isinstance(strategy, tf.distribute.Strategy):
        raise ConfigError(f"strategy must be a tf.distribute.Strategy, not {strategy!r:.80}")

    def make(context: tf.distribute.InputContext) -> tf.data.Dataset:
        rank, workers = stepper.rank, context.num_input_pipelines
        if rank != (context.input_pipeline_id, workers):
            raise ConfigError(
                f"the loader is rank {rank.number} of {rank.world_size}, but to the strategy this "
                f"is worker {context.input_pipeline_id} of {workers}, so samples would be lost or "
                "repeated. Leave out rank= and world_size=, and use MultiWorkerMirroredStrategy "
                "for several processes"
            )
        return make_dataset(stepper, map, context.num_replicas_in_sync // workers)

    # The strategy's own prefetch would count batches that the trainer has not received.
    options = tf.distribute.InputOptions(experimental_per_replica_buffer_size=0)
    return strategy.distribute_datasets_from_function(make, options)


def for_keras(batch: Tensors) -> tuple[Any, ...]:
    inputs = batch[VIDEO if VIDEO in batch and "image" not in batch else "image"]
    if "label" not in batch:
        return (inputs,)
    label, weight = batch["label"], tf.cast(batch["mask"], tf.float32)
    if label.shape.rank == 5 and label.shape[-1] == 1:  # Keras wants no channel in the weights
        label = label[..., 0]
    if label.dtype.is_integer:  # Keras refuses a negative class even at weight 0
        weight = tf.reshape(weight, [-1] + [1] * (label.shape.rank - 1))
        weight = weight * tf.cast(label >= 0, tf.float32)
        label = tf.maximum(label, 0)
    return inputs, label, weight


def _dealt(batch: Tensors, replicas: int) -> tf.data.Dataset:
    return tf.data.Dataset.range(replicas).map(
        lambda replica: {name: values[replica::replicas] for name, values in batch.items()}
    )


class _Start(NamedTuple):
    """How an iteration began. It travels with each of its steps as one tensor."""

    iteration: int
    closings: int
    """How often the loader had been closed."""
    place: Place

    def packed(self) -> np.ndarray:
        *counters, taken = self.place
        return np.array([self.iteration, self.closings, *counters, *taken], np.int64)

    @classmethod
    def unpacked(cls, packed: np.ndarray) -> "_Start":
        iteration, closings, epoch, step, position, *taken = packed.tolist()
        return cls(iteration, closings, Place(epoch, step, position, (*taken,)))


class _Bridge:
    def __init__(self, stepper: "Stepper") -> None:
        self._stepper = stepper
        self._finish = stepper.pipeline.finisher()
        self._batcher = stepper.cursor.batcher
        if stepper.recipe.schema.has_objects and not stepper.recipe.settings.max_boxes:
            raise ConfigError("TensorFlow takes no lists of boxes; give the loader max_boxes=")
        raw = stepper.example()
        self._kinds, self._example = raw.kinds, self._arrays(raw)
        self._recipe = stepper.recipe

    def dataset(self) -> tf.data.Dataset:
        def steps(_: tf.Tensor) -> tf.data.Dataset:
            start, first, end = tf.numpy_function(self._begin, [], [tf.int64] * 3)
            start.set_shape([None])
            remaining = tf.data.Dataset.range(tf.reshape(first, []), tf.reshape(end, []))
            return remaining.map(lambda step: (start, step, self._batch(start, step)))

        def hand_out(start: tf.Tensor, step: tf.Tensor, batch: Tensors) -> Tensors:
            with tf.control_dependencies([tf.numpy_function(self._end, [start, step], tf.bool)]):
                return {name: tf.identity(values) for name, values in batch.items()}

        batches = tf.data.Dataset.range(1).flat_map(steps)
        # The user's code borrows the global random generators, so the trainer must be waiting.
        if not self._stepper.may_call_user_here:
            batches = batches.prefetch(_PREFETCHED)
        batches = batches.map(hand_out)
        if self._batcher.steps_vary:
            return batches
        # `assert_cardinality` would fail on the short epoch after a resume. Repeating nothing
        # counts as endless and yet ends, so this has an epoch's cardinality and may stop early.
        nothing = batches.take(0).filter(lambda _: False).repeat()
        return batches.concatenate(nothing).take(self._batcher.steps)

    def _begin(self) -> tuple[np.ndarray, np.int64, np.int64]:
        """Returns a packed `_Start`, the first step, and the number of steps in the epoch."""
        cursor = self._stepper.cursor
        if cursor.batcher != self._batcher:
            raise ConfigError("the rank count has changed since this dataset was made")
        iteration, place = cursor.begin()
        start = _Start(iteration, self._stepper.closings, place)
        return start.packed(), np.int64(place.step), np.int64(self._batcher.steps_in(place.epoch))

    def _place(self, first: Place, step: np.ndarray) -> Place:
        return self._batcher.ahead(first, int(step) - first.step)

    def _end(self, start: np.ndarray, step: np.ndarray) -> np.bool_:
        iteration, closings, first = _Start.unpacked(start)
        if not self._is_open(closings):
            raise ConfigError("the loader was closed during this iteration; start another")
        cursor = self._stepper.cursor
        cursor.require_open(iteration)
        cursor.hand_out(self._place(first, step), is_first=int(step) == first.step)
        cursor.undo_look()  # at once, since tf.data does not say when an iteration is dropped
        return np.True_

    def _fetch(self, start: np.ndarray, step: np.ndarray) -> list[np.ndarray]:
        _, closings, first = _Start.unpacked(start)
        # Reading ahead must not start closed workers again. `_end` lets no such stand-in out.
        arrays = None
        with self._stepper.lock:
            try:
                if self._is_open(closings):
                    arrays = self._stepper.produce(self._place(first, step), self._arrays)
            except Exception:
                if self._is_open(closings):
                    raise
        if arrays is None:  # of a batch's shape, which the graph relies on
            rows = [0] * self._batcher.most_rows
            arrays = {n: a[rows] for n, a in self._example.items()}
        return [arrays[name] for name in self._example]

    def _is_open(self, closings: int) -> bool:
        return closings == self._stepper.closings and threading.main_thread().is_alive()

    def _arrays(self, raw: RawBatch) -> dict[str, np.ndarray]:
        batch = self._finish(raw)
        return {name: v if isinstance(v, np.ndarray) else _texts(v) for name, v in batch.items()}

    def _batch(self, start: tf.Tensor, step: tf.Tensor) -> Tensors:
        types = [tf.as_dtype(array.dtype) for array in self._example.values()]
        tensors = tf.numpy_function(self._fetch, [start, step], types)
        batch = dict(zip(self._example, tensors, strict=True))
        for name, values in batch.items():
            values.set_shape(self._shape(name))
        return batch

    def _shape(self, name: str) -> list[int | None]:
        rows = self._batcher.fixed_rows(self._stepper.cursor.upcoming())
        example, schema = self._example[name].shape, self._recipe.schema
        if not isinstance(kind := self._kinds.get(name), Media | Attached):
            return [rows, *(example[1:] if name == LABEL else [None] * (len(example) - 1))]
        sides = [*self._recipe.sizes[schema.owner(name) if name in schema.followers else name]]
        if multiple := self._finish.settings.side_multiple:
            sides = [side and -(-side // multiple) * multiple for side in sides]
        if isinstance(kind, Attached) and (own := kind.fixed_shape(example[1:], sides)):
            return [rows, *own]
        shape = [rows, *sides]
        if isinstance(kind, Video):
            shape.insert(1, self._example[FRAMES].shape[1])
        if len(example) > len(shape):
            channels = self._finish.settings.channel_axis % len(example)
            shape.insert(channels, example[channels])
        return shape


def _texts(values: list[Any]) -> np.ndarray:
    """Returns the values as bytes.

    A tensor holds no Python objects, so those that are no text become JSON.
    """
    texts = (v if isinstance(v, str | bytes) else json.dumps(v, default=str) for v in values)
    return np.array([text.encode() if isinstance(text, str) else text for text in texts], object)
