"""Records which sample each worker is busy with, for when it hangs or dies.

A worker writes that into a small mapped file, so reading it needs neither the worker's help nor its
GIL.
"""

import ctypes
import itertools
import mmap
import os
import struct
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil
import pyarrow as pa

from actors import blocks
from actors.blocks.failures import BadSample, RowFailure, Unreadable

T = TypeVar("T")
READING, DECODING, MAP = "reading", "decoding", "Map"
_RECORD = struct.Struct("qd24s")
_NOWHERE = 0, 0.0, b""
_REMARK = struct.Struct("256s")  # after the records
_STUCK_SECONDS = 1
_FORGOTTEN_SECONDS = 3600
_numbers = itertools.count()
_thread = threading.local()
_here: dict[str, set["_RecordedHeartbeat"]] = {}
"""The heartbeats under way for each owner that lives in this process. They need no file."""
_in_files: set["_RecordedHeartbeat"] = set()


class ProgressMark(NamedTuple):
    sample: int
    stage: str
    seconds: float
    is_block: bool
    """Whether it stands for the whole block that starts with this sample."""
    process: str
    is_alive: bool
    remark: str


class _Abandoned(BaseException):
    """Ends abandoned work. It is no `Exception`, so that a user's function cannot swallow it."""


def overdue(stage: str, timeout: float) -> RowFailure:
    """Returns the failure for work that ran out of time.

    Silent storage is not the sample's fault.
    """
    kind = Unreadable if stage == READING else BadSample
    return kind(f"{stage} took longer than the timeout of {timeout:g} s")


class Heartbeat:
    """Records which sample of a block is being worked on. This base records nothing."""

    def run(self, key: int, stage: str, step: Callable[..., T], *arguments: Any) -> T:
        """Runs one step for the sample with this key. Several threads may run one each."""
        return step(*arguments)

    def within(self, stage: str, step: Callable[..., T], *arguments: Any) -> T:
        """Runs a part of the latest step that is the user's own code."""
        return step(*arguments)

    def aside(self, wait: Callable[[], object]) -> None:
        """Waits for another thread's sample. That time does not count against the latest step."""
        wait()

    def gives_way(self) -> bool:
        """Interrupts the user's code if it is stuck in an abandoned block. Says if it has."""
        return False


class _RecordedHeartbeat(Heartbeat):
    def __init__(self, table: pa.Table, stage: str, timeout: float | None) -> None:
        ids, keys = table["index"].to_pylist(), table[blocks.KEY].to_pylist()
        offsets = itertools.count(_RECORD.size, _RECORD.size)
        self._places = dict(zip(keys, zip(offsets, ids, strict=False), strict=True))
        self._timeout, self._latest = timeout, 0
        self._users_thread: tuple[int, float] | None = None
        self._is_abandoned = self._is_interrupted = False
        self.memory: Any = bytearray(_RECORD.size * (len(ids) + 1) + _REMARK.size)
        _RECORD.pack_into(self.memory, 0, ids[0], time.monotonic(), stage.encode())

    def run(self, key: int, stage: str, step: Callable[..., T], *arguments: Any) -> T:
        if self._is_abandoned:
            raise _Abandoned
        (at, sample), started = self._places[key], time.monotonic()
        self._latest = at
        _RECORD.pack_into(self.memory, at, sample, started, stage.encode())
        try:
            result = step(*arguments)
        finally:
            started = _RECORD.unpack_from(self.memory, at)[1] or started
            _RECORD.pack_into(self.memory, at, *_NOWHERE)
        if self._timeout and time.monotonic() - started > self._timeout:
            raise overdue(stage, self._timeout)
        return result

    def within(self, stage: str, step: Callable[..., T], *arguments: Any) -> T:
        before = _RECORD.unpack_from(self.memory, at := self._latest)
        _RECORD.pack_into(self.memory, at, *before[:2], stage.encode())
        self._users_thread = threading.get_ident(), time.monotonic()
        try:
            return step(*arguments)
        finally:
            self._users_thread = None
            _RECORD.pack_into(self.memory, at, *_RECORD.unpack_from(self.memory, at)[:2], before[2])

    def aside(self, wait: Callable[[], object]) -> None:
        if not (at := self._latest):
            return super().aside(wait)
        sample, since, stage = _RECORD.unpack_from(self.memory, at)
        began = time.monotonic()
        _RECORD.pack_into(self.memory, at, *_NOWHERE)
        user, self._users_thread = self._users_thread, None
        wait()
        if self._is_abandoned:
            raise _Abandoned
        waited = time.monotonic() - began
        self._users_thread = user and (user[0], user[1] + waited)
        if since:
            _RECORD.pack_into(self.memory, at, sample, since + waited, stage)

    def abandon(self) -> None:
        self._is_abandoned = True
        self.gives_way()

    def gives_way(self) -> bool:
        user = self._users_thread if self._is_abandoned and not self._is_interrupted else None
        if user and time.monotonic() - user[1] > _STUCK_SECONDS:
            self._is_interrupted = True
            # A thread cannot be killed, but this ends any loop in Python, and any call's caller.
            thread = ctypes.c_ulong(user[0])
            error = ctypes.py_object(_Abandoned)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, error)
        return self._is_interrupted


@dataclass(frozen=True)
class WithHeartbeat:
    """Wraps a stage's function so that it leaves progress marks for `owner` while it runs."""

    function: Callable[[pa.Table], Any]
    stage: str
    owner: str
    timeout: float | None
    folder: str
    """The folder for the marks' files, on each node."""

    def __call__(self, table: pa.Table) -> Any:
        if not len(table) or not {"index", blocks.KEY} <= {*table.column_names}:
            return self.function(table)
        beat = _RecordedHeartbeat(table, self.stage, self.timeout)
        with ExitStack() as stack:
            if (beats := _here.get(self.owner)) is not None:
                beats.add(beat)
                stack.callback(beats.discard, beat)
            elif self.folder:
                with suppress(OSError):  # on a full disk, the work goes on unseen
                    beat.memory = self._mapped(beat.memory, stack)
                    _in_files.add(beat)
                    stack.callback(_in_files.discard, beat)
            stack.callback(setattr, _thread, "beat", current())
            _thread.beat = beat
            try:
                return self.function(table)
            except _Abandoned:
                raise InterruptedError("the block is no longer wanted") from None

    def _mapped(self, content: bytearray, stack: ExitStack) -> mmap.mmap:
        path = Path(self.folder, f"{self.owner}-{os.getpid()}-{next(_numbers)}")
        path.parent.mkdir(parents=True, exist_ok=True)
        file = stack.enter_context(path.open("x+b"))
        stack.callback(path.unlink, missing_ok=True)
        file.write(content)
        file.flush()
        return mmap.mmap(file.fileno(), 0)


def current() -> Heartbeat:
    """Returns the heartbeat of the block that this thread is making."""
    return getattr(_thread, "beat", None) or Heartbeat()


def apart(step: Callable[..., T], *arguments: Any) -> T:
    """Runs work whose samples are not rows of this thread's block, and so leave no marks in it."""
    beat, _thread.beat = current(), None
    try:
        return step(*arguments)
    finally:
        _thread.beat = beat


def reading(ticket: pa.Table, read: Callable[[int], T]) -> Callable[[int], T]:
    """Wraps a function that reads a ticket's row, so that it leaves progress marks."""
    if blocks.KEY not in ticket.column_names:
        return read
    beat, keys = current(), ticket[blocks.KEY].to_pylist()
    return lambda row: beat.run(keys[row], READING, read, row)


def remark(text: str) -> None:
    """Tells other processes why their blocks are held up here."""
    for beat in [*_in_files]:
        _REMARK.pack_into(beat.memory, -_REMARK.size, text.encode(errors="replace"))


def adopt(owner: str) -> None:
    _here[owner] = set()


def abandon(owner: str) -> None:
    """Stops the owner's work in this process, as far as a thread can be stopped."""
    for beat in [*_here.pop(owner, ())]:
        beat.abandon()


def in_this_process(owner: str) -> list[ProgressMark]:
    beats = [*_here.get(owner, ())]
    return [found for beat in beats for found in _read(bytes(beat.memory), os.getpid())]


def on_this_node(folder: str, owner: str) -> list[ProgressMark]:
    """Returns this node's progress marks, and removes the files of dead workers."""
    found = []
    for path in Path(folder).glob("*-*-*"):
        with suppress(OSError):  # its block has just been finished
            whose, pid, _ = path.name.split("-")
            if whose == owner:
                found += _read(path.read_bytes(), int(pid))
            is_due = whose == owner or time.time() - path.stat().st_mtime > _FORGOTTEN_SECONDS
            if is_due and not _is_alive(int(pid)):
                path.unlink()
    return found


def _read(records: bytes, pid: int) -> list[ProgressMark]:
    process = f"process {pid} on {os.uname().nodename}", _is_alive(pid)
    said = _text(records[-_REMARK.size :])
    return [
        ProgressMark(sample, _text(stage), time.monotonic() - since, not n, *process, said)
        for n, (sample, since, stage) in enumerate(_RECORD.iter_unpack(records[: -_REMARK.size]))
        if since
    ]


def _is_alive(pid: int) -> bool:
    """Whether the process lives. One without memory is dead, even if nobody has reaped it."""
    try:
        return bool(psutil.Process(pid).memory_info().vms)
    except psutil.Error:
        return bool(psutil.pid_exists(pid))


def _text(padded: bytes) -> str:
    return padded.rstrip(b"\0").decode(errors="ignore")
