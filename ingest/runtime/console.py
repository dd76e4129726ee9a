"""Keeps notices that Ray's native code prints, and no logging setting reaches, off the console."""

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from ray._private import worker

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


@cache
def hide_retried_calls(stage: str) -> None:
    """Ray reports them even when a pool is closed. A call that fails for good raises an error."""
    show, marks = worker.print_to_stdstream, (f"MapWorker({stage})", "will be retried")

    def show_others(data: dict[str, Any], ignore_prefix: bool) -> None:
        if data.get("pid") != "raylet" or not all(mark in data["lines"][0] for mark in marks):
            show(data, ignore_prefix)

    worker.print_to_stdstream = show_others
