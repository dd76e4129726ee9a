"""A thread that looks after a wait: it says what is being waited for, and ends what is hopeless."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from actors.process import heartbeat
from actors.process.heartbeat import ProgressMark
from ingest.runtime.executor import Executor

WARN_AFTER_SECONDS = 60.0
_TICK_SECONDS = 0.5
_MOST_DEATHS = 3
_log = logging.getLogger("ingest")


@dataclass
class Wait:
    sample: int
    doing: str | None
    """What this process is doing for the block, if no worker has it yet."""
    started: float
    next_look: float
    next_warning: float
    dead: list[ProgressMark] = field(default_factory=list)
    overdue: ProgressMark | None = None

    @property
    def is_hopeless(self) -> bool:
        """Whether to give up. Ray retries without end when its memory monitor kills the worker."""
        return bool(self.overdue) or sum(f.is_block for f in self.dead) >= _MOST_DEATHS


class Watchdog:
    """Watches the waits of one executor, and closes it to end a hopeless one."""

    def __init__(
        self,
        executor: Executor,
        owner: str,
        name_of: Callable[[int], str],
        timeout: float | None,
        report: Callable[[Executor, float], object],
    ) -> None:
        self._executor, self._owner, self._name_of = executor, owner, name_of
        self._timeout = timeout or math.inf
        self._wait: Wait | None = None
        self._deciding = threading.Lock()
        self._closed = threading.Event()
        self._report = report
        threading.Thread(target=self._watch, name="ingest-watch", daemon=True).start()

    @contextmanager
    def waiting(self, sample: int, doing: str | None = None) -> Iterator[Wait]:
        first_look = min(self._timeout, WARN_AFTER_SECONDS / 4)
        self._wait = Wait(sample, doing, time.monotonic(), first_look, WARN_AFTER_SECONDS)
        try:
            yield self._wait
        finally:
            with self._deciding:
                self._wait = None

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            if (wait := self._wait) and self._executor.is_usable:
                if (waited := time.monotonic() - wait.started) > 1:
                    self._report(self._executor, waited)
                if waited >= wait.next_look:
                    self._look(wait)

    def _look(self, wait: Wait) -> None:
        found = heartbeat.in_this_process(self._owner) + self._executor.progress_marks(self._owner)
        waited = time.monotonic() - wait.started
        oldest = _suspect([mark for mark in found if mark.is_alive])
        left = self._timeout - (oldest.seconds if oldest and not oldest.is_block else 0)
        with self._deciding:
            if self._wait is not wait or self._closed.is_set():
                return
            if not wait.doing:
                wait.dead += [
                    f for f in found if not f.is_alive and f.seconds < waited + WARN_AFTER_SECONDS
                ]
                wait.overdue = oldest if left < 0 else None
        if wait.is_hopeless:
            self.close()
            self._executor.close()
            return
        if held := next((f for f in found if f.is_alive and f.remark), None):
            _log.warning("%s (%s)", held.remark, held.process)
        if waited >= wait.next_warning:
            wait.next_warning *= 2
            _log.warning("no data for %.0f s: %s", waited, self._describe(wait, oldest))
        wait.next_look = min(waited + max(min(left, waited), 1), wait.next_warning)

    def _describe(self, wait: Wait, oldest: ProgressMark | None) -> str:
        if oldest is None or (wait.doing and oldest.is_block):
            doing = wait.doing or self._executor.hold_up()
            return f"waiting for the block that starts with {self._name_of(wait.sample)}; {doing}"
        name = self._name_of(oldest.sample)
        if oldest.is_block:
            name = f"the block that starts with {name}"
        return f"{name} has been in {oldest.stage} for {oldest.seconds:.0f} s ({oldest.process})"


def _suspect(living: list[ProgressMark]) -> ProgressMark | None:
    """Returns the mark to blame: the oldest, or a `Map` as old, which may hold the GIL."""
    oldest = max(living, key=lambda f: (not f.is_block, f.seconds), default=None)
    if oldest is None:
        return None
    maps = (f for f in living if f.process == oldest.process and f.stage == heartbeat.MAP)
    return next((f for f in maps if f.seconds > oldest.seconds / 2), oldest)
