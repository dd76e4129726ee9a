"""Batches as NumPy arrays."""

from typing import Any

import cv2
import numpy as np

from actors.blocks import LABEL_MAP
from actors.buffers import BufferPool
from ingest.batches import RawBatch
from ingest.recipes import Recipe

# Images are converted a few at a time, so that each pass finds them in the cache.
_VALUES_PER_PASS = 1 << 17


class NumpyFinisher:
    def __init__(self, recipe: Recipe) -> None:
        self._normalize = recipe._normalize
        self._channels_first = recipe.layout == "channels_first"
        self._buffers = BufferPool(spares=3)

    def __call__(self, batch: RawBatch) -> dict[str, Any]:
        image = self.convert(batch.host_image())
        image[batch.blank_from :] = 0
        fields = dict(batch.fields)
        if (maps := fields.pop(LABEL_MAP, None)) is not None:
            fields["label"] = self._buffers.empty(maps.shape, np.int64)
            fields["label"][...] = maps
        return {"image": image, **fields}

    def convert(self, images: np.ndarray) -> np.ndarray:
        """B,H,W,C to a new array in the recipe's layout, normalised."""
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
    if images.dtype != np.uint8 or channels != 3:
        out[...] = images.transpose(0, 3, 1, 2)
        return
    for channel, plane in enumerate(cv2.split(images.reshape(count * height, width, channels))):
        out[:, channel] = plane.reshape(count, height, width)
