"""One thread's use of a device: its stream, and copies that do not wait."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike


class Device:
    """The name is "cpu" or "cuda:N", and the kernels are the same for both."""

    def __init__(self, name: str, *, fuses: bool = False) -> None:
        self.place = torch.device(name)
        self.stream: torch.cuda.Stream | None = None
        if self.place.type == "cuda":
            # A new thread starts on card 0, and going back there would make a context on it.
            if threading.current_thread() is not threading.main_thread():
                torch.cuda.set_device(self.place)
            self.stream = torch.cuda.Stream(self.place)
        self.fused: ModuleType | None = None
        """Triton's versions of the heaviest passes."""
        if fuses:
            self.fused = import_module("actors.backends.torch.fused")

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes the stream, and with it the device, this thread's."""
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
        staged = self._staging(array.shape, array.dtype if dtype is None else dtype)
        np.copyto(staged.numpy(), array, "unsafe")
        return staged.to(self.place, non_blocking=True)

    def send_joined(self, arrays: Sequence[np.ndarray]) -> torch.Tensor:
        """Flat, and end to end."""
        staged = self._staging((sum(array.size for array in arrays),), arrays[0].dtype)
        np.concatenate([array.reshape(-1) for array in arrays], out=staged.numpy())
        return staged.to(self.place, non_blocking=True)

    def fetch(self, tensor: torch.Tensor) -> np.ndarray:
        """This waits for the device."""
        if self.stream:
            staged = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
            tensor = staged.copy_(tensor, non_blocking=True)
            self.wait()
        return tensor.contiguous().numpy()

    def _staging(self, shape: tuple[int, ...], dtype: Any) -> torch.Tensor:
        # torch recycles pinned memory, but not before the copy out of it has finished.
        return torch.empty(shape, dtype=torch_type(dtype), pin_memory=self.stream is not None)


@cache
def torch_type(dtype: Any) -> torch.dtype:
    found: torch.dtype = getattr(torch, np.dtype(dtype).name)
    return found
