"""Makes a script's own dataset faster in a worker process, with the very same bytes.

What is patched stays so for the life of the process. Never call this in the script's own.
"""

from collections.abc import Callable
from functools import cache
from multiprocessing import parent_process
from typing import NamedTuple

from torch.utils.data import get_worker_info

from actors import deferred
from actors.core import library
from ingest.frameworks.torch.deferred import batches, floats, sending, vision


@cache
def speed_up_images() -> None:
    """Patch Pillow and torchvision, if there is a compiled core."""
    if library.load():
        deferred.install()
        floats.install()
        vision.install()


def speed_up_worker() -> None:
    """For one of torch's worker processes: also change how its batches travel."""
    speed_up_images()
    batches.install()
    sending.install()


class WorkerStart(NamedTuple):
    """A `worker_init_fn`, which takes the speed along when a trainer builds torch's loader anew."""

    own: Callable[[int], None] | None
    """The script's."""

    def __call__(self, worker: int) -> None:
        if self.own is not None:
            self.own(worker)
        if get_worker_info() is not None and parent_process() is not None:
            speed_up_worker()
