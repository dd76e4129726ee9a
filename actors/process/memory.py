"""Bounds what a worker holds, by sizes that are known before anything is read or decoded.

A block is made in pieces, each of a bounded number of stored bytes. A sample that needs much
memory waits for one of the machine's few turns, and one that needs too much is refused.
"""

import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import TypeVar

import filelock

from actors.blocks.failures import BadRecipe, BadSample

T = TypeVar("T")
VARIABLE = "INGEST_SAMPLE_MEMORY_GB"
PIECE_BYTES = 128 << 20
BLOCK_BYTES = 64 << 20
LARGE_BYTES = 192 << 20
"""A sample that needs more memory than this must wait for its turn."""
_USUAL_LIMIT_GB = 1.25
_CORES_PER_TURN = 2
_STUCK_SECONDS = 60
_PROGRESS = "progress"


class _TooMuch(Exception):
    """The piece must be made again, with fewer rows."""


class Piece:
    """Rows that are in memory together.

    Once a piece has the turn for large samples, it keeps that until it ends. A piece within another
    leaves the turn to the outer one.
    """

    def __init__(self, rows: int) -> None:
        self.rows, self.stored = rows, 0
        self._turn: filelock.BaseFileLock | None = None

    def __enter__(self) -> "Piece":
        self._outer = _piece.get()
        self._token = _piece.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _piece.reset(self._token)
        if self._turn:
            self._turn.release()

    def take_turn(self) -> None:
        if self._outer:
            self._outer.take_turn()
            return
        with suppress(OSError):  # with no folder to write to, the work still goes on
            folder = Path(tempfile.gettempdir(), f"ingest-turns-{os.getuid()}")
            folder.mkdir(0o700, exist_ok=True)
            self._turn = self._turn or _wait_for_turn(folder)
            if self._turn:
                (folder / _PROGRESS).touch()


_piece: ContextVar[Piece | None] = ContextVar("piece", default=None)


def in_pieces(rows: int, make: Callable[[slice], T]) -> Iterator[T]:
    """Makes all rows at once, or in smaller pieces if their files are large.

    `make` may be broken off and called again, so it must read before it changes anything.
    """
    start, count = 0, rows
    while True:
        count = min(count, rows - start)
        try:
            with Piece(count) as piece:
                made = make(slice(start, start + count))
        except _TooMuch:
            count //= 2
            continue
        yield made
        if (start := start + count) >= rows:
            return
        count *= 2 if piece.stored < PIECE_BYTES // 4 else 1


def will_read(size: int) -> None:
    """Announces a file, or a part of one, that stays in memory until the piece ends."""
    will_fetch(size)
    need(size)
    if piece := _piece.get():
        piece.stored += size


def will_fetch(size: int) -> None:
    """Announces several files at once."""
    piece = _piece.get()
    if piece and piece.rows > 1 and piece.stored + size > PIECE_BYTES:
        raise _TooMuch


class BlockBudget:
    """Ends a block whose rows prove far larger than expected, though not within its first batch."""

    def __init__(self, batch: float = math.inf) -> None:
        self._sure_rows, self.drawn, self.written = batch, 0, 0

    def __enter__(self) -> "BlockBudget":
        self._token = _budget.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _budget.reset(self._token)

    @property
    def is_spent(self) -> bool:
        return self._sure_rows <= 0 and max(self.drawn, self.written) > BLOCK_BYTES

    def admits_row(self) -> bool:
        is_spent, self._sure_rows = self.is_spent, self._sure_rows - 1
        return not is_spent

    def admits_all(self, rows: int, shape: tuple[int, ...]) -> bool:
        """Counts all these rows and returns True, unless one might have to be postponed."""
        size = rows * math.prod(shape)
        if rows > self._sure_rows and max(self.drawn, self.written) + size > BLOCK_BYTES:
            return False
        self._sure_rows, self.drawn = self._sure_rows - rows, self.drawn + size
        return True


_budget: ContextVar[BlockBudget | None] = ContextVar("budget", default=None)


def block_budget() -> BlockBudget:
    """Returns the budget of the block that is being made."""
    return _budget.get() or BlockBudget()


def need(size: int) -> None:
    """Announces the memory that one sample is about to take at its peak, with its file."""
    if size <= LARGE_BYTES:
        return
    if size > (limit := _limit_gb()) * 1e9:
        raise BadSample(
            f"it would take {size / 1e9:.2f} GB of memory, over the limit of {limit:g} GB for one "
            f"sample, which {VARIABLE} sets"
        )
    if piece := _piece.get():
        piece.take_turn()


def _limit_gb() -> float:
    try:
        return float(os.environ.get(VARIABLE) or _USUAL_LIMIT_GB)
    except ValueError:
        raise BadRecipe(f"{VARIABLE} must be a number, not {os.environ[VARIABLE]!r}") from None


def _wait_for_turn(folder: Path) -> filelock.BaseFileLock | None:
    """Waits for a turn, or returns None if all holders seem stuck.

    The kernel frees a dead holder's turn.
    """
    count = max(1, (os.cpu_count() or 1) // _CORES_PER_TURN)
    since = time.time()
    turns = [filelock.FileLock(folder / str(number), blocking=False) for number in range(count)]
    os.close(os.open(progress := folder / _PROGRESS, os.O_CREAT))
    while time.time() < max(since, progress.stat().st_mtime) + _STUCK_SECONDS:
        for turn in turns:
            with suppress(filelock.Timeout):
                turn.acquire()
                return turn
        time.sleep(0.02)
    return None
