from itertools import islice

import tensorflow as tf

from benchmarks.peers import JITTER, MEAN, RATIO, SCALE, STD, Epoch, list_files


def build(folder: str, size: int, batch_size: int, cores: int) -> Epoch:
    grey = tf.constant([[0.299] * 3, [0.587] * 3, [0.114] * 3])
    # Tiled along a row: broadcasting over three channels is several times slower.
    offset = tf.constant([255 * value for value in MEAN] * size)
    scale = tf.constant([1 / (255 * value) for value in STD] * size)

    def factor() -> tf.Tensor:
        return tf.random.uniform([], 1 - JITTER, 1 + JITTER)

    def load(path: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        data = tf.io.read_file(path)
        corner, extent, _ = tf.image.sample_distorted_bounding_box(
            tf.io.extract_jpeg_shape(data),
            tf.zeros([1, 0, 4]),
            min_object_covered=0.0,
            aspect_ratio_range=RATIO,
            area_range=SCALE,
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        window = tf.concat([corner[:2], extent[:2]], 0)
        image = tf.image.resize(tf.io.decode_and_crop_jpeg(data, window, channels=3), (size, size))
        image = tf.image.random_flip_left_right(image)
        # In a fixed order, clipped once, and left channels-last: less work than the recipe's.
        # As one colour matrix, because tf.image.adjust_saturation goes through HSV and is slow.
        brightness, contrast, saturation = factor(), factor(), factor()
        pixels = tf.reshape(image, (-1, 3))
        mean = brightness * tf.reduce_mean(pixels @ grey[:, :1])
        matrix = brightness * contrast * (grey + saturation * (tf.eye(3) - grey))
        pixels = tf.clip_by_value(pixels @ matrix + (1 - contrast) * mean, 0, 255)
        rows = (tf.reshape(pixels, (size, size * 3)) - offset) * scale
        return tf.reshape(rows, (size, size, 3)), label

    paths, labels = list_files(folder)
    dataset = (
        tf.data.Dataset.from_tensor_slices((paths, labels))
        .shuffle(len(paths))
        .repeat()
        .map(load, num_parallel_calls=tf.data.AUTOTUNE, deterministic=False)
        .batch(batch_size, drop_remainder=True)
        .prefetch(tf.data.AUTOTUNE)
    )
    # One endless iterator: ending one waits for the autotuner's thread, up to seconds.
    batches = iter(dataset)
    return lambda: islice(batches, len(paths) // batch_size)
