"""The only path from an encoded block to a decoded one, on any back end."""

import logging
import os
import threading
import time
from collections.abc import Container
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import pyarrow as pa

from actors import backends, blocks
from actors.backends import startup
from actors.backends.plans import device_plan
from actors.backends.plans.results import DeviceRows, Results
from actors.blocks.failures import BackendBroken
from actors.kinds import Settings
from actors.kinds.schema import Schema
from actors.operations import Draw
from actors.process.settings import opencv_without_threads
from actors.worker import for_device, on_host, whole_block
from actors.worker.block_work import BlockWork

_log = logging.getLogger("ingest")
_per_thread = threading.local()

Kept = dict[str, list[DeviceRows]]


@dataclass(frozen=True)
class Worker:
    """Decodes blocks. Several threads may call one worker, and each gets its own back end."""

    schema: Schema
    draw: Draw
    settings: Settings
    backend: str = "cpu"
    device: str = "cpu"
    optional: bool = False
    """Whether the back end was chosen automatically, so that another may stand in for it."""
    draw_block: whole_block.DrawBlock | None = None
    """The same draws for all rows at once, if the recipe has them."""
    users_process: int = field(default_factory=os.getpid, compare=False)

    def plan(self, encoded: pa.Table, checked_rows: Container[int] = ()) -> pa.Table:
        """Does the host's share of the work, which a reading task can do ahead of `decode`."""
        if self.backend == "cpu" or device_plan.is_planned(encoded):
            return encoded
        with self._on_one_core():
            return for_device.plan(encoded, self._work(encoded), checked_rows)

    def decode(self, block: pa.Table, keep_on_device: bool = False) -> tuple[pa.Table, Kept]:
        """Decodes an encoded or a planned block. What stays on the device is returned apart."""
        backend = None if self.backend == "cpu" else self._backend()
        with self._on_one_core():
            if backend is None:
                work = self._work(encoded := device_plan.encoded_of(block))
                if not (self.draw_block and whole_block.fill(encoded, work, self.draw_block)):
                    on_host.fill(work)
                return work.block(), {}
            planned = self.plan(block)
            started = time.perf_counter()
            results = Results()
            for name in self.schema.media:
                own = backend.run(device_plan.DevicePlan(planned, name))
                own.failures = {r: self.schema.failure_of(name, f) for r, f in own.failures.items()}
                results.add(own)
        # Rows that the host has made are not worth a second way into a batch.
        keeps = keep_on_device and planned[blocks.ON_HOST].null_count == len(planned)
        seconds = time.perf_counter() - started
        fetch = None if keeps else backend.fetch
        decoded = results.complete(device_plan.host_part(planned), seconds, fetch)
        return decoded, results.pieces if keeps else {}

    def _on_one_core(self) -> AbstractContextManager[None]:
        """Limits OpenCV to one core in a worker. The user's own process keeps its settings."""
        return nullcontext() if os.getpid() == self.users_process else opencv_without_threads

    def _work(self, encoded: pa.Table) -> BlockWork:
        return BlockWork(encoded, self.schema, self.draw, self.settings)

    def _backend(self) -> backends.BatchBackend | None:
        started: dict[object, backends.BatchBackend | None] = vars(_per_thread).setdefault(
            "all", {}
        )
        key = self.backend, self.device, self.optional
        if key not in started:
            started[key] = self._start()
        return started[key]

    def _start(self) -> backends.BatchBackend | None:
        others = backends.installed(on_gpu=self.device != "cpu") if self.optional else []
        names = [*dict.fromkeys([self.backend, *others])]
        for name, substitute in zip(names, [*names[1:], None], strict=True):
            try:
                return startup.start(name, self.device)
            except BackendBroken as error:
                if not self.optional:
                    raise
                how = f"with {substitute} instead" if substitute else "on the CPU instead"
                _log.warning("decoding %s, which is slower: %s", how, error)
        return None
