"""Shared memory that a worker uses again, since fresh pages cost more than filling them.

A segment is lent through a file description of its own, which holds a lock. The kernel drops the
lock when the last process has closed and unmapped it, so a batch that anyone keeps is never
overwritten.
"""

import fcntl
import mmap
import os
import threading
import time
import weakref
from functools import cache
from operator import attrgetter

import numpy as np
import torch
from torch.multiprocessing import get_sharing_strategy

_SIZE = attrgetter("size")
_IDLE_SECONDS = 1.0
_MOST_SEGMENTS = 128  # a script that keeps its batches must not use up our file descriptors


class Segment:
    def __init__(self, size: int) -> None:
        self.size = size
        self._descriptor = os.memfd_create("ingest-batch")
        weakref.finalize(self, os.close, self._descriptor)
        os.ftruncate(self._descriptor, size)
        self._map = mmap.mmap(self._descriptor, size)
        self.address = np.frombuffer(self._map, np.uint8).ctypes.data
        self._views: list[weakref.ref[np.ndarray]] = []

    @property
    def views(self) -> int:
        """How many of its storages and tensors live in this process."""
        return sum(view() is not None for view in self._views)

    def storage(self, size: int) -> torch.UntypedStorage:
        """Begins a new use of the segment, and returns a storage of its first `size` bytes."""
        view = np.ndarray(size, np.uint8, self._map)
        self._views = [weakref.ref(view)]
        return torch.from_numpy(view).untyped_storage()

    def floats(self, start: int, shape: tuple[int, ...]) -> torch.Tensor:
        """Returns a tensor from the byte `start` on, whose storage holds nothing else."""
        view = np.ndarray(shape, np.float32, self._map, start)
        self._views.append(weakref.ref(view))
        return torch.from_numpy(view)

    def write(self, data: memoryview) -> None:
        """Fills the segment from its start, without the cost of mapping its pages here."""
        done = 0
        while done < len(data):
            done += os.pwrite(self._descriptor, data[done:], done)

    def lend(self) -> int:
        """Returns a new file descriptor for another process, which locks the segment."""
        descriptor = os.open(f"/proc/self/fd/{self._descriptor}", os.O_RDWR)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        return descriptor

    def is_free(self) -> bool:
        if any(view() is not None for view in self._views):
            return False
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        return True


class SegmentPool:
    """A process's pool. The thread that pickles batches uses it too."""

    def __init__(self) -> None:
        self._all: list[Segment] = []
        self._idle: set[Segment] = set()
        self._lock = threading.Lock()
        threading.Thread(target=self._drop_idle_ones, daemon=True).start()

    def take(self, size: int) -> tuple[Segment, torch.UntypedStorage]:
        """Returns a segment that nobody uses, and a storage of its first `size` bytes."""
        with self._lock:
            fitting = sorted((one for one in self._all if size <= one.size <= 2 * size), key=_SIZE)
            if (segment := next(filter(Segment.is_free, fitting), None)) is None:
                segment = Segment(size + size // 8)  # pages that are never touched cost nothing
                self._all = [*self._all[1 - _MOST_SEGMENTS :], segment]
            self._idle.discard(segment)
            return segment, segment.storage(size)

    def at(self, address: int) -> Segment | None:
        """Returns the segment that starts at this address, or None."""
        return next((one for one in self._all if one.address == address), None)

    def _drop_idle_ones(self) -> None:
        """Frees unused segments for ever, so that a waiting loader holds only its batches."""
        while True:
            time.sleep(_IDLE_SECONDS)
            with self._lock:
                self._all = [one for one in self._all if one not in self._idle]
                self._idle = {*filter(Segment.is_free, self._all)}


def of_this_process() -> SegmentPool | None:
    """Returns this process's pool, or None if memory cannot be lent by file descriptor."""
    return _pool() if get_sharing_strategy() == "file_descriptor" else None


@cache
def _pool() -> SegmentPool | None:
    try:
        segment = Segment(mmap.PAGESIZE)
        descriptor = segment.lend()
        is_held = not segment.is_free()
        os.close(descriptor)
    except (AttributeError, OSError):
        return None
    return SegmentPool() if is_held and segment.is_free() else None
