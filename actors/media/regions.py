"""Decodes only a crop's region of a JPEG, where the system has TurboJPEG 3. No wheel offers this.

The pixels are the usual decoder's. Whatever this one objects to is left to that one.
"""

import ctypes
import os
from functools import cache

import numpy as np

from actors.media import tiles
from actors.operations import Crop

VARIABLE = "INGEST_TURBOJPEG"
_DECOMPRESS, _STOP_ON_WARNING, _RGB = 1, 0, 0


class _Region(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int) for name in ("left", "top", "width", "height"))


@cache
def library() -> ctypes.CDLL | None:
    if not (name := os.environ.get(VARIABLE, "libturbojpeg.so.0")):
        return None
    try:
        turbo = ctypes.CDLL(name)
        turbo.tj3Init.restype = ctypes.c_void_p
    except (OSError, AttributeError):  # missing, or version 2
        return None
    return turbo


def decode(jpeg: tiles.Header, crop: Crop, margin: int) -> np.ndarray | None:
    """Of an upright JPEG in one scan."""
    if not (turbo := library()) or not (unit := tiles.block_size(jpeg)[1]):
        return None
    left, right = tiles.columns(jpeg, crop, margin, unit)
    region = _Region(
        left * unit, crop.top, min(right * unit, jpeg.width) - left * unit, crop.height
    )
    pixels = np.empty((region.height, region.width, 3), np.uint8)
    data = ctypes.byref(ctypes.c_char.from_buffer(jpeg.data)), ctypes.c_size_t(len(jpeg.data))
    if not (handle := ctypes.c_void_p(turbo.tj3Init(_DECOMPRESS))):
        return None
    try:
        failed = (
            turbo.tj3Set(handle, _STOP_ON_WARNING, 1)
            or turbo.tj3DecompressHeader(handle, *data)
            or turbo.tj3SetCroppingRegion(handle, region)
            or turbo.tj3Decompress8(handle, *data, ctypes.c_void_p(pixels.ctypes.data), 0, _RGB)
        )
    finally:
        turbo.tj3Destroy(handle)
    return None if failed else pixels[:, crop.left - region.left :][:, : crop.width]
