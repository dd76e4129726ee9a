"""The fork server: a fresh process that imports ingest once, and forks all of a rank's workers.

Forking the rank itself is unsafe once it has threads or a GPU. Unlike the standard library's
server, this one never runs the user's script, which therefore needs no guard.
"""

import ctypes
import gc
import importlib
import os
import pickle
import select
import shutil
import signal
import socket
import sys
import traceback
from contextlib import suppress
from typing import Any, NoReturn

import psutil
import pyarrow as pa

from ingest.runtime.local import worker
from ingest.runtime.local.shared_memory import mapped

MOST_WORKERS = 128
"""The most workers, so that their channels fit one message, and their tickets one buffer."""
_PR_SET_PDEATHSIG = 1


def main(descriptor: int, scratch: str) -> NoReturn:
    """Serves until the rank ends in any way. Closing a queue kills that queue's workers."""
    control, events = socket.socket(fileno=descriptor), select.poll()
    events.register(control, select.POLLIN)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # dead workers leave no zombies
    workers: dict[int, list[psutil.Process]] = {}
    _do_without_pandas()
    try:
        while True:
            for ready, _ in events.poll():
                if ready in workers:
                    events.unregister(ready)
                    _kill(workers.pop(ready))
                    os.close(ready)
                    continue
                _, files, *_ = socket.recv_fds(control, 1, MOST_WORKERS + 2)
                if not files:
                    raise EOFError
                assignment, queue, *channels = files
                inherited = [descriptor, *workers]
                workers[queue] = _fork(pickle.loads(mapped(assignment)), queue, channels, inherited)
                events.register(queue, select.POLLHUP)
    except EOFError:
        pass
    except BaseException:
        traceback.print_exc()
    _kill(psutil.Process().children())
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def _do_without_pandas() -> None:
    """Keeps pyarrow from importing pandas at its first array, which takes as long as all the rest.

    It is told to look again if the user's code imports pandas.
    """

    class Finder:
        hides = True

        def find_spec(self, name: str, *where: object) -> None:
            if name == "pandas" and self.hides:
                raise ModuleNotFoundError(name)
            if name == "pandas":
                shim.__init__()

    shim: Any = getattr(pa.lib, "_pandas_api", None)
    if shim:
        sys.meta_path.insert(0, finder := Finder())
        pa.array([0])
        finder.hides = False


def _fork(
    assignment: worker.Assignment, queue: int, channels: list[int], inherited: list[int]
) -> list[psutil.Process]:
    """Starts a worker for each channel."""
    os.environ.clear()
    os.environ.update(assignment.environment)
    sys.path[:] = assignment.import_path
    importlib.invalidate_caches()
    for name in assignment.preloaded:
        with suppress(Exception):  # the worker that needs it reports that
            importlib.import_module(name)
    gc.freeze()  # This keeps the workers' collectors from writing to shared pages.
    started = []
    while channels:
        channel = channels.pop()
        if not (process := os.fork()):
            _become_worker(assignment, queue, channel, inherited + channels)
        os.close(channel)
        with suppress(psutil.NoSuchProcess):
            started.append(psutil.Process(process))
    return started


def _become_worker(
    assignment: worker.Assignment, queue: int, channel: int, inherited: list[int]
) -> NoReturn:
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for descriptor in inherited:
            os.close(descriptor)
        for descriptor in (queue, channel):
            os.set_inheritable(descriptor, False)
        gc.enable()
        worker.serve(assignment, socket.socket(fileno=queue), socket.socket(fileno=channel))
    except (ConnectionError, SystemExit):  # the rank has gone, or the user's code has quit
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _kill(workers: list[psutil.Process]) -> None:
    for process in workers:
        with suppress(psutil.Error):
            process.kill()
