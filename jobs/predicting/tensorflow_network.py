"""A trained Keras classifier, made ready to predict."""

import io
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

import ingest
from jobs.predicting.classifier import Answer, Classifier, Network
from jobs.training import tensorflow_models


def load(saved: Classifier, device: str) -> Network:
    model = tensorflow_models.classifier(saved.model, len(saved.classes), saved.size)
    model.set_weights([*np.load(io.BytesIO(saved.weights), allow_pickle=False).values()])
    images = tf.TensorSpec((None, saved.size, saved.size, 3))
    logits = tf.function(lambda batch: model(batch, training=False)).get_concrete_function(images)

    def answers(loader: ingest.Loader) -> Iterator[Answer]:
        for batch in loader:
            with tf.device("GPU:0" if device == "cuda" else "CPU:0"):
                found = logits(tf.constant(batch["image"]))
            yield batch["index"], found.numpy()

    return answers
