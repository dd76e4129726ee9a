"""Finishing on the host, in NumPy."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import cv2
import numpy as np

from actors.blocks.buffers import BufferPool
from actors.core import labels, tasks
from actors.core.padded import normalize_padded
from actors.kinds import Coefficients
from actors.kinds.any_size import padded_by_copying
from actors.operations import Sides
from ingest.errors import ConfigError

# Images are converted a few at a time, so that each pass finds them in the cache.
_VALUES_PER_PASS = 1 << 17


class NumpyLibrary:
    def __init__(self) -> None:
        self._buffers = BufferPool(spares=6)
        self._uneven_buffers = BufferPool(spares=1, headroom=2)

    def send(self, array: np.ndarray) -> np.ndarray:
        return array

    def pixels(
        self, values: np.ndarray, coefficients: Coefficients | None, channel_axis: int
    ) -> np.ndarray:
        if not isinstance(values, np.ndarray):
            values = values.cpu().numpy()
        arranged = np.moveaxis(values, -1, channel_axis)
        result = self._buffers.empty(arranged.shape, np.float32 if coefficients else values.dtype)
        if values.ndim == 4:
            _convert_images(values, coefficients, channel_axis == 1, result)
        else:
            result[...] = arranged
        return result

    def padded(
        self, images: Sequence[Any], sides: Sides, coefficients: Coefficients | None, axis: int
    ) -> np.ndarray:
        images = [one if isinstance(one, np.ndarray) else one.cpu().numpy() for one in images]
        count, channels = len(images), images[0].shape[2]
        if coefficients and axis == 1:
            result = self._uneven_buffers.empty((count, channels, *sides), np.float32)
            if normalize_padded(images, *coefficients, result):
                return result
        zeros = np.zeros((count, *sides, channels), images[0].dtype)
        return padded_by_copying(self, images, zeros, coefficients, axis)

    def floats(self, images: np.ndarray, dtype: str) -> Any:
        result = self._buffers.empty(images.shape, _bfloat16() if dtype == "bfloat16" else dtype)
        result[...] = images
        return result

    def indices(self, values: np.ndarray, offset: int, dtype: str) -> np.ndarray:
        result = self._buffers.empty(values.shape, dtype)
        if not labels.widen(values, offset, result):
            np.add(values, np.int32(offset), out=result, casting="unsafe")
        return result

    def channels_last(self, images: np.ndarray, channel_axis: int) -> np.ndarray:
        return np.moveaxis(images, channel_axis, -1)

    def blend(self, images: np.ndarray, share: float) -> None:
        tasks.blend(images.reshape(len(images), -1), share)


def _bfloat16() -> Any:
    if find_spec("ml_dtypes") is None:
        raise ConfigError(
            "NumPy has no bfloat16 of its own; take the batches from loader.torch(), "
            "or pip install ml_dtypes"
        )
    import ml_dtypes

    return ml_dtypes.bfloat16


def _convert_images(
    images: np.ndarray, coefficients: Coefficients | None, channels_first: bool, out: np.ndarray
) -> None:
    if coefficients and tasks.normalize(images, *coefficients, out, channels_first):
        return
    count, height, width, channels = images.shape
    if coefficients:
        # Shaped so that NumPy's inner loop is long: a plane, or a row of pixels.
        offset, scale = (v[:, None] if channels_first else np.tile(v, width) for v in coefficients)
    step = max(1, _VALUES_PER_PASS // (height * width * channels))
    for start in range(0, count, step):
        part = out[start : start + step]
        if channels_first:
            _split_channels(images[start : start + step], part)
        else:
            part[...] = images[start : start + step]
        if coefficients:
            values = part.reshape(len(part), part.shape[1], -1)
            values -= offset
            values *= scale


def _split_channels(images: np.ndarray, out: np.ndarray) -> None:
    count, height, width, channels = images.shape
    if images.dtype != np.uint8 or channels % 3 or channels > 96:
        out[...] = images.transpose(0, 3, 1, 2)
        return
    for channel, plane in enumerate(cv2.split(images.reshape(count * height, width, channels))):
        out[:, channel] = plane.reshape(count, height, width)
