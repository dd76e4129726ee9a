"""The only path from an encoded block to a decoded one, on any back end."""

import logging
import os
import threading
import time
from collections.abc import Container
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import pyarrow as pa

from actors import backends
from actors.backends import cpu, starting
from actors.backends.plans import planning
from actors.backends.plans.results import Piece
from actors.block_work import BlockWork
from actors.failures import BackendBroken
from actors.kinds import Settings
from actors.operations import Draw
from actors.process_settings import opencv_without_threads
from actors.schema import Schema

_log = logging.getLogger("ingest")
_per_thread = threading.local()

Kept = dict[str, list[Piece]]


@dataclass(frozen=True)
class Worker:
    """Several threads may call one worker: each gets a back end of its own."""

    schema: Schema
    draw: Draw
    settings: Settings
    backend: str = "cpu"
    device: str = "cpu"
    optional: bool = False
    """Whether another stands in for a back end that cannot start, because nobody asked for it."""
    users_process: int = field(default_factory=os.getpid, compare=False)

    def __call__(self, block: pa.Table) -> pa.Table:
        return self.decode(block, keep_on_device=False)[0]

    def plan(self, encoded: pa.Table, sound_rows: Container[int] = ()) -> pa.Table:
        """The host's share of the work, which a reading task can do ahead of `decode`."""
        if self._is_on_host or planning.is_planned(encoded):
            return encoded
        with self._on_one_core():
            return planning.plan(encoded, self._work(encoded), sound_rows)

    def decode(self, block: pa.Table, keep_on_device: bool) -> tuple[pa.Table, Kept]:
        """Of an encoded or a planned block. What is kept on the device is missing from it."""
        backend = None if self._is_on_host else self._backend()
        with self._on_one_core():
            if backend is None:
                cpu.fill(work := self._work(planning.encoded_of(block)))
                return work.block(), {}
            planned, started = self.plan(block), time.perf_counter()
            results = backend.run(plan := planning.Plan(planned))
        # Rows that the host has made are not worth a second way into a batch.
        keeps = keep_on_device and not plan.has_finished_rows
        seconds, fetch = time.perf_counter() - started, None if keeps else backend.fetch
        return results.complete(plan.host_part(), seconds, fetch), results.pieces if keeps else {}

    @property
    def _is_on_host(self) -> bool:
        return self.backend == "cpu" or self.settings.reduced or not self.schema.lead.dimensions

    def _on_one_core(self) -> AbstractContextManager[None]:
        """A process that only decodes has one core. The user's own keeps its settings."""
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
                return starting.start(name, self.device)
            except BackendBroken as error:
                if not self.optional:
                    raise
                how = f"with {substitute} instead" if substitute else "on the CPU instead"
                _log.warning("decoding %s, which is slower: %s", how, error)
        return None
