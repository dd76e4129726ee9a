"""The core's filter for float32 D,H,W,C volumes."""

import ctypes
import struct
from collections.abc import Sequence

import numpy as np

from actors.core import library
from actors.core.tasks import pointer
from actors.operations.mappings import Filter

_AXIS = struct.Struct("qqqPP")


def filter_into(out: np.ndarray, volume: np.ndarray, filters: Sequence[Filter]) -> bool:
    """Applies a filter along each of the three axes. Returns False if there is no core."""
    if not (core := library.load()):
        return False
    volume = np.ascontiguousarray(volume, np.float32)
    assert out.shape == (*(len(one.sources) for one in filters), volume.shape[3])
    assert out.dtype == np.float32 and out.flags.c_contiguous
    arrays = [
        (np.ascontiguousarray(sources, np.int32), np.ascontiguousarray(weights, np.float32))
        for sources, weights in filters
    ]
    axes = b"".join(
        _AXIS.pack(side, *sources.shape, sources.ctypes.data, weights.ctypes.data)
        for side, (sources, weights) in zip(volume.shape[:3], arrays, strict=True)
    )
    core.filter_volume.restype = ctypes.c_bool
    if not core.filter_volume(pointer(volume), pointer(out), axes, ctypes.c_size_t(out.shape[3])):
        raise MemoryError
    return True
