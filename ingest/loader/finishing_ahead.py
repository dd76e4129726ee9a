"""Finishes the next batch in a thread, while the trainer works on the present one."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from actors.process.threads import ThreadPool
from ingest.order.state import Place
from ingest.pipeline.collate import RawBatch

Finish = Callable[[RawBatch], dict[str, Any]]


class FinishingAhead:
    """Finishes a batch in a thread. That releases the GIL, so the trainer hardly notices."""

    def __init__(self) -> None:
        self._thread = ThreadPool(1, "ingest-finish")
        self._begun: tuple[Place, Finish, Future[dict[str, Any]]] | None = None

    def begin(self, place: Place, finish: Finish, raw: RawBatch) -> None:
        with suppress(RuntimeError):  # closed, or the interpreter is exiting
            self._begun = place, finish, self._thread.submit(finish, raw)

    def take(self, place: Place, finish: Finish, raw: RawBatch) -> dict[str, Any]:
        """Returns the finished batch. Each is handed out once, since the user may change it."""
        begun, self._begun = self._begun, None
        if begun and begun[0] == place and begun[1] is finish and not begun[2].cancel():
            return begun[2].result()
        return finish(raw)

    def close(self) -> None:
        self._begun = None
        self._thread.close()
