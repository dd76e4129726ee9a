"""The chunks that a rank holds in memory: those in use, and the next ones, fetched ahead."""

import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from ingest.runtime.threads import Threads
from ingest.sources.catalog import Chunk

_CONCURRENT_LOADS = 8


class Windows:
    def __init__(self, limit: int, *, keep_all: bool) -> None:
        self._limit, self._keep_all = limit, keep_all
        self._held: dict[Chunk, Future[Any]] = {}
        self._wanted: list[Chunk] = []
        self._loading = 0
        self._lock = threading.RLock()
        self._threads = Threads(_CONCURRENT_LOADS, "ingest-chunks")

    def foresee(self, now: Sequence[Chunk], later: Iterable[Chunk]) -> None:
        """Keeps and fetches `now`, and as many of `later` as fit; lets go of all others."""
        wanted = dict.fromkeys(now)
        room = self._limit - sum(chunk.size for chunk in wanted)
        for chunk in later:
            if chunk not in wanted:
                if (room := room - chunk.size) < 0:
                    break
                wanted[chunk] = None
        with self._lock:
            self._wanted = list(wanted)
            if not self._keep_all:
                self._held = {c: load for c, load in self._held.items() if c in wanted}
            self._fetch_more()

    def get(self, chunk: Chunk) -> Any:
        with self._lock:
            load = self._held.get(chunk) or self._start(chunk)
        return load.result()

    def close(self) -> None:
        with self._lock:
            self._wanted, self._held = [], {}
        self._threads.close()

    def _fetch_more(self) -> None:
        """Nothing is queued, so that neither a seek nor the program's end waits for a queue."""
        with suppress(RuntimeError):  # closed, or the interpreter is exiting
            for chunk in self._wanted:
                if self._loading < _CONCURRENT_LOADS and chunk not in self._held:
                    self._start(chunk)

    def _start(self, chunk: Chunk) -> Future[Any]:
        load = self._held[chunk] = self._threads.submit(chunk.load)
        self._loading += 1
        load.add_done_callback(self._finished)
        return load

    def _finished(self, load: Future[Any]) -> None:
        with self._lock:
            self._loading -= 1
            self._fetch_more()
