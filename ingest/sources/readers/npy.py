"""NumPy's file format, read in part and never through pickle."""

import math
import mmap
import os
import re
from typing import NamedTuple

import numpy as np

from actors.blocks.failures import BadSample, Unreadable
from ingest.storage import File, Storage
from ingest.storage.drivers import DiskDriver

_MOST_HEADER_BYTES = 4096
_MAGIC = b"\x93NUMPY"
_ENTRIES = {
    "descr": r"['\"]([<>|=]?[a-zA-Z]\d*(?:\[\w+\])?)['\"]",
    "fortran_order": "(True|False)",
    "shape": r"\(([\d\sL,]*)\)",
}


class NpyHeader(NamedTuple):
    shape: list[int]
    dtype: str
    fortran: bool
    offset: int


def parse_header(head: memoryview, size: int) -> NpyHeader:
    """Parses the header at the start of a file of `size` bytes.

    NumPy's own parser uses `ast`, which in Python 3.11 fails when several threads call it at once.
    """
    if bytes(head[:6]) != _MAGIC or len(head) < 12:
        raise BadSample(f"it is not a NumPy file: it starts with {bytes(head[:8])!r}")
    start = 10 if head[6] == 1 else 12
    offset = start + int.from_bytes(head[8:start], "little")
    text = str(head[start : min(offset, _MOST_HEADER_BYTES)], "latin-1")
    values = []
    for key, pattern in _ENTRIES.items():
        if not (match := re.search(rf"['\"]{key}['\"]\s*:\s*{pattern}", text)):
            raise BadSample(f"it is not a NumPy file of plain values: its header is {text!r:.80}")
        values.append(match[1])
    try:
        dtype = np.dtype(values[0])
    except (TypeError, ValueError, OverflowError):
        raise BadSample(f"it is not a NumPy file: there is no type {values[0]!r:.80}") from None
    if dtype.hasobject:
        raise BadSample(f"it holds {dtype}, not numbers")
    shape = [int(side) for side in re.findall(r"\d+", values[2])]
    if size < (end := offset + math.prod(shape) * dtype.itemsize):
        raise BadSample(f"it is cut short: it ends at byte {size:,}, not {min(end, 1 << 63):,}")
    return NpyHeader(shape, dtype.str, values[1] == "True", offset)


def array_in(data: memoryview) -> np.ndarray:
    """Returns the array in a whole file's bytes, without a copy."""
    header = parse_header(data, len(data))
    values = np.frombuffer(data, header.dtype, math.prod(header.shape), header.offset)
    return values.reshape(header.shape, order="F" if header.fortran else "C")


def read_header(storage: Storage, file: File) -> NpyHeader:
    header = parse_header(storage.fetch(file, 0, min(file.size, _MOST_HEADER_BYTES)), file.size)
    if (dtype := np.dtype(header.dtype)).kind not in "biuf":
        raise BadSample(f"it holds {dtype}, not numbers")
    return header


def read_all(storage: Storage, file: File) -> np.ndarray:
    read_header(storage, file)  # which refuses a file of something else before it is fetched
    return array_in(storage.fetch(file, 0, file.size))


def read_part(
    storage: Storage, file: File, header: NpyHeader, part: tuple[slice, ...], out: np.ndarray
) -> None:
    """Reads a part of the array. `part` has a start and a stop for each axis."""
    shape = header.shape
    if header.fortran:
        shape = shape[::-1]
        part = part[::-1]
        out = out.T
    if isinstance(storage.driver, DiskDriver) and not storage.cache:
        with _mapped(storage.driver, file) as memory:
            out[...] = np.ndarray(shape, header.dtype, memory, header.offset)[part]
        return
    row_bytes = math.prod(shape[2:]) * np.dtype(header.dtype).itemsize
    # Whole planes can be found in the cache again, whichever window is drawn.
    top, bottom = (0, shape[1]) if storage.cache else (part[1].start, part[1].stop)
    kept = slice(part[1].start - top, part[1].stop - top), *part[2:]

    def read_plane(plane: int) -> None:
        offset = header.offset + (plane * shape[1] + top) * row_bytes
        data = storage.load(file, lambda fetch: fetch(offset, (bottom - top) * row_bytes))
        out[plane - part[0].start] = np.frombuffer(data, header.dtype).reshape(-1, *shape[2:])[kept]

    storage.map(read_plane, range(part[0].start, part[0].stop))


def _mapped(disk: DiskDriver, file: File) -> mmap.mmap:
    try:
        with open(file.path, "rb", 0) as opened:
            disk.opening.check(file.size, file.stamp, os.fstat(opened.fileno()))
            # With the listed size, a file that has shrunk fails here and not with a signal.
            return mmap.mmap(opened.fileno(), file.size, access=mmap.ACCESS_READ)
    except (OSError, ValueError) as error:
        raise Unreadable(getattr(error, "strerror", None) or str(error)) from None
