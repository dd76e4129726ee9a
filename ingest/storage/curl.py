"""Many first tries at once in one thread, through libcurl.

That takes half the CPU time of a thread for each request. It never retries or explains: a request
with any unexpected answer is sent again through its store's own client.
"""

import os
import ssl
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pycurl

_BUFFER_BYTES = 1 << 18
_per_thread = threading.local()


class Get(NamedTuple):
    url: str
    headers: list[str]
    signing: tuple[str, str] | None
    """libcurl's name of an AWS service in a region, and the login for it."""
    room: np.ndarray
    """The memory that the answer must fill exactly."""
    accepts: Callable[[int, bytes], bool]
    """Judges the answer's Unix time of last change, and its headers."""


class Transfers:
    """One thread's open requests, and the connections that stay open between them."""

    def __init__(self) -> None:
        self._multi, self._idle = pycurl.CurlMulti(), list[Any]()
        self._multi.setopt(pycurl.M_MAXCONNECTS, 256)
        self.open: dict[Any, tuple[Any, Get, list[bytes], pa.NativeFile]] = {}

    def start(self, get: Get, owner: Any) -> None:
        handle = self._idle.pop() if self._idle else _new_handle()
        head = list[bytes]()
        body = pa.FixedSizeBufferWriter(pa.py_buffer(get.room))
        service, login = get.signing or ("", None)
        handle.setopt(pycurl.URL, get.url)
        handle.setopt(pycurl.HTTPHEADER, get.headers)
        handle.setopt(pycurl.AWS_SIGV4, service)
        handle.setopt(pycurl.USERPWD, login)
        handle.setopt(pycurl.MAXFILESIZE_LARGE, len(get.room))
        handle.setopt(pycurl.HEADERFUNCTION, head.append)
        handle.setopt(pycurl.WRITEFUNCTION, body.write)
        self._multi.add_handle(handle)
        self.open[handle] = owner, get, head, body

    def ended(self, seconds: float) -> Iterator[tuple[Any, memoryview | None]]:
        """Waits for progress, and gives each ended request's owner, with its bytes if sound."""
        self._multi.select(seconds)
        self._multi.perform()
        _, whole, broken = self._multi.info_read()
        for handle in whole:
            owner, get, head, body = self.open[handle]
            is_sound = (
                handle.getinfo(pycurl.RESPONSE_CODE) in (200, 206)
                and body.tell() == len(get.room)
                and get.accepts(handle.getinfo(pycurl.INFO_FILETIME), b"".join(head))
            )
            self._end(handle)
            yield owner, get.room.data if is_sound else None
        for handle, *_ in broken:
            yield self._end(handle), None

    def abandon(self) -> None:
        for handle in [*self.open]:
            self._end(handle)

    def _end(self, handle: Any) -> Any:
        owner = self.open.pop(handle)[0]
        self._multi.remove_handle(handle)
        handle.unsetopt(pycurl.WRITEFUNCTION)  # which holds the memory
        self._idle.append(handle)
        return owner


def of_this_thread() -> Transfers:
    if not hasattr(_per_thread, "transfers"):
        _per_thread.transfers = Transfers()
    return _per_thread.transfers


def _new_handle() -> Any:
    handle = pycurl.Curl()
    handle.setopt(pycurl.NOSIGNAL, True)
    handle.setopt(pycurl.OPT_FILETIME, True)
    handle.setopt(pycurl.BUFFERSIZE, _BUFFER_BYTES)
    handle.setopt(pycurl.CONNECTTIMEOUT, 10)
    handle.setopt(pycurl.LOW_SPEED_LIMIT, 1)
    handle.setopt(pycurl.LOW_SPEED_TIME, 30)
    if bundle := os.environ.get("AWS_CA_BUNDLE") or ssl.get_default_verify_paths().cafile:
        handle.setopt(pycurl.CAINFO, bundle)
    return handle
