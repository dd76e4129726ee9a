"""Large arrays whose memory is used again, since fresh pages cost more than filling them."""

import math
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from numpy.typing import DTypeLike

SMALLEST_POOLED = 1 << 18
_ALIGNMENT = 64  # TensorFlow takes such memory without a copy


class BufferPool:
    """Lends memory, and takes it back only when no array or tensor refers to it any more."""

    def __init__(self, spares: int, most_bytes: float = math.inf, headroom: int = 1) -> None:
        """Makes a pool that keeps `spares` buffers, of `most_bytes` in all.

        New buffers are `headroom` times as large as asked for, which suits sizes that vary. Pages
        take memory only once they are written.
        """
        self._most_bytes, self._headroom = most_bytes, headroom
        self._spares: deque[np.ndarray] = deque(maxlen=spares)
        self.allocate: Callable[[int], np.ndarray] = _aligned
        """The function that allocates this many new bytes."""

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < SMALLEST_POOLED:
            return np.empty(shape, dtype)
        memory = self._take(size)
        # Made from a memoryview, `loan` is the base of every view taken from it, so it dies last.
        loan = np.frombuffer(memory.data[:size], dtype)
        weakref.finalize(loan, self._keep, memory).atexit = False
        return loan.reshape(shape)

    def _keep(self, memory: np.ndarray) -> None:
        self._spares.append(memory)
        with suppress(IndexError, RuntimeError):  # another thread has taken some
            while sum(spare.size for spare in self._spares) > self._most_bytes:
                self._spares.popleft()

    def _take(self, size: int) -> np.ndarray:
        for _ in range(len(self._spares)):
            try:
                memory = self._spares.popleft()
            except IndexError:  # another thread took the last
                break
            if size <= memory.size <= 4 * size * self._headroom:
                return memory
            self._spares.append(memory)
        return self.allocate(size * self._headroom)


def _aligned(size: int) -> np.ndarray:
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size]


def copy_into(out: np.ndarray, array: np.ndarray) -> np.ndarray:
    """Copies an image. NumPy copies a mirrored row much faster if each pixel is one element."""
    is_mirrored = array.ndim > 1 and array.strides[-2] < 0
    if is_mirrored and array.strides[-1] == array.itemsize and array.dtype == out.dtype:
        pixel = np.dtype(f"V{array.itemsize * array.shape[-1]}")
        out.view(pixel)[...] = array.view(pixel)
    else:
        out[...] = array
    return out
