"""Moves a loaded chunk's arrays to a temporary file, which the kernel caches while it has room."""

import ctypes
import io
import mmap
import pickle
import tempfile
from typing import Any, NamedTuple

import pyarrow as pa

_ALIGNMENT = 64
_libc = ctypes.CDLL(None)


class LoadedChunk(NamedTuple):
    value: Any
    mapping: pa.Buffer | None = None

    def release_pages(self) -> None:
        """Gives the pages that were read back to the kernel, which frees this process of them."""
        if self.mapping:
            start = ctypes.c_void_p(self.mapping.address)
            size = ctypes.c_size_t(self.mapping.size)
            _libc.madvise(start, size, mmap.MADV_DONTNEED)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, memoryview):
            return memoryview, (pickle.PickleBuffer(value),)
        return NotImplemented


def spill(value: Any) -> LoadedChunk:
    """Moves the value's arrays to a nameless file, which goes with the value or the process."""
    found: list[pickle.PickleBuffer] = []
    _Pickler(skeleton := io.BytesIO(), 5, buffer_callback=found.append).dump(value)
    buffers = [pa.py_buffer(buffer.raw()) for buffer in found]
    offsets: dict[tuple[int, int], int] = {}
    with tempfile.TemporaryFile(prefix="ingest-chunk-") as file:
        for buffer in buffers:
            if (buffer.address, buffer.size) not in offsets:  # batches may share a dictionary
                offsets[buffer.address, buffer.size] = file.tell()
                file.write(buffer)
                file.write(bytes(_ALIGNMENT - buffer.size % _ALIGNMENT))
        file.flush()
        # Python's own mmap would keep a descriptor open for each chunk.
        with pa.memory_map(f"/dev/fd/{file.fileno()}") as mapped:
            mapping = mapped.read_buffer()
    views = [mapping.slice(offsets[b.address, b.size], b.size) for b in buffers]
    bytewise = (memoryview(view).cast("B") if view.size else b"" for view in views)
    return LoadedChunk(pickle.loads(skeleton.getvalue(), buffers=bytewise), mapping)
