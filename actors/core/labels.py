"""Calls the core on label maps of one byte for each pixel. Without it, each call gives up."""

import ctypes
import struct

import numpy as np

from actors.core import library
from actors.core.tasks import pointer
from actors.operations.mappings import Taps, as_array

_CHOICE = struct.Struct("PqPPqqq")


def unfiltered(rows: bytearray, height: int, width: int) -> np.ndarray | None:
    """Makes the values from a PNG's inflated rows."""
    if not (core := library.load()) or len(rows) != height * (1 + width):
        return None
    core.labels_unfilter.restype, values = ctypes.c_bool, np.empty((height, width), np.uint8)
    source = pointer(np.frombuffer(rows, np.uint8))
    return values if core.labels_unfilter(source, pointer(values), height, width) else None


def chosen(values: np.ndarray, taps: list[Taps], fill: int) -> np.ndarray | None:
    """Takes these rows and columns, with the fill where they are `OUTSIDE`."""
    if not (core := _core_for(values, fill)):
        return None
    rows, columns = map(_whole_numbers, taps)
    result = np.empty((len(rows), len(columns)), np.uint8)
    core.labels_choose(_choice(values, rows, columns, fill), pointer(result))
    return result


def counts(values: np.ndarray, taps: list[Taps], fill: int) -> np.ndarray | None:
    """Counts each value in what `chosen` would give."""
    if not (core := _core_for(values, fill)):
        return None
    rows, columns = map(_whole_numbers, taps)
    found = np.zeros(256, np.int64)
    core.labels_count.restype, choice = ctypes.c_bool, _choice(values, rows, columns, fill)
    return found if core.labels_count(choice, values.shape[1], pointer(found)) else None


def widen(values: np.ndarray, offset: int, out: np.ndarray) -> bool:
    """Writes `values + offset` into `out` as int64. Returns False if the core cannot."""
    is_usual = values.dtype == np.uint8 and out.dtype == np.int64 and values.flags.c_contiguous
    if not is_usual or not (core := library.load()):
        return False
    assert out.shape == values.shape and out.flags.c_contiguous
    core.labels_widen(pointer(values), pointer(out), ctypes.c_size_t(values.size), offset)
    return True


def _core_for(values: np.ndarray, fill: int) -> ctypes.CDLL | None:
    is_usual = values.dtype == np.uint8 and values.strides[1:] == (1,) and 0 <= fill < 256
    return library.load() if is_usual else None


def _whole_numbers(taps: Taps) -> np.ndarray:
    return np.ascontiguousarray(as_array(taps), np.int64)


def _choice(values: np.ndarray, rows: np.ndarray, columns: np.ndarray, fill: int) -> bytes:
    addresses = values.ctypes.data, values.strides[0], rows.ctypes.data, columns.ctypes.data
    return _CHOICE.pack(*addresses, len(rows), len(columns), fill)
