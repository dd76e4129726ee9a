"""Makes a script's own dataset faster in a worker process, with the same bytes.

The patches last for the life of the process, so never install them in the script's own.
"""

import gc
from collections.abc import Callable
from functools import cache
from multiprocessing import parent_process
from typing import Any

from torch.utils.data import get_worker_info

from actors import deferred
from actors.core import library
from ingest.frameworks.torch.deferred import batches, floats, sending, vision


@cache
def speed_up_images() -> None:
    """Patches Pillow and torchvision, if there is a compiled core."""
    if library.load():
        deferred.install()
        floats.install()
        vision.install()


class WorkerStart:
    """A `worker_init_fn` that runs the script's own, if any, and then speeds the worker up.

    Its attributes are those of the script's function.
    """

    def __init__(self, own: Callable[[int], None] | None) -> None:
        vars(self)["__wrapped__"] = own

    def __call__(self, worker: int) -> None:
        if self.__wrapped__ is not None:
            self.__wrapped__(worker)
        if get_worker_info() is not None and parent_process() is not None:
            gc.freeze()  # A collection would copy every page of objects that the fork shares.
            speed_up_images()
            batches.install()
            sending.install()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerStart, (self.__wrapped__,)
