"""A trained Keras classifier, made ready to predict."""

import io

import numpy as np
import tensorflow as tf

from jobs.predict.classifier import Classifier, Network
from jobs.train.tensorflow import models


def load(saved: Classifier, device: str) -> Network:
    model = models.classifier(saved.model, len(saved.classes), saved.size)
    model.set_weights([*np.load(io.BytesIO(saved.weights), allow_pickle=False).values()])
    images = tf.TensorSpec((None, saved.size, saved.size, 3))
    logits = tf.function(lambda batch: model(batch, training=False)).get_concrete_function(images)

    def on_device(batch: np.ndarray) -> np.ndarray:
        with tf.device("GPU:0" if device == "cuda" else "CPU:0"):
            return np.asarray(logits(tf.constant(batch)).numpy())

    return on_device
