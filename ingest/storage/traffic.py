"""Many requests at once: as many as the store bears, and a second try for one that lags."""

import os
import queue
import statistics
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from actors.process.threads import ThreadPool

if TYPE_CHECKING:
    from ingest.storage.curl import Get, Transfers

MOST_REQUESTS = 128
_FEWEST_REQUESTS = 2
_MOST_BYTES = 64 << 20
# A request lags once it has taken this many usual times, or this long if that is more.
_LAG_FACTOR, _LAG_SECONDS = 4, 0.2
_LAG_BYTES = 1 << 20  # a request gets that time again for each such amount
_SECOND_TRIES_SHARE, _MOST_SECOND_TRIES = 0.1, 32
_TICK_SECONDS = 0.05


@dataclass(eq=False, slots=True)
class PendingRead:
    """One request. `send` may run twice at once, and the first to end gives the `answer`."""

    send: Callable[["PendingRead"], Any]
    size: int
    first_try: "Get | None" = None
    """The same request for libcurl, where the store can."""
    answer: Any = None
    """A result or an exception, or None if the request was never sent."""
    sent: float = 0.0
    has_failed: bool = False
    """Whether it is being retried. A second try would then only add to the store's load."""
    is_over: bool = False


_Answer = tuple[PendingRead, Any]
_Answers = queue.SimpleQueue[_Answer]


class Traffic:
    """Paces the requests between this process and one store."""

    def __init__(self) -> None:
        self.has_answered = False
        self.looked: dict[Any, float] = {}
        """For each shard, until when its version is taken on trust."""
        self._curl_works: bool | None = None
        self._lock = threading.Lock()
        self._window = float(MOST_REQUESTS)
        self._narrowed = 0.0
        self._open = self._open_bytes = 0
        self._times = deque([_LAG_SECONDS], maxlen=128)
        self._second_tries = _MOST_SECOND_TRIES / 2

    def slow_down(self, sent: float) -> None:
        """Halves the window after a refusal, unless the request is older than the last halving."""
        with self._lock:
            if sent >= self._narrowed:
                self._window = max(_FEWEST_REQUESTS, self._window / 2)
                self._narrowed = time.monotonic()

    def gather(self, requests: Sequence[PendingRead]) -> None:
        """Sends them in order, and no more after one has ended in an exception."""
        waiting, flying = deque(requests), set[PendingRead]()
        answers: _Answers = queue.SimpleQueue()
        looked, transfers = time.monotonic(), None
        if self._curl_works is not False and any(request.first_try for request in requests):
            from ingest.storage.curl import of_this_thread

            transfers = of_this_thread()
        try:
            while waiting or flying:
                while waiting and self._admit(waiting[0]):
                    flying.add(request := waiting.popleft())
                    if transfers and request.first_try:
                        request.sent = time.monotonic()
                        transfers.start(request.first_try, request)
                    else:
                        _start(request, answers)
                arrivals = [*self._arrivals(transfers, answers)]
                # While answers come in, it may be this process that lags.
                if not arrivals and time.monotonic() - looked > _TICK_SECONDS:
                    looked = time.monotonic()
                    for request in self._lagging(flying):
                        _start(request, answers)
                for request, answer in arrivals:
                    if request in flying:
                        flying.remove(request)
                        request.answer = answer
                        self._release(request)
                        if isinstance(answer, BaseException):
                            waiting.clear()
        finally:
            if transfers:
                transfers.abandon()
            for request in flying:
                self._release(request)

    def _arrivals(self, transfers: "Transfers | None", answers: _Answers) -> Iterator[_Answer]:
        """Waits a moment for answers. A first try that has failed goes to a thread."""
        if not (transfers and transfers.open and answers.empty()):
            with suppress(queue.Empty):
                yield answers.get(timeout=_TICK_SECONDS)
            return
        for request, data in transfers.ended(_TICK_SECONDS / 5):
            self._curl_works = self._curl_works or data is not None
            if data is not None:
                self.has_answered = True
                yield request, data
            elif not request.is_over:
                _start(request, answers)

    def _admit(self, request: PendingRead) -> bool:
        with self._lock:
            if self._open and (
                self._open + 1 > self._window or self._open_bytes + request.size > _MOST_BYTES
            ):
                return False
            self._open += 1
            self._open_bytes += request.size
            return True

    def _release(self, request: PendingRead) -> None:
        request.is_over = True
        with self._lock:
            self._open -= 1
            self._open_bytes -= request.size
            if not request.has_failed:
                self._window = min(MOST_REQUESTS, self._window + 1 / self._window)
                self._times.append(_time_taken(request))
                earned = self._second_tries + _SECOND_TRIES_SHARE
                self._second_tries = min(_MOST_SECOND_TRIES, earned)

    def _lagging(self, flying: set[PendingRead]) -> list[PendingRead]:
        with self._lock:
            lag = max(_LAG_SECONDS, _LAG_FACTOR * statistics.median(self._times))
            late = [one for one in flying if not one.has_failed and _time_taken(one) > lag]
            del late[int(self._second_tries) :]
            self._second_tries -= len(late)
        return late


def _time_taken(request: PendingRead) -> float:
    return (time.monotonic() - request.sent) / (1 + request.size / _LAG_BYTES)


def _start(request: PendingRead, answers: _Answers) -> None:
    def send() -> None:
        try:
            answer = request.send(request)
        except BaseException as error:  # a panic in the client's Rust code is no Exception
            answer = error.with_traceback(None)
        answers.put((request, answer))

    request.sent = time.monotonic()
    _threads().submit(send)


@cache
def _threads() -> ThreadPool:
    """Returns the pool with a thread for each open request.

    An abandoned one does not delay the exit.
    """
    return ThreadPool(sys.maxsize, "ingest-request", exit_seconds=0, initializer=_be_polite)


def _be_polite() -> None:
    """Keeps an arriving answer from interrupting a thread that decodes."""
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@cache
def traffic_to(origin: str) -> Traffic:
    return Traffic()


os.register_at_fork(after_in_child=_threads.cache_clear)
os.register_at_fork(after_in_child=traffic_to.cache_clear)
