"""Keeps Ray Train's controller from outliving its run."""

import ctypes
from typing import Any

import ray
from ray.train import UserCallback


class CleanExit(UserCallback):
    """Makes each actor that receives it skip Ray's native exit handler.

    The controller can hang there for good, with a gigabyte of memory, once Ray has let go of it.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, ()  # no public hook runs in the controller before the first report


def _received() -> CleanExit:
    is_actor = ray.is_initialized() and ray.get_runtime_context().get_actor_id()
    if is_actor and hasattr(libc := ctypes.CDLL(None), "on_exit"):
        libc.on_exit(libc._exit, None)  # runs after Python's own exit, and before older handlers
    return CleanExit()
