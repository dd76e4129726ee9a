"""Batches as a `tf.data.Dataset`.

An iteration keeps its place in tensors and not in a Python generator, so an abandoned one leaves
nothing behind, and the loader moves only when the last batch leaves the dataset.
"""

import json
import math
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf
from tensorflow.python.util._pywrap_util_port import IsMklEnabled

from actors.buffers import BufferPool
from ingest.batches import RawBatch
from ingest.errors import ConfigError
from ingest.frameworks.fields import sort_fields
from ingest.frameworks.numpy import NumpyFinisher
from ingest.order.schedule import Place
from ingest.recipes.probing import fixed_sizes
from ingest.recipes.volumes import has_fixed_patch

if TYPE_CHECKING:
    from ingest.loader import Loader

Batch = dict[str, Any]
Reshape = Callable[[Batch], Any] | None
_BLANK_FROM = "__blank_from"
_PREFETCHED = 2
# malloc maps fresh pages for anything this large, which costs five times the arithmetic.
_FRESH_PAGES_BYTES = 32 << 20
_ALIGNMENT = 64


def make_dataset(loader: "Loader", map: Reshape, replicas: int = 1) -> tf.data.Dataset:
    dataset = _Bridge(loader).dataset()
    if replicas > 1:  # TensorFlow hands each replica a batch of its own
        dataset = dataset.flat_map(lambda batch: _dealt(batch, replicas))
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    # A prefetch after ours would end an epoch that the trainer has not finished.
    options.experimental_optimization.inject_prefetch = False
    options.autotune.enabled = False  # its thread delays the end of every iteration
    return (dataset if map is None else dataset.map(map)).with_options(options)


def distribute(loader: "Loader", strategy: Any, map: Reshape) -> Any:
    if not isinstance(strategy, tf.distribute.Strategy):
        raise ConfigError(f"strategy must be a tf.distribute.Strategy, not {strategy!r:.80}")

    def make(context: tf.distribute.InputContext) -> tf.data.Dataset:
        rank, workers = loader._rank(), context.num_input_pipelines
        if rank != (context.input_pipeline_id, workers):
            raise ConfigError(
                f"the loader is rank {rank.number} of {rank.world_size}, but to the strategy this "
                f"is worker {context.input_pipeline_id} of {workers}, so samples would be lost or "
                "repeated. Leave out rank= and world_size=, and use MultiWorkerMirroredStrategy "
                "for several processes"
            )
        return make_dataset(loader, map, context.num_replicas_in_sync // workers)

    return strategy.distribute_datasets_from_function(make)


def for_keras(batch: Batch) -> tuple[Any, ...]:
    if "label" not in batch:
        return (batch["image"],)
    label, weight = batch["label"], tf.cast(batch["mask"], tf.float32)
    if label.shape.rank == 5 and label.shape[-1] == 1:  # Keras wants no channel in the weights
        label = label[..., 0]
    if label.dtype.is_integer:  # Keras refuses a negative class even at weight 0
        weight = tf.reshape(weight, [-1] + [1] * (label.shape.rank - 1))
        weight, label = weight * tf.cast(label >= 0, tf.float32), tf.maximum(label, 0)
    return batch["image"], label, weight


def _dealt(batch: Batch, replicas: int) -> tf.data.Dataset:
    return tf.data.Dataset.range(replicas).map(
        lambda replica: {name: values[replica::replicas] for name, values in batch.items()}
    )


class _Bridge:
    def __init__(self, loader: "Loader") -> None:
        self._loader, self._recipe = loader, loader._recipe
        self._finish = NumpyFinisher(self._recipe)
        self._buffers = BufferPool(spares=2 + _PREFETCHED)
        self._schedule = loader._cursor().schedule
        raw = loader._example()
        images, label_map, _ = sort_fields(raw, self._recipe)
        self._has_label_map = label_map is not None
        self._example = self._arrays(raw)
        self._images = set(images)
        self._sizes = fixed_sizes(self._recipe) if self._recipe._takes == "images" else {}

    def dataset(self) -> tf.data.Dataset:
        def steps(_: tf.Tensor) -> tf.data.Dataset:
            start = tf.numpy_function(self._begin, [], tf.int64)
            start.set_shape([4])
            remaining = tf.data.Dataset.range(start[1], self._schedule.steps)
            return remaining.map(lambda step: (start, step, self._batch(start, step)))

        def hand_out(start: tf.Tensor, step: tf.Tensor, batch: Batch) -> Batch:
            with tf.control_dependencies([tf.numpy_function(self._end, [start, step], tf.bool)]):
                return {name: tf.identity(values) for name, values in batch.items()}

        batches = tf.data.Dataset.range(1).flat_map(steps).prefetch(_PREFETCHED).map(hand_out)
        # `assert_cardinality` would fail on the short epoch after a resume. Repeating nothing
        # counts as endless and yet ends, so this has an epoch's cardinality and may stop early.
        nothing = batches.take(0).filter(lambda _: False).repeat()
        return batches.concatenate(nothing).take(self._schedule.steps)

    def _begin(self) -> np.ndarray:
        cursor = self._loader._cursor()
        if cursor.schedule != self._schedule:
            raise ConfigError("the rank count has changed since this dataset was made")
        if (place := cursor.upcoming()).step >= self._schedule.steps:
            cursor.move_to(self._schedule.next_epoch(place))  # less than a step was left
        return np.array([*place, self._loader._closings], np.int64)

    def _end(self, start: np.ndarray, step: np.ndarray) -> np.bool_:
        if not self._is_open(int(start[3])):
            raise ConfigError("the loader was closed during this iteration; start another")
        cursor, place = self._loader._cursor(), Place(*start[:3].tolist())
        if step == self._schedule.steps - 1 and cursor.upcoming() == place:
            cursor.move_to(self._schedule.next_epoch(place))
        return np.True_

    def _fetch(self, start: np.ndarray, step: np.ndarray) -> list[np.ndarray]:
        epoch, first, position, closings = start.tolist()
        position += (int(step) - first) * self._schedule.global_batch
        # Reading ahead must not start closed workers again. `_end` lets no such stand-in out.
        arrays = None
        with self._loader._lock:
            try:
                if self._is_open(closings):
                    arrays = self._loader._produce(Place(epoch, int(step), position), self._arrays)
            except Exception:
                if self._is_open(closings):
                    raise
        if arrays is None:  # of a batch's shape, which the graph relies on
            rows = [0] * self._loader.batch_size
            arrays = {n: a[rows] if a.ndim else a for n, a in self._example.items()}
        return [arrays[name] for name in self._example]

    def _is_open(self, closings: int) -> bool:
        return closings == self._loader._closings and threading.main_thread().is_alive()

    def _arrays(self, raw: RawBatch) -> dict[str, np.ndarray]:
        if self._recipe._on_batches:  # they follow the normalisation, which so stays on the host
            arrays, label_map, done = self._finish.with_finished_images(raw)
        else:
            images, label_map, done = sort_fields(raw, self._recipe)
            images["image"] = raw.host_image()
            arrays = {name: self._finish.arrange(values) for name, values in images.items()}
        if label_map is not None:  # one type for all batches, whatever their files hold
            arrays["label"] = label_map.astype(np.int32)
        arrays |= {n: v if isinstance(v, np.ndarray) else _texts(v) for n, v in done.items()}
        return {**arrays, _BLANK_FROM: np.array(raw.blank_from, np.int32)}

    def _batch(self, start: tf.Tensor, step: tf.Tensor) -> Batch:
        types = [tf.as_dtype(array.dtype) for array in self._example.values()]
        tensors = tf.numpy_function(self._fetch, [start, step], types)
        batch = dict(zip(self._example, tensors, strict=True))
        blank_from = tf.reshape(batch.pop(_BLANK_FROM), [])
        for name, values in batch.items():
            shape, filler = self._shape(name), 0
            values.set_shape(shape)
            if name in self._images:
                values = self._normalised(values)
            elif name == "label" and self._has_label_map:
                rule = self._recipe._label_maps
                values, filler = tf.cast(values + rule.offset, rule.dtype), rule.ignore_index or 0
            else:
                continue
            batch[name] = tf.ensure_shape(_blanked(values, blank_from, filler), shape)
        return batch

    def _shape(self, name: str) -> list[int | None]:
        rows, example = self._loader._fixed_batch_size(), self._example[name].shape
        is_moved = name in self._images or (name == "label" and self._has_label_map)
        if is_moved and self._recipe._takes != "images":
            channels = self._recipe._channel_axis % len(example)
            sides = enumerate(example[1:], 1)
            is_fixed = has_fixed_patch(self._recipe)
            return [rows, *(side if is_fixed or axis == channels else None for axis, side in sides)]
        if name in self._images:
            size = self._sizes.get(name, (None, None))
            is_first = self._recipe.layout == "channels_first"
            return [rows, example[1], *size] if is_first else [rows, *size, example[3]]
        if name == "label" and self._has_label_map:
            return [rows, *self._sizes.get("image", (None, None))]
        return [rows, *(example[1:] if name == "label" else [None] * (len(example) - 1))]

    def _normalised(self, images: tf.Tensor) -> tf.Tensor:
        if (normalize := self._recipe._normalize) is None or self._recipe._on_batches:
            return images
        shape, is_first = tf.shape(images), self._recipe.layout == "channels_first"
        coefficients = normalize._coefficients(images.shape[1 if is_first else 3])
        rows = tf.reshape(images, [shape[0], shape[1], -1])
        if is_first:
            offset, scale = (values[:, None] for values in coefficients)
        else:  # tiled along a row: broadcasting over three channels is several times slower
            offset, scale = (tf.tile(values, shape[2:3]) for values in coefficients)

        def convert(part: tf.Tensor) -> tf.Tensor:
            return (tf.cast(part, tf.float32) - offset) * scale

        # With oneDNN, TensorFlow recycles memory itself. XLA would compile anew for each shape.
        if IsMklEnabled() and images.shape.is_fully_defined():
            return tf.reshape(tf.function(convert, jit_compile=True)(rows), shape)

        def in_recycled_memory() -> tf.Tensor:
            def fill(row: tf.Tensor, result: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                image = convert(rows[row : row + 1])
                return row + 1, tf.raw_ops.InplaceUpdate(x=result, i=[row], v=image)

            room = tf.numpy_function(self._room, [tf.shape(rows)], tf.float32)
            return tf.while_loop(
                lambda row, _: row < shape[0], fill, (0, room), parallel_iterations=1
            )[1]

        is_large = tf.size(images, tf.int64) * 4 >= _FRESH_PAGES_BYTES
        return tf.reshape(tf.cond(is_large, in_recycled_memory, lambda: convert(rows)), shape)

    def _room(self, shape: np.ndarray) -> np.ndarray:
        """Aligned, so that TensorFlow uses it as it is."""
        size = 4 * math.prod(shape.tolist())
        memory = self._buffers.empty((size + _ALIGNMENT,), np.uint8)
        return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(np.float32).reshape(shape)


def _blanked(values: tf.Tensor, blank_from: tf.Tensor, filler: int) -> tf.Tensor:
    def blank() -> tf.Tensor:
        return tf.concat([values[:blank_from], tf.zeros_like(values[blank_from:]) + filler], 0)

    return tf.cond(blank_from < tf.shape(values)[0], blank, lambda: values)


def _texts(values: list[Any]) -> np.ndarray:
    """A tensor holds no Python objects, so those that are no text become JSON."""
    texts = (v if isinstance(v, str | bytes) else json.dumps(v, default=str) for v in values)
    return np.array([text.encode() if isinstance(text, str) else text for text in texts], object)
