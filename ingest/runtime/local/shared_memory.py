"""Tickets and blocks on their way between the rank and its workers, in files without a name.

A worker builds each block in memory that the rank has mapped too, so no pixel is copied.
"""

import itertools
import mmap
import os
import pickle
import socket
import struct
import sys
import weakref
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from actors import blocks
from actors.blocks.buffers import SMALLEST_POOLED

NUMBER = struct.Struct("q")
_MOST_FILES = 253  # Linux's limit for one message


@contextmanager
def memory_file(content: bytes = b"") -> Iterator[int]:
    """Gives the descriptor of a file in memory. It takes no room in a container's /dev/shm."""
    with open(os.memfd_create("ingest"), "wb") as file:
        file.write(content)
        file.flush()
        yield file.fileno()


def mapped(descriptor: int) -> pa.Buffer:
    """Maps a file for reading, and closes it. Python's own mmap would keep a descriptor."""
    try:
        with pa.memory_map(f"/dev/fd/{descriptor}") as file:
            return file.read_buffer()
    finally:
        os.close(descriptor)


def send_ticket(queue: socket.socket, number: int, ticket: pa.Table) -> None:
    with memory_file() as file:
        with (
            pa.output_stream(f"/dev/fd/{file}", buffer_size=1 << 16) as sink,
            pa.ipc.new_stream(sink, ticket.schema) as writer,
        ):
            writer.write_table(ticket)
        socket.send_fds(queue, [NUMBER.pack(number)], [file])


def withdraw_tickets(
    queue: socket.socket, head: socket.socket, numbers: Container[int]
) -> list[int]:
    """Takes these tickets out of the queue, and returns those that no worker had begun."""
    waiting: dict[int, int] = {}
    with suppress(BlockingIOError):  # `recv_fds` would ignore the flag
        while (found := head.recvmsg(NUMBER.size, socket.CMSG_LEN(4), socket.MSG_DONTWAIT))[0]:
            waiting[NUMBER.unpack(found[0])[0]] = int.from_bytes(found[1][0][2], sys.byteorder)
    for number, file in waiting.items():
        if number not in numbers:
            socket.send_fds(queue, [NUMBER.pack(number)], [file])
        os.close(file)
    return [number for number in waiting if number in numbers]


def receive_ticket(queue: socket.socket) -> tuple[int, pa.Table] | None:
    """Waits for the next ticket and its number. It returns None once the queue is closed."""
    number, files, *_ = socket.recv_fds(queue, NUMBER.size, 1)
    if not number:
        return None
    return NUMBER.unpack(number)[0], pa.ipc.open_stream(mapped(files[0])).read_all()


class Delivery(NamedTuple):
    """A worker's message about one value."""

    number: int
    skeleton: bytes
    """The value, pickled without its large buffers."""
    spans: list[tuple[int, int, int]]
    """The segment, start and size of each large buffer."""
    new_segments: list[int]
    """The segments whose files come with this message."""
    segments: list[int]
    """All segments that the worker still has."""


class Lender:
    """A worker's end of its channel. It keeps each block until the rank has given it back."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel, self._numbers = channel, itertools.count()
        self._segments: dict[int, range] = {}
        """The addresses of each segment."""
        self._unsent: dict[int, int] = {}
        """The file of each segment that the rank has not mapped."""
        self._lent: dict[int, list[pa.Buffer]] = {}

    def allocate(self, size: int) -> np.ndarray:
        """Returns a new segment of bytes that the rank can map."""
        number = next(self._numbers)
        file = self._unsent[number] = os.memfd_create("ingest")
        os.ftruncate(file, size)
        segment = np.frombuffer(mapping := mmap.mmap(file, size), np.uint8)
        self._segments[number] = range(segment.ctypes.data, segment.ctypes.data + size)
        weakref.finalize(mapping, self._forget, number)
        return segment

    def send(self, number: int, value: Any) -> None:
        large: list[pa.Buffer] = []

        def stays_in_band(buffer: pickle.PickleBuffer) -> bool:
            if (view := buffer.raw()).nbytes >= SMALLEST_POOLED:
                large.append(self._shared(pa.py_buffer(view)))
            return view.nbytes < SMALLEST_POOLED

        skeleton = pickle.dumps(value, 5, buffer_callback=stays_in_band)
        spans = [span for buffer in large if (span := self._span_of(buffer))]
        new = [*{segment for segment, _, _ in spans} & self._unsent.keys()]
        message = pickle.dumps(Delivery(number, skeleton, spans, new, [*self._segments]))
        if large:
            self._lent[number] = large
        socket.send_fds(self._channel, [NUMBER.pack(len(message))], [self._unsent[n] for n in new])
        self._channel.sendall(message)
        for segment in new:
            os.close(self._unsent.pop(segment))

    def take_back(self) -> None:
        """Frees the blocks that the rank is done with."""
        with suppress(BlockingIOError):
            while number := self._channel.recv(NUMBER.size, socket.MSG_DONTWAIT):
                del self._lent[NUMBER.unpack(number)[0]]

    def _shared(self, buffer: pa.Buffer) -> pa.Buffer:
        if self._span_of(buffer):
            return buffer
        copy = blocks.buffer_pool.empty((buffer.size,), np.uint8)
        copy[:] = np.frombuffer(buffer, np.uint8)
        return pa.py_buffer(copy)

    def _span_of(self, buffer: pa.Buffer) -> tuple[int, int, int] | None:
        for number, addresses in [*self._segments.items()]:
            if buffer.address in addresses:
                return number, buffer.address - addresses.start, buffer.size
        return None

    def _forget(self, number: int) -> None:
        del self._segments[number]
        if number in self._unsent:
            os.close(self._unsent.pop(number))


class Borrower:
    """The rank's end of a worker's channel. A block goes back once nothing refers to it."""

    def __init__(self, channel: socket.socket) -> None:
        self.channel, self._process = channel, os.getpid()
        self._segments: dict[int, pa.Buffer] = {}
        weakref.finalize(self, channel.close).atexit = False  # once the last block is back

    def receive(self) -> tuple[int, Any]:
        """Returns the next number and value. Raises `EOFError` if the worker has ended."""
        size, files, *_ = socket.recv_fds(self.channel, NUMBER.size, _MOST_FILES)
        segments = [*map(mapped, files)]
        message = bytearray()
        missing = NUMBER.unpack(size)[0] if size else 1
        while len(message) < missing:
            if not (part := self.channel.recv(missing - len(message))):
                raise EOFError
            message += part
        delivery: Delivery = pickle.loads(message)
        known = self._segments | dict(zip(delivery.new_segments, segments, strict=True))
        self._segments = {number: known[number] for number in delivery.segments if number in known}
        loan = _Loan([known[segment] for segment, _, _ in delivery.spans])
        if delivery.spans:
            weakref.finalize(loan, self._give_back, delivery.number).atexit = False
        buffers = (
            pa.foreign_buffer(known[segment].address + start, size, loan)
            for segment, start, size in delivery.spans
        )
        return delivery.number, pickle.loads(delivery.skeleton, buffers=buffers)

    def _give_back(self, number: int) -> None:
        if os.getpid() == self._process:  # a forked child drops only its copy
            with suppress(OSError):  # the worker has ended
                self.channel.send(NUMBER.pack(number), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


class _Loan:
    """Keeps segments mapped for as long as a block's buffers exist."""

    def __init__(self, segments: list[pa.Buffer]) -> None:
        self.segments = segments
