"""How a worker's tensors reach the script: small ones in the message, large ones in segments.

torch gives each tensor fresh shared memory, and opens a connection to hand that over.
"""

import os
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any

import torch
from torch.multiprocessing import reductions

from ingest.frameworks.torch.deferred import segments

SMALL = 256 << 10
"""Up to this many bytes, a copy through the pipe is faster than shared memory."""
_LARGEST_COPY = 16 << 20  # beyond this, idle segments would cost more memory than torch's way


def install() -> None:
    ForkingPickler.register(torch.UntypedStorage, _reduce)


def _reduce(storage: Any) -> tuple[Any, ...]:
    if storage.device.type != "cpu" or storage.is_shared() or not (size := storage.nbytes()):
        return reductions.reduce_storage(storage)
    if size <= SMALL:
        return _from_bytes, (_as_tensor(storage).numpy().tobytes(),)
    pool = segments.of_this_process()
    segment = pool.at(storage.data_ptr()) if pool else None
    if segment is None:
        # What comes a second time belongs to the dataset, and torch moves it once and for all.
        if not pool or size > _LARGEST_COPY or hasattr(storage, "_was_sent"):
            return reductions.reduce_storage(storage)
        storage._was_sent = True
        segment, _hold = pool.take(size)
        segment.write(_as_tensor(storage).numpy().data)
    descriptor = segment.lend()
    try:
        return reductions.rebuild_storage_fd, (torch.UntypedStorage, DupFd(descriptor), size)
    finally:
        os.close(descriptor)


def _as_tensor(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


def _from_bytes(data: bytes) -> torch.UntypedStorage:
    return torch.UntypedStorage.from_buffer(data, dtype=torch.uint8)
