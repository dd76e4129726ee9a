"""SimCLR's pre-training views on tf.data, with one decode for both."""

from itertools import islice

import tensorflow as tf

from benchmarks.peers import Epoch, list_files


def _sometimes(probability: float, change: object, image: tf.Tensor) -> tf.Tensor:
    return tf.cond(tf.random.uniform([]) < probability, lambda: change(image), lambda: image)


def _distort(image: tf.Tensor) -> tf.Tensor:
    changes = [
        lambda x: x * tf.random.uniform([], 0.2, 1.8),
        lambda x: tf.image.random_contrast(x, 0.2, 1.8),
        lambda x: tf.image.random_saturation(x, 0.2, 1.8),
        lambda x: tf.image.random_hue(x, 0.2),
    ]
    for choice in tf.unstack(tf.random.shuffle(tf.range(4))):
        branches = [lambda change=change, image=image: change(image) for change in changes]
        image = tf.clip_by_value(tf.switch_case(choice, branches), 0, 1)
    return image


def _blur(image: tf.Tensor) -> tf.Tensor:
    sigma = tf.random.uniform([], 0.1, 2)
    # Cut at four sigmas like ours, and on planes: channels-last is several times slower.
    radius = tf.minimum(float(image.shape[0] // 20), tf.round(4 * sigma))
    taps = tf.nn.softmax(-(tf.range(-radius, radius + 1) ** 2) / (2 * sigma**2))
    side, count = image.shape[0], tf.size(taps)
    offsets = tf.range(side)[None] - tf.range(side)[:, None] + count // 2
    band = tf.where((offsets >= 0) & (offsets < count), tf.gather(taps, offsets % count), 0)
    return tf.transpose(band @ tf.transpose(image, [2, 0, 1]) @ band, [1, 2, 0])


def _view(image: tf.Tensor, size: int) -> tf.Tensor:
    corner, extent, _ = tf.image.sample_distorted_bounding_box(
        tf.shape(image),
        [[[0.0, 0.0, 1.0, 1.0]]],
        min_object_covered=0.1,
        aspect_ratio_range=(3 / 4, 4 / 3),
        area_range=(0.08, 1),
        max_attempts=100,
    )
    # Cropped and resized as uint8, which spares converting the whole photograph.
    view = tf.compat.v1.image.resize_bicubic(tf.slice(image, corner, extent)[None], (size, size))
    view = tf.image.random_flip_left_right(tf.ensure_shape(view[0], (size, size, 3)) * (1 / 255))
    view = _sometimes(0.8, _distort, view)
    view = _sometimes(0.2, lambda x: tf.image.grayscale_to_rgb(tf.image.rgb_to_grayscale(x)), view)
    return _sometimes(0.5, _blur, tf.clip_by_value(view, 0, 1))


def build(folder: str, size: int, batch_size: int, cores: int) -> Epoch:
    def load(path: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        image = tf.io.decode_jpeg(tf.io.read_file(path), channels=3)
        return tf.concat([_view(image, size), _view(image, size)], axis=2), label

    paths, labels = list_files(folder)
    dataset = (
        tf.data.Dataset.from_tensor_slices((paths, labels))
        .shuffle(len(paths))
        .repeat()
        .map(load, num_parallel_calls=tf.data.AUTOTUNE, deterministic=False)
        .batch(batch_size, drop_remainder=True)
        .prefetch(2)
    )
    batches = iter(dataset)
    return lambda: islice(batches, len(paths) // batch_size)
