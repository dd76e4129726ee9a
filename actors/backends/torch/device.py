"""One thread's use of a device: its stream, and copies that do not wait."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cache
from importlib import import_module
from itertools import chain
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike

_CHUNK_BYTES, _COPIERS = 4 << 20, 4


class Device:
    """A thread's stream on "cpu" or "cuda:N". The kernels are the same for both."""

    def __init__(self, name: str, *, fuses: bool = False) -> None:
        self.place = torch.device(name)
        self.stream: torch.cuda.Stream | None = None
        if self.place.type == "cuda":
            # A new thread starts on card 0, and going back there would make a context on it.
            if threading.current_thread() is not threading.main_thread():
                torch.cuda.set_device(self.place)
            self.stream = torch.cuda.Stream(self.place)
        self._copiers = ThreadPoolExecutor(_COPIERS, "ingest-copy")  # they start when needed
        self.fused: ModuleType | None = None
        """Triton's versions of the heaviest passes."""
        if fuses:
            self.fused = import_module("actors.backends.torch.fused")

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes this stream and its device the thread's current ones."""
        # Even with no stream, torch's context would ask for the current card.
        with torch.cuda.stream(self.stream) if self.stream else nullcontext():
            yield

    def wait(self) -> None:
        if self.stream:
            self.stream.synchronize()

    def empty(self, *shape: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.place)

    def arange(self, count: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return torch.arange(count, dtype=dtype, device=self.place)

    def send(self, array: np.ndarray, dtype: DTypeLike | None = None) -> torch.Tensor:
        if array.nbytes > _CHUNK_BYTES and dtype is None:
            return self.send_joined([array]).view(array.shape)
        staged = self._staging(array.shape, array.dtype if dtype is None else dtype)
        np.copyto(staged.numpy(), array, "unsafe")
        return staged.to(self.place, non_blocking=True)

    def send_joined(self, arrays: Sequence[np.ndarray]) -> torch.Tensor:
        lines = [array.reshape(-1) for array in arrays]
        staged = self._staging((sum(map(len, lines)),), lines[0].dtype)
        if staged.nbytes > _CHUNK_BYTES * len(lines):
            self._copy_in_chunks(lines, staged.numpy())
        else:
            np.concatenate(lines, out=staged.numpy())
        return staged.to(self.place, non_blocking=True)

    def fetch(self, tensor: torch.Tensor) -> np.ndarray:
        """Copies to the host, and waits for the device."""
        if self.stream:
            staged = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
            tensor = staged.copy_(tensor, non_blocking=True)
            self.wait()
        return tensor.contiguous().numpy()

    def _copy_in_chunks(self, lines: list[np.ndarray], room: np.ndarray) -> None:
        """Copies in several threads, since one core copies more slowly than the bus does."""
        counts = [1 + line.nbytes // _CHUNK_BYTES for line in lines]
        chunks = [*chain.from_iterable(map(np.array_split, lines, counts))]
        rooms = np.split(room, np.cumsum([*map(len, chunks[:-1])], dtype=np.int64))
        list(self._copiers.map(np.copyto, rooms, chunks))

    def _staging(self, shape: tuple[int, ...], dtype: Any) -> torch.Tensor:
        # torch recycles pinned memory, but not before the copy out of it has finished.
        return torch.empty(
            shape, dtype=torch_type(dtype), device="cpu", pin_memory=self.stream is not None
        )


@cache
def torch_type(dtype: Any) -> torch.dtype:
    found: torch.dtype = getattr(torch, np.dtype(dtype).name)
    return found
