"""Files wherever they lie: retried, read in concurrent ranges, and cached once they prove sound."""

import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import tenacity

from actors.failures import BadSample, RowFailure, Unreadable
from ingest.errors import SourceError
from ingest.storage.cache import Cache, key_of
from ingest.storage.drivers import Disk, Driver, File, Listing

__all__ = ["File", "Listing", "Storage", "check_length", "reading"]

T = TypeVar("T")
R = TypeVar("R")
Fetch = Callable[[int, int], memoryview]
"""From an offset and a length to exactly those bytes."""

CONCURRENT_REQUESTS = 32
MAX_SAMPLE_BYTES = 1 << 31
GZIP_MAGIC = b"\x1f\x8b\x08"
_PART_BYTES = 8 << 20
_CONCURRENT_PARTS = 4
_REFUSED = re.compile("ACCESS_DENIED|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT|PERMISSION_DENIED")


@dataclass(frozen=True, eq=False)
class Storage:
    """Failures are `Unreadable`; use `reading` where they should be a `SourceError`."""

    driver: Driver
    scheme: str = ""
    cache: Cache | None = None
    origin: str = ""
    """Tells equal paths on different servers apart."""

    @property
    def is_local(self) -> bool:
        return isinstance(self.driver, Disk)

    def uri(self, path: str) -> str:
        return self.scheme + path

    def stat(self, path: str) -> File | None:
        """None for a folder."""
        return self._patiently(self.driver.stat, path, known=False)

    def file(self, path: str) -> File:
        if (file := self._patiently(self.driver.stat, path)) is None:
            raise Unreadable("it is a folder")
        return file

    def files(self, paths: Iterable[str]) -> list[File]:
        """Raises a `SourceError` for the first that is missing."""

        def find(path: str) -> File:
            with reading(self.uri(path)):
                return self.file(path)

        return self.map(find, paths)

    def list(self, folder: str, *, recursive: bool = False) -> Listing:
        try:
            return self._patiently(self.driver.list, folder, recursive, known=False)
        except Unreadable as error:
            raise SourceError(f"cannot list {self.uri(folder)}: {error}") from None

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> Any:
        """A list of results. Remote requests overlap, since each mostly waits."""
        if self.is_local:
            return [function(item) for item in items]
        with ThreadPoolExecutor(CONCURRENT_REQUESTS) as threads:
            return [*threads.map(function, items)]

    def load(self, file: File, parse: Callable[[Fetch], T]) -> T:
        """What `parse` fetches enters the cache only if it then returns."""
        with suppress(BadSample):  # the damage may have happened on the way
            return self._load(file, parse, self.cache)
        return self._load(file, parse, None)

    def load_whole(self, file: File, parse: Callable[[memoryview], T]) -> T:
        return self.load(file, lambda fetch: parse(fetch(0, file.size)))

    def fetch(self, file: File, offset: int, length: int) -> memoryview:
        """Past the cache."""
        if offset + length > file.size:
            raise BadSample(f"it is cut short: it ends at byte {file.size:,}")
        if length <= _PART_BYTES:
            return self._patiently(self._read, file, offset, length)
        whole = memoryview(bytearray(length))

        def read_part(start: int) -> None:
            part = whole[start : start + _PART_BYTES]
            part[:] = self._patiently(self._read, file, offset + start, len(part))

        with ThreadPoolExecutor(_CONCURRENT_PARTS) as threads:
            [*threads.map(read_part, range(0, length, _PART_BYTES))]
        return whole

    def stream(self, file: File) -> io.BufferedReader:
        """For skipping from header to header, past the cache."""
        raw = RangeFile(lambda offset, length: self.fetch(file, offset, length), file.size)
        return io.BufferedReader(raw, io.DEFAULT_BUFFER_SIZE if self.is_local else _PART_BYTES)

    def _load(self, file: File, parse: Callable[[Fetch], T], cached: Cache | None) -> T:
        fresh: dict[str, memoryview] = {}

        def fetch(offset: int, length: int) -> memoryview:
            if self.cache is None:
                return self.fetch(file, offset, length)
            key = key_of(self.origin, file, offset, length)
            if cached is None or (data := cached.get(key)) is None:
                data = fresh[key] = self.fetch(file, offset, length)
            return data

        result = parse(fetch)
        for key, data in fresh.items():
            assert self.cache is not None
            self.cache.put(key, data)
        return result

    def _read(self, file: File, offset: int, length: int) -> memoryview:
        data = memoryview(self.driver.read(file, offset, length) if length else b"").cast("B")
        if len(data) != length:
            raise OSError(f"it ends at byte {offset + len(data):,}, but had {file.size:,} before")
        return data

    def _patiently(self, attempt: Callable[..., T], *arguments: Any, known: bool = True) -> T:
        """A file that is `known` to exist may go missing for a moment, as on a network mount."""
        try:
            try:
                return attempt(*arguments)  # tenacity costs more than reading a small file
            except Exception as error:
                missing = known and isinstance(error, FileNotFoundError)
                if not (missing or _may_pass(error)):
                    raise
            return (_AWAIT_FILE if missing else _RETRY)(attempt, *arguments)
        except FileNotFoundError:
            raise Unreadable(f"No such file or directory on {os.uname().nodename}") from None
        except Exception as error:  # each fsspec filesystem has errors of its own
            raise Unreadable(getattr(error, "strerror", None) or str(error)) from None


def _may_pass(error: BaseException) -> bool:
    final = (FileNotFoundError, NotADirectoryError, PermissionError, MemoryError, Unreadable)
    is_final = isinstance(error, final) or _REFUSED.search(str(error))
    return isinstance(error, Exception) and not is_final


_RETRY = tenacity.Retrying(
    retry=tenacity.retry_if_exception(_may_pass),
    stop=tenacity.stop_after_attempt(10) | tenacity.stop_after_delay(120),
    wait=tenacity.wait_random_exponential(multiplier=0.05, max=8),
    reraise=True,
)
_AWAIT_FILE = _RETRY.copy(
    retry=tenacity.retry_if_exception_type(OSError),
    stop=tenacity.stop_after_attempt(5),
    wait=tenacity.wait_exponential(multiplier=0.1),
)


class RangeFile(io.RawIOBase):
    def __init__(self, fetch: Fetch, size: int) -> None:
        self._fetch, self._size, self._at = fetch, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int = -1) -> Any:
        left = max(0, self._size - self._at)
        size = left if size < 0 else min(size, left)
        data = self._fetch(self._at, size) if size else b""
        self._at += size
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def check_length(size: int) -> None:
    if size > MAX_SAMPLE_BYTES:
        raise BadSample(f"its {size:,} bytes are over the limit of 2 GiB")


@contextmanager
def reading(name: str) -> Iterator[None]:
    """For work on a whole file, where a failure is not one sample's."""
    try:
        yield
    except RowFailure as failure:
        lead = "cannot read " if isinstance(failure, Unreadable) else ""
        raise SourceError(f"{lead}{name}: {failure}") from None
