"""The rank's handle on its fork server, which starts on first use and ends with the rank."""

import atexit
import os
import pickle
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress

from ingest.runtime import executors, fork
from ingest.runtime.local.shared_memory import memory_file
from ingest.runtime.local.worker import Assignment

# Ctrl-C reaches the whole process group, and is for the rank to handle.
_PROGRAM = (
    "import gc, signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); gc.disable(); "
    "sys.path[:] = sys.argv[3:]; from ingest.runtime.local.server import main; "
    "main(int(sys.argv[1]), sys.argv[2])"
)
_WORTH_SHARING = "torch", "torchvision"
"""These libraries take seconds and hundreds of megabytes to import, and are safe to fork."""
_EXIT_SECONDS = 0.2


class ForkServer:
    def __init__(self) -> None:
        self.scratch = tempfile.mkdtemp(prefix="ingest-")
        """A folder for the workers' progress marks."""
        self._control, theirs = socket_pair(socket.SOCK_SEQPACKET)
        with theirs:
            arguments = str(theirs.fileno()), self.scratch, *_import_path()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=_environment(),
            )

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def start_workers(
        self, functions: bytes, queue: socket.socket, channels: Sequence[socket.socket]
    ) -> None:
        """Asks for a worker on each channel, and waits for nothing."""
        preloaded = [n for n in _WORTH_SHARING if n in sys.modules and n.encode() in functions]
        assignment = Assignment(functions, _environment(), os.getcwd(), _import_path(), preloaded)
        with memory_file(pickle.dumps(assignment)) as file:
            files = [file, queue.fileno(), *(channel.fileno() for channel in channels)]
            with suppress(ConnectionError):  # the server has died, which the channels then show
                socket.send_fds(self._control, [b"."], files)

    def close(self) -> None:
        self._control.close()
        try:
            self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:  # it is still importing
            self._process.kill()
            self._process.wait()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def leave_to_parent(self) -> None:
        self._control.close()  # An open copy would hide the parent's end from the server.
        fork.keep_for_ever(self)


_server: ForkServer | None = None
_lock = threading.Lock()


def server() -> ForkServer:
    global _server
    with _lock:
        if _server is None or not _server.is_running:
            _close()
            _server = ForkServer()
        return _server


def socket_pair(kind: int) -> tuple[socket.socket, socket.socket]:
    """Returns sockets that block, whatever `socket.setdefaulttimeout` says."""
    pair = socket.socketpair(type=kind)
    for end in pair:
        end.setblocking(True)
    return pair


def _import_path() -> list[str]:
    return [os.path.abspath(path) for path in sys.path]


def _environment() -> dict[str, str]:
    """Returns the workers' environment, in which each keeps to one core and starts no workers."""
    one_core = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    return {**os.environ, **one_core, executors.VARIABLE: executors.IN_PROCESS}


@atexit.register
def _close() -> None:
    if _server:
        _server.close()


def _after_fork() -> None:
    global _server, _lock
    if _server:
        _server.leave_to_parent()
    _server, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
