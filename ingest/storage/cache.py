"""A folder of byte strings with a size limit, which any number of processes share.

An entry appears by a rename and ends in its checksum, so no kill or power cut yields wrong bytes.
It holds what was read with the user's credentials, so only that user may enter its parent folder.
"""

import errno
import fcntl
import hashlib
import io
import logging
import os
import shutil
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from crc32c import crc32c

_CHECKSUM_BYTES = 4
_PRIVATE = 0o700
# Evicting scans the whole folder, so it makes room for many entries at once.
_KEPT_SHARE = 0.85
# Left free for Ray's logs and the trainer's checkpoints, whichever is less.
_SPARED_BYTES, _SPARED_SHARE = 256 << 20, 0.05
_PAUSE_SECONDS = 60
_log = logging.getLogger("ingest")
_paused: dict[Path, float] = {}
_warned: set[Path] = set()
_warning = threading.Lock()


def key_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:40]


@dataclass(frozen=True)
class Cache:
    folder: Path
    limit: int

    def get(self, key: str) -> memoryview | None:
        if not _is_trusted(self.folder.parent):
            return None
        path = self._path(key)
        try:
            stored = memoryview(path.read_bytes())
            os.utime(path)
        except OSError:
            return None
        data = stored[:-_CHECKSUM_BYTES]
        return data if _checksum(data) == stored[-_CHECKSUM_BYTES:] else None

    def has(self, key: str) -> bool:
        return _is_trusted(self.folder.parent) and os.path.exists(self._path(key))

    def put(self, key: str, data: memoryview) -> None:
        """Stores an entry. A full or read-only disk costs speed, but does not end the run."""
        size = len(data) + _CHECKSUM_BYTES
        if size > self.limit or time.monotonic() < _paused.get(self.folder, 0):
            return
        path = self._path(key)
        partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}")
        try:
            self._create()
            path.parent.mkdir(_PRIVATE, exist_ok=True)
            _check_room(self.folder, size)
            self._reserve(partial, size)
            # Another process may evict it meanwhile, as it would one left by a killed job.
            with suppress(FileNotFoundError):
                with partial.open("r+b") as file:
                    file.writelines([data, _checksum(data)])
                partial.replace(path)
        except OSError as error:
            _paused[self.folder] = time.monotonic() + _PAUSE_SECONDS
            _warn_once(self.folder.parent, error)
            with suppress(OSError):
                partial.unlink()

    @contextmanager
    def alone(self, key: str) -> Iterator[None]:
        """Lets one process at a time make this entry."""
        try:
            self._create()
            lock = _open_private(self.folder / f"{key[:2]}.lock")
        except OSError as error:
            _warn_once(self.folder.parent, error)
            yield
            return
        with lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _create(self) -> None:
        self.folder.parent.mkdir(_PRIVATE, parents=True, exist_ok=True)
        _make_private(self.folder.parent)
        self.folder.mkdir(_PRIVATE, exist_ok=True)

    def _path(self, key: str) -> Path:
        return self.folder / key[:2] / key[2:]

    def _reserve(self, partial: Path, size: int) -> None:
        """Makes room for an entry. It counts first, so a kill can only leave the count too high."""
        with _open_private(self.folder / "usage") as ledger:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            count = ledger.read(8)
            used = int.from_bytes(count)
            if not count or used + size > self.limit:
                used = self._evict(down_to=self.limit * _KEPT_SHARE - size)
            os.pwrite(ledger.fileno(), (used + size).to_bytes(8), 0)
            with _open_private(partial) as file:
                file.truncate(size)

    def _evict(self, down_to: float) -> int:
        """Removes the least recently used entries, and returns the bytes that are left."""
        entries = []
        for path in self.folder.glob("??/*"):
            with suppress(FileNotFoundError):
                found = path.stat()
                entries.append((found.st_mtime_ns, found.st_size, path))
        used = sum(size for _, size, _ in entries)
        for _, size, path in sorted(entries):
            if used <= down_to:
                break
            path.unlink(missing_ok=True)
            used -= size
        return used


def _open_private(path: Path) -> io.FileIO:
    return io.FileIO(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+")


def _make_private(root: Path) -> None:
    """Raises `PermissionError` for another user's folder."""
    if root.stat().st_mode & 0o077:
        root.chmod(_PRIVATE)


@cache
def _is_trusted(root: Path) -> bool:
    """Whether the folder is our own. Another user could put any bytes into theirs."""
    try:
        _make_private(root)
    except OSError as error:
        return not isinstance(error, PermissionError)
    return True


def _checksum(data: memoryview) -> bytes:
    return crc32c(data).to_bytes(_CHECKSUM_BYTES)


def _check_room(folder: Path, size: int) -> None:
    disk = shutil.disk_usage(folder)
    if disk.free - size < min(_SPARED_BYTES, disk.total * _SPARED_SHARE):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _warn_once(root: Path, error: OSError) -> None:
    """Warns from the one process of a node that locks the folder. A lock takes no disk space."""
    with _warning:
        if root in _warned:
            return
        _warned.add(root)
    try:
        folder = os.open(root if root.is_dir() else root.parent, os.O_RDONLY)  # and stays open
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as refusal:
        if isinstance(refusal, BlockingIOError):
            return
    _log.warning(
        "cannot write to the cache in %s, so going on without it: %s", root, error.strerror
    )
