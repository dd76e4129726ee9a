"""NumPy's file format, read in part and never through pickle."""

import io
import math
import mmap
import os
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from actors.failures import BadSample, Unreadable
from ingest.storage import File, Storage
from ingest.storage.drivers import Disk

_MOST_HEADER_BYTES = 4096


class Header(NamedTuple):
    shape: list[int]
    dtype: str
    fortran: bool
    offset: int


def read_header(storage: Storage, file: File) -> Header:
    head = io.BytesIO(storage.fetch(file, 0, min(file.size, _MOST_HEADER_BYTES)))
    try:
        is_first = npy_format.read_magic(head) == (1, 0)
        read = npy_format.read_array_header_1_0 if is_first else npy_format.read_array_header_2_0
        shape, fortran, dtype = read(head)
    except Exception as error:  # the header is parsed as a Python literal
        raise BadSample(f"it is not a NumPy file: {error}") from None
    if dtype.kind not in "biuf":
        raise BadSample(f"it holds {dtype}, not numbers")
    if (
        file.size < (end := head.tell() + math.prod(shape) * dtype.itemsize)
        or min(shape or [0]) < 0
    ):
        raise BadSample(f"it is cut short: it ends at byte {file.size:,}, not {end:,}")
    return Header(list(shape), dtype.str, fortran, head.tell())


def read_all(storage: Storage, file: File) -> np.ndarray:
    header = read_header(storage, file)
    values = np.frombuffer(
        storage.fetch(file, 0, file.size), header.dtype, math.prod(header.shape), header.offset
    )
    return values.reshape(header.shape, order="F" if header.fortran else "C")


def read_part(
    storage: Storage, file: File, header: Header, part: tuple[slice, ...], out: np.ndarray
) -> None:
    """`part` has a start and a stop for each axis."""
    shape = header.shape
    if header.fortran:
        shape, part, out = shape[::-1], part[::-1], out.T
    if isinstance(storage.driver, Disk) and not storage.cache:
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


def _mapped(disk: Disk, file: File) -> mmap.mmap:
    try:
        with open(file.path, "rb", 0) as opened:
            disk.opening.check(file.size, file.stamp, os.fstat(opened.fileno()))
            # With the listed size, a file that has shrunk fails here and not with a signal.
            return mmap.mmap(opened.fileno(), file.size, access=mmap.ACCESS_READ)
    except (OSError, ValueError) as error:
        raise Unreadable(getattr(error, "strerror", None) or str(error)) from None
