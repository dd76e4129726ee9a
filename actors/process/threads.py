"""A thread pool for work that may never return. The standard one would keep Python from exiting."""

import atexit
import os
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
EXIT_SECONDS, PATIENT_EXIT_SECONDS = 3, 120
"""How long an exit waits for work that may hang, and for work that is sure to end."""
_living: "weakref.WeakSet[ThreadPool]" = weakref.WeakSet()


class ThreadPool:
    """Starts up to `most` threads as they are needed. Each first calls `initializer`."""

    def __init__(
        self,
        most: int,
        name: str,
        *,
        exit_seconds: float = EXIT_SECONDS,
        initializer: Callable[[], object] = tuple,
    ) -> None:
        self._most, self._name = most, name
        self._exit_seconds, self._initializer = exit_seconds, initializer
        self._idle: deque[None] = deque()
        """One entry for each thread that has ended its job and has not been given another."""
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._is_closed = False
        _living.add(self)
        # Registered anew so that it runs before the exit handlers of Ray and the frameworks.
        atexit.unregister(_finish_all)
        atexit.register(_finish_all)

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        if self._is_closed:
            raise RuntimeError("the threads have been closed")
        future: Future[T] = Future()

        def job() -> None:
            if self._is_closed:
                future.cancel()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*arguments))
                except BaseException as error:
                    future.set_exception(error)

        self._jobs.put(job)
        try:
            self._idle.pop()
        except IndexError:
            if len(self._threads) < self._most:
                thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                thread.start()
                self._threads.append(thread)
        return future

    def close(self) -> None:
        """Cancels what has not begun, and waits for nothing."""
        self._is_closed = True
        self._jobs.put(None)

    def join(self, exiting_since: float) -> None:
        for thread in self._threads:
            thread.join(max(0, exiting_since + self._exit_seconds - time.monotonic()))

    def _serve(self) -> None:
        self._initializer()
        while job := self._jobs.get():
            job()
            del job  # it holds the result
            if len(self._threads) < self._most:
                self._idle.append(None)
        self._jobs.put(None)


def _finish_all() -> None:
    """Waits for the threads at exit. One that Python ends in native code can abort the process."""
    pools, now = [*_living], time.monotonic()
    for pool in pools:
        pool.close()
    for pool in pools:
        pool.join(now)


os.register_at_fork(after_in_child=_living.clear)
