"""Batches as NumPy arrays."""

from typing import Any

import cv2
import numpy as np

from actors.buffers import BufferPool
from ingest.batches import RawBatch
from ingest.frameworks.fields import Sorted, erase_and_mix, sort_fields
from ingest.recipes import Recipe

# Images are converted a few at a time, so that each pass finds them in the cache.
_VALUES_PER_PASS = 1 << 17


class NumpyFinisher:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._normalize = recipe._normalize
        self._channels_first = recipe.layout == "channels_first"
        self._buffers = BufferPool(spares=6)

    def __call__(self, batch: RawBatch) -> dict[str, Any]:
        images, label_map, done = self.with_finished_images(batch)
        if label_map is not None:
            rule = self._recipe._label_maps
            done["label"] = labels = self._buffers.empty(label_map.shape, rule.dtype)
            np.add(label_map, np.int32(rule.offset), out=labels, casting="unsafe")
            labels[batch.blank_from :] = rule.ignore_index or 0
        return {**images, **done}

    def with_finished_images(self, batch: RawBatch) -> Sorted:
        images, _, done = fields = sort_fields(batch, self._recipe)
        images["image"] = batch.host_image()
        for name, values in images.items():
            images[name] = self.convert(values)
            images[name][batch.blank_from :] = 0
        channels_last = np.moveaxis(images["image"], self._recipe._channel_axis, -1)
        erase_and_mix(batch, self._recipe, channels_last, done, np.asarray, self._blend)
        return fields

    def _blend(self, images: np.ndarray, share: float) -> None:
        rows = np.moveaxis(images, -1, self._recipe._channel_axis).reshape(len(images), 1, -1)
        last = rows[-1].copy()
        for row in reversed(range(len(rows))):
            cv2.addWeighted(
                rows[row], share, rows[row - 1] if row else last, 1 - share, 0, rows[row]
            )

    def arrange(self, images: np.ndarray) -> np.ndarray:
        """B,H,W,C in the recipe's layout, for a framework that normalises by itself."""
        if not self._channels_first:
            return images
        if images.ndim != 4:
            return self.convert(images)
        count, height, width, channels = images.shape
        result = self._buffers.empty((count, channels, height, width), images.dtype)
        for row in range(count):
            _split_channels(images[row : row + 1], result[row : row + 1])
        return result

    def convert(self, images: np.ndarray) -> np.ndarray:
        """B,H,W,C to a new array in the recipe's layout, normalised."""
        if images.ndim != 4:  # volumes or features
            arranged = np.moveaxis(images, -1, self._recipe._channel_axis)
            result = self._buffers.empty(arranged.shape, images.dtype)
            result[...] = arranged
            return result
        count, height, width, channels = images.shape
        shape = (count, channels, height, width) if self._channels_first else images.shape
        result = self._buffers.empty(shape, np.float32 if self._normalize else images.dtype)
        if self._normalize:
            # Shaped so that NumPy's inner loop is long: a plane, or a row of pixels.
            offset, scale = (
                values[:, None] if self._channels_first else np.tile(values, width)
                for values in self._normalize._coefficients(channels)
            )
        step = max(1, _VALUES_PER_PASS // (height * width * channels))
        for start in range(0, count, step):
            part = result[start : start + step]
            if self._channels_first:
                _split_channels(images[start : start + step], part)
            else:
                part[...] = images[start : start + step]
            if self._normalize:
                values = part.reshape(len(part), part.shape[1], -1)
                values -= offset
                values *= scale
        return result


def _split_channels(images: np.ndarray, out: np.ndarray) -> None:
    count, height, width, channels = images.shape
    if images.dtype != np.uint8 or channels % 3 or channels > 96:
        out[...] = images.transpose(0, 3, 1, 2)
        return
    for channel, plane in enumerate(cv2.split(images.reshape(count * height, width, channels))):
        out[:, channel] = plane.reshape(count, height, width)
