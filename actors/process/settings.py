"""Borrows a library's global setting, which the user's own code in this process also uses."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import cv2


class ProcessSetting:
    """A setting of the whole process. The first thread to enter makes it; the last undoes it."""

    def __init__(self, setting: Callable[[], Iterator[None]]) -> None:
        self._setting = contextmanager(setting)
        self._lock = threading.Lock()
        self._users = 0
        self._undo = ExitStack()
        os.register_at_fork(after_in_child=self._forget_other_threads)

    def _forget_other_threads(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._undo.close()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._undo.enter_context(self._setting())
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


@ProcessSetting
def opencv_without_threads() -> Iterator[None]:
    """Turns OpenCV's threads off for the process, since it has no setting for one call."""
    before = cv2.getNumThreads()
    cv2.setNumThreads(0)
    yield
    if cv2.getNumThreads() <= 1:  # A higher number is one that the user has set meanwhile.
        cv2.setNumThreads(before)
