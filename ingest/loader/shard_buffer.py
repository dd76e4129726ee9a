"""The chunks that a rank holds: those in use, and the next ones, fetched ahead."""

import logging
import shutil
import tempfile
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from actors.process.threads import ThreadPool
from ingest.loader.spill import LoadedChunk, spill
from ingest.sources.catalog import Chunk

RESIDENT_BYTES = 192 << 20
"""Chunks beyond this size go to temporary files, where that is allowed."""
LEAST_SPILLED_BYTES = 128 << 10  # a process may map only some 65,000 files
_SPARED_BYTES = 1 << 30
_CONCURRENT_LOADS, _LOADING_BYTES = 8, 128 << 20
_log = logging.getLogger("ingest")


class ShardBuffer:
    def __init__(self, limit: int, *, keep_all: bool, spills: bool) -> None:
        self.limit, self._keep_all, self._spills = limit, keep_all, spills
        self._held: dict[Chunk, Future[LoadedChunk]] = {}
        self._resident: set[Chunk] = set()
        self._wanted: list[Chunk] = []
        self._loading: list[Chunk] = []
        self._lock = threading.RLock()
        self._threads = ThreadPool(_CONCURRENT_LOADS, "ingest-chunks")

    @property
    def held(self) -> list[Chunk]:
        with self._lock:
            return [*self._held]

    def foresee(self, now: Sequence[Chunk], later: Iterable[Chunk]) -> None:
        """Keeps and fetches the chunks `now`, and as many of `later` as fit. It frees the rest."""
        wanted = dict.fromkeys(now)
        room = self.limit - sum(chunk.size for chunk in wanted)
        for chunk in later:
            if chunk not in wanted:
                if (room := room - chunk.size) < 0:
                    break
                wanted[chunk] = None
        with self._lock:
            self._wanted = list(wanted)
            if not self._keep_all:
                self._held = {c: load for c, load in self._held.items() if c in wanted}
                self._resident.intersection_update(wanted)
            self._fetch_more()

    def get(self, chunk: Chunk) -> Any:
        with self._lock:
            load = self._held.get(chunk) or self._start(chunk)
        return load.result().value

    def release_pages(self, used: Iterable[Chunk]) -> None:
        for chunk in used:
            if (load := self._held.get(chunk)) and load.done():
                load.result().release_pages()

    def close(self) -> None:
        with self._lock:
            self._wanted, self._held = [], {}
        self._threads.close()

    def _fetch_more(self) -> None:
        """Starts further loads.

        None is queued, so that neither a seek nor the program's end waits.
        """
        with suppress(RuntimeError):  # closed, or the interpreter is exiting
            for chunk in self._wanted:
                if chunk not in self._held:
                    if self._is_busy():
                        return
                    self._start(chunk)

    def _is_busy(self) -> bool:
        if self._spills and sum(chunk.size for chunk in self._loading) >= _LOADING_BYTES:
            return True
        return len(self._loading) >= _CONCURRENT_LOADS

    def _start(self, chunk: Chunk) -> Future[LoadedChunk]:
        spills = (
            self._spills
            and chunk.size >= LEAST_SPILLED_BYTES
            and chunk.size + sum(other.size for other in self._resident) > RESIDENT_BYTES
        )
        if not spills:
            self._resident.add(chunk)
        load = self._held[chunk] = self._threads.submit(self._load, chunk, spills)
        self._loading.append(chunk)
        load.add_done_callback(partial(self._finished, chunk))
        return load

    def _load(self, chunk: Chunk, spills: bool) -> LoadedChunk:
        value = chunk.load()
        if spills:
            try:
                if shutil.disk_usage(tempfile.gettempdir()).free < chunk.size + _SPARED_BYTES:
                    raise OSError(f"{tempfile.gettempdir()} is nearly full")
                return spill(value)
            except OSError as error:
                self._stop_spilling(error)
        return LoadedChunk(value)

    def _stop_spilling(self, error: OSError) -> None:
        with self._lock:
            did_spill, self._spills = self._spills, False
        if did_spill:
            _log.warning(
                "shards cannot be held in temporary files (%s), so they take up to %.1f GB of "
                "memory. Set TMPDIR to a disk with room, or lower shuffle_memory=",
                error,
                self.limit / 1e9,
            )

    def _finished(self, chunk: Chunk, load: Future[LoadedChunk]) -> None:
        with self._lock:
            self._loading.remove(chunk)
            self._fetch_more()
