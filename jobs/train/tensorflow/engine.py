"""Training with Keras 3 and MultiWorkerMirroredStrategy, under which Keras's own `fit` fails."""

import io
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import ingest
from ingest import ConfigError
from ingest.tools import derive_seed
from jobs.train.job import TEMPERATURE, WEIGHT_DECAY, Job
from jobs.train.tensorflow import models, rendezvous
from jobs.train.validation import overlap_counts

Tensors = dict[str, Any]
_OPTIMIZER = "optimizer.npz"
# The projection after the encoder, and a classifier's last layer, are a kernel and a bias.
_LAYER_ARRAYS = 2


class TensorFlowEngine:
    WEIGHTS = "model.npz"

    def __init__(self, job: Job) -> None:
        self._job = job
        self._strategy = strategy = rendezvous.join()
        keras.utils.set_random_seed(derive_seed(job.seed) % 2**31)
        with strategy.scope():
            self._model = _initial_model(job)
            self._optimizer = keras.optimizers.AdamW(weight_decay=WEIGHT_DECAY)
            self._optimizer.build(self._model.trainable_variables)
        self._train = tf.function(lambda batch: self._on_replica(self._train_replica, batch))
        self._count = tf.function(lambda batch: self._on_replica(self._count_replica, batch))
        self._classify = tf.function(lambda batch: self._on_replica(self._classify_replica, batch))
        self._predict = tf.function(self._volume_logits)
        self._distributed = cache(lambda loader: loader.distribute(strategy))

    @staticmethod
    def check(job: Job) -> None:
        tf.config.set_visible_devices([], "GPU")  # the trainers need their memory
        try:
            _initial_model(job)
        except ValueError as error:
            raise ConfigError(
                f"--model {job.model} cannot train with --size {job.size}: {error}"
            ) from None

    @staticmethod
    def ray_trainer(*arguments: Any, use_gpu: bool, **options: Any) -> Any:
        from ray.train.tensorflow import TensorflowTrainer

        return TensorflowTrainer(*arguments, **options)

    def batches(self, loader: ingest.Loader) -> Iterator[Tensors]:
        try:
            yield from self._distributed(loader)
        except tf.errors.OpError as error:
            raise loader.last_error or error from None

    def step(self, batch: Tensors, learning_rate: float, seed: int) -> np.ndarray:
        """Trains one step.

        Dropout needs no seed here, since its state is saved with the optimiser's.
        """
        self._optimizer.learning_rate = learning_rate
        return np.array(self._train(batch).numpy(), np.float64)

    def _on_replica(self, function: Any, batch: Tensors) -> Any:
        """Runs a function on this worker's one device."""
        (result,) = self._strategy.experimental_local_results(
            self._strategy.run(function, (batch,))
        )
        return result

    def _train_replica(self, batch: Tensors) -> tf.Tensor:
        mask = tf.cast(batch["mask"], tf.float32)
        with tf.GradientTape() as tape:
            if self._job.task == "contrast":
                views = tf.concat(tf.split(batch["image"], 2, axis=3), axis=0)
                losses = _contrastive(self._model(views, training=True), mask) * mask
            elif self._job.task == "volume":
                losses = (
                    _dice_and_entropy(self._volume_logits(batch["image"]), batch["label"]) * mask
                )
            else:
                labels = self._labels(batch)
                logits = self._model(batch["image"], training=True)
                loss_of = _binary_cross_entropy if self._job.multi_label else _cross_entropy
                losses = loss_of(labels, logits) * mask
            loss = tf.reduce_sum(losses) / self._job.global_batch
        variables = self._model.trainable_variables
        self._optimizer.apply(tape.gradient(loss, variables), variables)
        return tf.stack([tf.reduce_sum(losses), tf.reduce_sum(mask)])

    def _labels(self, batch: Tensors) -> tf.Tensor:
        """Returns rows of tags, or class ids, of which negative ones are to be ignored."""
        labels = batch["label"]
        if self._job.multi_label:
            return tf.cast(labels, tf.float32)
        if labels.dtype.is_integer:
            return tf.where(labels < len(self._job.classes), labels, -1)
        return tf.where(tf.reduce_any(labels > 0, axis=1), tf.argmax(labels, axis=1), -1)

    def _volume_logits(self, volumes: tf.Tensor) -> tf.Tensor:
        logits = self._model(tf.reshape(volumes, (-1, *self._job.patch, self._job.channels)))
        return tf.reshape(logits, (-1, *volumes.shape[1:4], len(self._job.classes)))

    def predict(self, volumes: np.ndarray) -> np.ndarray:
        return np.asarray(self._predict(volumes))

    def start_validation(self) -> None:
        """Does nothing, since mirrored variables are equal already."""

    def _classify_replica(self, batch: Tensors) -> tuple[tf.Tensor, ...]:
        return batch["index"], self._labels(batch), self._model(batch["image"], training=False)

    def classify(self, batch: Tensors) -> tuple[np.ndarray, ...]:
        return tuple(values.numpy() for values in self._classify(batch))

    def _count_replica(self, batch: Tensors) -> tuple[tf.Tensor, ...]:
        predicted = tf.argmax(self._model(batch["image"], training=False), axis=-1)
        return self._labels(batch), predicted, batch["mask"]

    def counts(self, batches: Iterable[Tensors]) -> tuple[np.ndarray, int]:
        classes, samples = len(self._job.classes), 0
        counts = np.zeros((3, classes), np.int64)
        for batch in batches:
            true, predicted, mask = (values.numpy() for values in self._count(batch))
            true, predicted = true[mask], predicted[mask]
            counts += overlap_counts(true[true >= 0], predicted[true >= 0], classes)
            samples += int(mask.sum())
        return counts, samples

    def summed(self, values: np.ndarray) -> np.ndarray:
        local = self._strategy.experimental_distribute_values_from_function(
            lambda _: tf.constant(values, tf.float64)
        )
        total: np.ndarray = self._strategy.reduce("SUM", local, axis=None).numpy()
        return total.astype(values.dtype)

    def save(self, folder: Path) -> None:
        np.savez(folder / self.WEIGHTS, *self._model.get_weights())
        np.savez(folder / _OPTIMIZER, *(variable.numpy() for variable in self._other_state()))

    def load(self, folder: Path) -> None:
        self.load_weights((folder / self.WEIGHTS).read_bytes())
        stored = _arrays((folder / _OPTIMIZER).read_bytes())
        for variable, value in zip(self._other_state(), stored, strict=True):
            variable.assign(value)

    def load_weights(self, content: bytes) -> None:
        self._model.set_weights(_arrays(content))

    def is_finite(self) -> bool:
        return all(np.isfinite(weights).all() for weights in self._model.get_weights())

    def _other_state(self) -> list[Any]:
        weights = set(map(id, self._model.weights))
        seeds = [variable for variable in self._model.variables if id(variable) not in weights]
        return [*self._optimizer.variables, *seeds]


def _arrays(content: bytes) -> list[np.ndarray]:
    return list(np.load(io.BytesIO(content), allow_pickle=False).values())


def _initial_model(job: Job) -> Any:
    model = models.build(job)
    if job.initial_weights is None:
        return model
    try:
        encoder = _arrays(job.initial_weights)[: -2 * _LAYER_ARRAYS]
        model.set_weights(encoder + model.get_weights()[-_LAYER_ARRAYS:])
    except Exception:
        raise ConfigError(
            f"--init was not pre-trained with TensorFlow and --model {job.model}"
        ) from None
    return model


def _binary_cross_entropy(tags: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(tags, logits), axis=1)


def _cross_entropy(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Returns each sample's loss. For a label map, that is the mean over its labelled pixels."""
    known = tf.cast(labels >= 0, tf.float32)
    rows = tf.shape(labels)[0], -1
    valid = tf.clip_by_value(labels, 0, logits.shape[-1] - 1)
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(valid, logits) * known
    total, count = (tf.reduce_sum(tf.reshape(values, rows), axis=1) for values in (losses, known))
    return total / tf.maximum(count, 1)


def _dice_and_entropy(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    logs, voxels = tf.nn.log_softmax(logits), (1, 2, 3)
    true = tf.one_hot(labels[..., 0], logits.shape[-1])
    found = tf.exp(logs)
    dice = (2 * tf.reduce_sum(found * true, voxels) + 1) / (tf.reduce_sum(found + true, voxels) + 1)
    entropy = -tf.reduce_mean(tf.reduce_sum(logs * true, 4), voxels)
    return 1 - tf.reduce_mean(dice[:, 1:], 1) + entropy


def _contrastive(projections: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Returns NT-Xent among this rank's samples, whose first views come before their second."""
    unit = tf.math.l2_normalize(projections, axis=1)
    count = tf.shape(projections)[0]
    left_out = tf.maximum(tf.eye(count), 1 - tf.tile(mask, [2]))
    logits = tf.matmul(unit, unit, transpose_b=True) / TEMPERATURE - 1e9 * left_out
    partners = tf.roll(tf.range(count), count // 2, axis=0)
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(partners, logits)
    return tf.reduce_mean(tf.reshape(losses, (2, -1)), axis=0)
