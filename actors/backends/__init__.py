"""Back ends execute concrete operations: `cpu` any of them, a batch back end its `Program`."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any, Protocol

import numpy as np

from actors.backends.program import Program

BATCH_BACKENDS = {
    "dali": ("nvidia.dali", "actors.backends.dali"),
    "torch": ("torchvision", "actors.backends.torch"),
}
"""In order of preference: the module that each needs, and the one that holds its `Backend`."""


class BatchBackend(Protocol):
    """One thread's instance. The device is "cpu" or "cuda:N", and the code is the same for both."""

    antialiases: bool

    def __init__(self, device: str) -> None: ...

    def run(self, programs: Sequence[Program]) -> Any:
        """Finished uint8 B,H,W,3 on the device, readable by DLPack. The programs share a `form`.

        Raises RuntimeError if the decoder refuses any of the files.
        """

    def to_host(self, batch: Any) -> np.ndarray: ...


def create(name: str, device: str) -> BatchBackend:
    backend: BatchBackend = import_module(BATCH_BACKENDS[name][1]).Backend(device)
    return backend
