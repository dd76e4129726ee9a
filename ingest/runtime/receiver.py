"""Runs a plan's `receive` on finished blocks, in threads and ahead of time."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from itertools import islice
from typing import Any, Generic, TypeVar

import pyarrow as pa

from actors.process.threads import EXIT_SECONDS, PATIENT_EXIT_SECONDS, ThreadPool
from ingest.runtime.executor import Plan

T = TypeVar("T")


class Receiver(Generic[T]):
    """Receives only the next few blocks, since each may take a GPU's memory.

    For a plan without threads, it does nothing.
    """

    def __init__(self, plan: Plan, fetch: Callable[[T], pa.Table]) -> None:
        self._plan, self._fetch = plan, fetch
        self._received: dict[Future[T], Future[Any] | None] = {}
        """For each open ticket, its block as threads receive it, once they have begun to."""
        self._lock = threading.RLock()
        patience = PATIENT_EXIT_SECONDS if plan.receives_ahead else EXIT_SECONDS
        self._threads = ThreadPool(plan.threads or 1, "ingest-decode", exit_seconds=patience)

    def expect(self, sent: Future[T]) -> None:
        if self._plan.threads:
            with self._lock:
                self._received[sent] = None
                self._receive_ahead()

    def take(self, sent: Future[T]) -> Future[Any] | None:
        """Returns the block as a thread receives it, or None if the caller must do that."""
        if not self._plan.threads:
            return None
        with self._lock:
            received = self._received.pop(sent, None) or self._receive(sent)
            self._receive_ahead()
        return received

    def forget(self, sent: Future[T]) -> None:
        with self._lock:
            self._received.pop(sent, None)

    def close(self) -> None:
        self._threads.close()
        self._received = {}

    def _receive_ahead(self) -> None:
        ahead = self._plan.threads + 1 if self._plan.receives_ahead else 0
        for sent, received in [*islice(self._received.items(), ahead)]:
            self._received[sent] = received or self._receive(sent)

    def _receive(self, sent: Future[T]) -> Future[Any]:
        """Has a thread fetch and receive the block as soon as it is made."""
        received: Future[Any] = Future()
        fetch, receive, threads = self._fetch, self._plan.receive, self._threads

        def finish(done: Future[T]) -> None:
            try:
                received.set_result(receive(fetch(done.result())))
            except Exception as error:
                received.set_exception(error)

        def start(done: Future[T]) -> None:
            with suppress(RuntimeError):  # the interpreter is exiting
                threads.submit(finish, done)

        sent.add_done_callback(start)
        return received
