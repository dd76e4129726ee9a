"""Keeps a forked child from using, closing or freeing its parent's connections to Ray.

The child shares those connections, but has none of the threads behind them.
"""

import atexit
import ctypes
import os
import signal
import sys

_has_parents_ray = False


def has_parents_ray() -> bool:
    return _has_parents_ray


def keep_for_ever(thing: object) -> None:
    """Keeps an object alive, even when the interpreter's exit frees all that modules hold."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def _keep_rays_objects() -> None:
    """Keeps Ray's clients alive. Freeing one would wake threads that this process lacks."""
    modules = (m for name, m in [*sys.modules.items()] if m and name.partition(".")[0] == "ray")
    keep_for_ever([[*vars(module).values()] for module in modules])


def _leave_ray_to_the_parent() -> None:
    global _has_parents_ray
    ray = sys.modules.get("ray")
    if _has_parents_ray or not (hasattr(ray, "is_initialized") and ray and ray.is_initialized()):
        return
    _has_parents_ray = True
    atexit.unregister(ray.shutdown)
    atexit.register(_keep_rays_objects)
    # Ray would print a stack trace whenever a pool of processes is ended.
    handler = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
    is_rays = getattr(handler, "__module__", "").startswith("ray.")
    signal.signal(signal.SIGTERM, signal.SIG_DFL if is_rays else handler)
    # Ray's native exit handler would wait for its threads. This one runs first, with the status.
    if hasattr(libc := ctypes.CDLL(None), "on_exit"):
        libc.on_exit(libc._exit, None)


os.register_at_fork(after_in_child=_leave_ray_to_the_parent)
