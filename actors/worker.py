"""The only path from an encoded block to a decoded one, on any back end."""

import logging
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import pyarrow as pa

from actors.backends import cpu
from actors.backends.batching import Batcher, DeviceRows
from actors.block_work import BlockWork
from actors.failures import BackendBroken
from actors.kinds import Settings
from actors.operations import Draw
from actors.process_settings import ProcessSetting
from actors.schema import Schema

_log = logging.getLogger("ingest")
_per_thread = threading.local()


@ProcessSetting
def _opencv_without_threads() -> Iterator[None]:
    """Its rounding depends on how it divides an image among threads."""
    before = cv2.getNumThreads()
    cv2.setNumThreads(0)
    yield
    cv2.setNumThreads(before)


@dataclass(frozen=True)
class Worker:
    """Several threads may call one worker: each gets a back end of its own."""

    schema: Schema
    draw: Draw
    settings: Settings
    backend: str = "cpu"
    device: str = "cpu"
    optional: bool = False
    """Whether `cpu` stands in for a back end that cannot start, because nobody asked for it."""

    def __call__(self, encoded: pa.Table) -> pa.Table:
        return self.decode(encoded, keep_on_device=False)[0]

    def decode(self, encoded: pa.Table, keep_on_device: bool) -> tuple[pa.Table, DeviceRows]:
        """Images that are kept on the device are missing from the block."""
        with _opencv_without_threads:
            batcher, kept = self._batcher(), []
            work = BlockWork(encoded, self.schema, self.draw, self.settings)
            if batcher is None:
                cpu.fill(work)
            else:
                kept = batcher.fill(work, keep_on_device)
            return work.block(), kept

    def _batcher(self) -> Batcher | None:
        if self.backend == "cpu" or self.settings.reduced:
            return None
        batchers: dict[object, Batcher | None] = vars(_per_thread).setdefault("batchers", {})
        key = self.backend, self.device, self.optional
        if key not in batchers:
            try:
                batchers[key] = Batcher(self.backend, self.device)
            except BackendBroken as error:
                if not self.optional:
                    raise
                _log.warning("decoding on the CPU instead, which is slow here: %s", error)
                batchers[key] = None
        return batchers[key]
