"""Files wherever they lie: retried, read in concurrent ranges, and cached once they prove sound."""

import io
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from actors.blocks.failures import BadSample, RowFailure, Unreadable
from actors.process import memory
from ingest.errors import SourceError
from ingest.storage.cache import Cache, key_of
from ingest.storage.changes import CHANGED
from ingest.storage.drivers import DiskDriver, Driver, File, FileShrunk, Listing, PeekingDriver
from ingest.storage.retries import RETRY_SECONDS, RetryPolicy
from ingest.storage.spans import PART_BYTES, Span, joined
from ingest.storage.traffic import PendingRead, traffic_to

__all__ = ["File", "Listing", "Span", "Storage", "check_length", "reading"]

T = TypeVar("T")
R = TypeVar("R")
Fetch = Callable[[int, int], memoryview]
"""A function from an offset and a length to exactly those bytes."""

CONCURRENT_REQUESTS = 32
MAX_SAMPLE_BYTES = 1 << 31
GZIP_MAGIC = b"\x1f\x8b\x08"
_FEW_JOINED = 0.75
_LOOK_AGAIN_SECONDS = 60
_UNKNOWN_SIZE = 1 << 20
"""What a file counts for among the open requests until its size is known."""


@dataclass(frozen=True, eq=False)
class Storage:
    """Reads files.

    Its failures are `Unreadable`; use `reading` where they should be a `SourceError`.
    """

    driver: Driver
    scheme: str = ""
    cache: Cache | None = None
    origin: str = ""
    """A name for the server, which tells equal paths on different servers apart."""
    retry_seconds: float = RETRY_SECONDS
    local_copy: Callable[[File], File | None] | None = None
    """Finds a file on this node's disk that has the same bytes."""
    _ready: Mapping[str | Span, Any] | None = field(default=None, repr=False)
    """What `ahead` found: files by path and bytes by span, or the failure instead."""

    @property
    def is_local(self) -> bool:
        return isinstance(self.driver, DiskDriver)

    def uri(self, path: str) -> str:
        return self.scheme + path

    def stat(self, path: str) -> File | None:
        return self._patiently(partial(self.driver.stat, path), path, known=False)

    def is_file(self, path: str) -> bool:
        with suppress(Unreadable):
            return "\0" not in path and self.stat(path) is not None
        return False

    def file(self, path: str) -> File:
        if self._ready and path in self._ready:
            return _or_raise(self._ready[path])
        return self._look_at(path)[0]

    def files(self, paths: Iterable[str]) -> list[File]:
        """Returns the files at these paths, or raises a `SourceError` for the first missing one."""

        def find(path: str) -> File:
            with reading(self.uri(path)):
                return self.file(path)

        return self.map(find, paths)

    def list(self, folder: str, *, recursive: bool = False) -> Listing:
        try:
            return self._patiently(partial(self.driver.list, folder, recursive), folder, False)
        except Unreadable as error:
            raise SourceError(f"cannot list {self.uri(folder)}: {error}") from None

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> Any:
        """Returns a list of results. Remote requests overlap, since each mostly waits."""
        if self.is_local or self._ready is not None:
            return [function(item) for item in items]
        with ThreadPoolExecutor(CONCURRENT_REQUESTS) as threads:
            return [*threads.map(function, items)]

    def ahead(self, spans: Iterable[Span]) -> "Storage":
        """Returns this storage with the spans fetched all at once.

        A file whose size is not known yet is fetched whole. A failure is raised when its span is
        asked for.
        """
        if self.is_local:
            return self
        ready: dict[str | Span, Any] = {}
        wanted = [
            span
            for span in self._sized([*dict.fromkeys(spans)], ready)
            if 0 < span.length <= MAX_SAMPLE_BYTES and span.end <= span.file.size
            if span not in ready and not self._is_near(span)
        ]
        memory.will_fetch(sum(span.length for span in wanted))
        wanted = [span for span in wanted if span.length <= memory.PIECE_BYTES]  # may be refused
        if not isinstance(self.driver, PeekingDriver):
            changed = self._changed({span.file for span in wanted if span.length < span.file.size})
            ready |= {span: Unreadable(CHANGED) for span in wanted if span.file in changed}
            wanted = [span for span in wanted if span.file not in changed]
        if len(covers := joined(wanted)) > _FEW_JOINED * len(wanted):
            # Apart, they arrive end to end in the order given, and need no copy.
            covers = [(span, [number]) for number, span in enumerate(wanted)]
        fetched = self._fetch_all([cover for cover, _ in covers])
        for (cover, members), data in zip(covers, fetched, strict=True):
            for span in (wanted[number] for number in members if data is not None):
                start = span.offset - cover.offset
                failed = isinstance(data, BaseException)
                ready[span] = data if failed else data[start : start + span.length]
        return replace(self, _ready=ready)

    def load(self, file: File, parse: Callable[[Fetch], T]) -> T:
        """Parses a part of a file.

        What `parse` fetches enters the cache only if it then returns.
        """
        with suppress(BadSample):  # the damage may have happened on the way
            return self._load(file, parse, self.cache)
        return replace(self, _ready=None, local_copy=None)._load(file, parse, None)

    def load_whole(self, file: File, parse: Callable[[memoryview], T]) -> T:
        return self.load(file, lambda fetch: parse(fetch(0, file.size)))

    def fetch(self, file: File, offset: int, length: int) -> memoryview:
        """Reads bytes without the cache."""
        if offset + length > file.size:
            raise BadSample(f"it is cut short: it ends at byte {file.size:,}")
        span = Span(file, offset, length)
        if self._ready and span in self._ready:
            return _or_raise(self._ready[span])
        if copied := self.copied(span):
            return copied
        if not length or (self.is_local and length <= PART_BYTES):
            return self._read(span, None)
        return _or_raise(self._fetch_all([span])[0])

    def head(self, file: File, length: int) -> bytes:
        """Returns up to `length` of a file's first bytes, or raises a `SourceError`."""
        with reading(self.uri(file.path)):
            return bytes(self.fetch(file, 0, min(file.size, length)))

    def copied(self, span: Span) -> memoryview | None:
        """Reads from the file's local copy, if it has one."""
        if self.local_copy and (copy := self.local_copy(span.file)):
            with suppress(Unreadable):  # its owner may have evicted it
                return Storage(DiskDriver(), retry_seconds=0).fetch(copy, span.offset, span.length)
        return None

    def send(self, path: str, request: Callable[[], T]) -> T:
        """Sends a request of the caller's own, such as a write. It is retried as a read is."""
        return self._patiently(request, path, known=False)

    def stream(self, file: File) -> io.BufferedReader:
        """Opens a file for skipping from header to header, without the cache."""
        raw = RangeFile(lambda offset, length: self.fetch(file, offset, length), file.size)
        return io.BufferedReader(raw, io.DEFAULT_BUFFER_SIZE if self.is_local else PART_BYTES)

    def _load(self, file: File, parse: Callable[[Fetch], T], cached: Cache | None) -> T:
        if self.cache is None:
            return parse(partial(self.fetch, file))
        fresh: dict[str, memoryview] = {}

        def fetch(offset: int, length: int) -> memoryview:
            if self.local_copy and self.local_copy(file):
                return self.fetch(file, offset, length)
            key = key_of(self.origin, file, offset, length)
            if cached is None or (data := cached.get(key)) is None:
                data = fresh[key] = self.fetch(file, offset, length)
            return data

        result = parse(fetch)
        for key, data in fresh.items():
            self.cache.put(key, data)
        return result

    def _changed(self, shards: set[File]) -> set[File]:
        """Returns those of the files that have changed.

        A filesystem's bytes come without a version, so it is asked now and then.
        """
        now, looked = time.monotonic(), traffic_to(self.origin).looked
        due = [file for file in shards if now >= looked.get(file, now)]
        looks = [PendingRead(partial(self._look_at, file.path, None), 0) for file in due]
        traffic_to(self.origin).gather(looks)
        found = {f: r.answer[0] for f, r in zip(due, looks, strict=True) if type(r.answer) is tuple}
        looked |= {file: now + _LOOK_AGAIN_SECONDS for file in found if found[file] == file}
        return {file for file in found if found[file] != file}

    def _is_near(self, span: Span) -> bool:
        if self.local_copy and self.local_copy(span.file):
            return True
        return self.cache is not None and self.cache.has(key_of(self.origin, *span))

    def _sized(self, spans: Sequence[Span], ready: dict[str | Span, Any]) -> Iterator[Span]:
        # The cache can only be asked about a file whose version is known, so its content waits.
        peeks = self.cache is None and isinstance(self.driver, PeekingDriver)
        total, lock = 0, threading.Lock()

        def keeps(size: int) -> bool:
            nonlocal total
            with lock:
                total += size
                return size <= PART_BYTES and total <= memory.PIECE_BYTES

        expected = _UNKNOWN_SIZE if peeks else 0
        looks = {
            path: PendingRead(partial(self._look_at, path, keeps if peeks else None), expected)
            for path in (span.file.path for span in spans if span.file.size < 0)
        }
        traffic_to(self.origin).gather([*looks.values()])
        for span in spans:
            if span.file.size >= 0:
                yield span
            elif isinstance(answer := looks[span.file.path].answer, tuple):
                file, content = answer
                ready[file.path], whole = file, Span(file, 0, file.size)
                if content is not None:
                    ready[whole] = memoryview(content).cast("B")
                yield whole
            elif answer is not None:
                ready[span.file.path] = answer

    def _look_at(
        self,
        path: str,
        keeps: Callable[[int], bool] | None = None,
        request: PendingRead | None = None,
    ) -> tuple[File, Any]:
        def attempt() -> tuple[File, Any]:
            driver: Any = self.driver
            file, content = driver.peek(path, keeps) if keeps else (driver.stat(path), None)
            if file is None:
                raise Unreadable("it is a folder")
            return file, content

        return self._patiently(attempt, path, request=request)

    def _fetch_all(self, spans: Sequence[Span]) -> Sequence[Any]:
        """Returns each span's bytes or its failure, or None after an earlier span's failure."""
        plans = [self._requests_for(span) for span in spans]
        small = [n for n, span in enumerate(spans) if span.length <= PART_BYTES]
        if len(small) > 1 and (describe := getattr(self.driver, "plain_gets", None)):
            for number, get in zip(small, describe([spans[n] for n in small]), strict=True):
                plans[number][0].first_try = get
        traffic_to(self.origin).gather([request for plan in plans for request in plan])
        return [
            next((r.answer for r in plan if not isinstance(r.answer, memoryview)), plan[0].answer)
            for plan in plans
        ]

    def _requests_for(self, span: Span) -> Sequence[PendingRead]:
        """Splits a span into requests.

        Each is answered with the whole buffer, once its own part is in it.
        """
        if span.length <= PART_BYTES:
            return [PendingRead(partial(self._read, span), span.length)]
        whole = memoryview(bytearray(span.length))

        def read_part(start: int, request: PendingRead) -> memoryview:
            part = Span(span.file, span.offset + start, request.size)
            whole[start : start + part.length] = self._read(part, request)
            return whole

        return [
            PendingRead(partial(read_part, start), min(PART_BYTES, span.length - start))
            for start in range(0, span.length, PART_BYTES)
        ]

    def _read(self, span: Span, request: PendingRead | None) -> memoryview:
        file, offset, length = span

        def attempt() -> memoryview:
            data = memoryview(self.driver.read(file, offset, length) if length else b"").cast("B")
            if len(data) != length:
                raise FileShrunk(
                    f"it ends at byte {offset + len(data):,}, but had {file.size:,} before"
                )
            return data

        return self._patiently(attempt, file.path, request=request)

    def _patiently(
        self,
        attempt: Callable[[], T],
        path: str,
        known: bool = True,
        request: PendingRead | None = None,
    ) -> T:
        traffic = None if self.is_local else traffic_to(self.origin)
        sent = time.monotonic()
        try:
            result = attempt()  # tenacity costs more than reading a small file
        except Exception as error:
            store = self.uri(path.partition("/")[0]) or "the storage"
            retry_policy = RetryPolicy(store, self.retry_seconds, traffic, known, request, sent)
            result = retry_policy.retry(error, attempt)
        if traffic:
            traffic.has_answered = True
        return result


def _or_raise(answer: T | BaseException) -> T:
    if isinstance(answer, RowFailure):
        # A copy, since the traceback would tie the stored one and the block into a cycle.
        raise type(answer)(*answer.args)
    if isinstance(answer, BaseException):
        raise answer
    return answer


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
    """Turns a failure into a `SourceError`, for work on a whole file rather than one sample."""
    try:
        yield
    except RowFailure as failure:
        lead = "cannot read " if isinstance(failure, Unreadable) else ""
        raise SourceError(f"{lead}{name}: {failure}") from None
