"""The Keras networks that `--model` names."""

from typing import Any

import keras
from keras import layers

from ingest import ConfigError
from jobs.flags.values import did_you_mean
from jobs.train.job import FEATURES, PROJECTION, UNET_GROUPS, UNET_WIDTHS, Job


def build(job: Job) -> Any:
    if job.task in ("segment", "volume") and job.model != "small":
        raise ConfigError("with TensorFlow, only --model small can segment")
    if job.task == "volume":
        return _unet(job.patch, job.channels, len(job.classes))
    if job.task == "segment":
        return _small_segmenter(len(job.classes), job.size)
    if job.task == "classify":
        return classifier(job.model, len(job.classes), job.size)
    encoder = classifier(job.model, FEATURES, job.size)
    return keras.Sequential([encoder, layers.ReLU(), layers.Dense(PROJECTION)])


def classifier(name: str, classes: int, size: int) -> Any:
    if name == "small":
        return _small(classes, size)
    known = {n.lower(): n for n in dir(keras.applications) if n[0].isupper()}
    if name.lower() not in known:
        hint = did_you_mean(name.lower(), ["small", *known])
        raise ConfigError(f"--model {name} is neither 'small' nor in keras.applications{hint}")
    return getattr(keras.applications, known[name.lower()])(
        weights=None, classes=classes, input_shape=(size, size, 3), classifier_activation=None
    )


def _block(filters: int, kernel: int = 3, stride: int = 1, dilation: int = 1) -> list[Any]:
    return [
        layers.Conv2D(filters, kernel, stride, "same", dilation_rate=dilation, use_bias=False),
        layers.BatchNormalization(momentum=0.9),
        layers.ReLU(),
    ]


def _small(classes: int, size: int) -> Any:
    # The first layer brings any size down to about 16×16, which keeps a CPU step short.
    stride = max(1, size // 16)
    return keras.Sequential(
        [
            keras.Input((size, size, 3)),
            *_block(48, 2 * stride + 1, stride),
            layers.MaxPool2D(padding="same"),
            *_block(96),
            layers.MaxPool2D(padding="same"),
            *_block(128),
            layers.AveragePooling2D(2, padding="same"),
            layers.Flatten(),
            layers.Dense(classes),
        ]
    )


def _small_segmenter(classes: int, size: int) -> Any:
    return keras.Sequential(
        [
            keras.Input((size, size, 3)),
            *_block(32, 5, 4),
            *_block(64, 3, 2),
            *_block(96, dilation=2),
            *_block(96, dilation=4),
            layers.Conv2D(classes, 1),
            layers.Resizing(size, size),
        ]
    )


def _unet(patch: tuple[int, ...], channels: int, classes: int) -> Any:
    """Builds a U-Net that starts at half the resolution, which keeps a CPU step short."""
    dim = len(patch)
    convolution, upsampling, cropping, transposed = (
        getattr(layers, name.format(dim))
        for name in ("Conv{}D", "UpSampling{}D", "Cropping{}D", "Conv{}DTranspose")
    )

    def block(features: Any, width: int, stride: int = 1) -> Any:
        features = convolution(width, 3, stride, "same", use_bias=False)(features)
        return layers.LeakyReLU(0.01)(layers.GroupNormalization(UNET_GROUPS)(features))

    def cut(features: Any, like: Any) -> Any:
        return cropping([(0, side % 2) for side in like.shape[1:-1]])(features)

    features = volumes = keras.Input((*patch, channels))
    skips = []
    for width in UNET_WIDTHS:
        skips.append(features := block(block(features, width, 2), width))
    for skip in skips[-2::-1]:
        joined = layers.Concatenate()([cut(upsampling(2)(features), skip), skip])
        features = block(joined, skip.shape[-1])
    return keras.Model(volumes, cut(transposed(classes, 2, 2)(features), volumes))
