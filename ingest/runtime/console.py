"""Keeps notices that Ray's native code prints, and no logging setting reaches, off the console."""

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.RLock()


@contextmanager
def without_lines(containing: bytes) -> Iterator[None]:
    """Other lines on standard error are held back until the end."""
    with _lock, tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as stderr:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            held.seek(0)
            stderr.writelines(line for line in held if containing not in line)
