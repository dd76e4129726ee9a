"""Which failures are tried again, for how long, and what the user hears meanwhile."""

import logging
import os
import random
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import tenacity

from actors.blocks.failures import RowFailure, Unreadable
from actors.process import heartbeat
from ingest.storage.drivers import FileShrunk, PermanentError, ServerBusy
from ingest.storage.traffic import PendingRead, Traffic

T = TypeVar("T")

RETRY_SECONDS = 300
_BRIEF_TRIES, _BRIEF_SECONDS = 11, 120
_MOMENTARY_TRIES = 6
_FIRST_WORD_SECONDS, _NEXT_WORD_SECONDS = 2, 30
_GROWING_PAUSES = tenacity.wait_exponential(multiplier=0.05, max=8)
_SHORT_PAUSES = tenacity.wait_exponential(multiplier=0.05)
# pyarrow and fsspec give the store's answer only as text.
_REFUSED = re.compile("ACCESS_DENIED|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT|PERMISSION_DENIED")
_BUSY = re.compile(
    r"slow.?down|unavailable|internal.?failure|throttl|too many requests|request rate"
    r"|status:? (429|5\d\d)\b",
    re.IGNORECASE,
)
_log = logging.getLogger("ingest")
_said: dict[str, float] = {}


@dataclass
class RetryPolicy:
    """Decides on retries for one request, whose first try has just failed."""

    store: str
    seconds: float
    traffic: Traffic | None
    """The store's pacing, or None for a disk."""
    known: bool
    """Whether the file was there before.

    It may then be missing for a moment, as on a network mount.
    """
    request: PendingRead | None
    sent: float
    _started: float = field(default_factory=lambda: time.monotonic())

    def retry(self, failure: Exception, attempt: Callable[[], T]) -> T:
        failures = [failure]

        def again() -> T:
            if failures:
                raise failures.pop()
            self.sent = time.monotonic()
            return attempt()

        try:
            return tenacity.Retrying(stop=self._gives_up, wait=self._pause, reraise=True)(again)
        except RowFailure:
            raise
        except FileNotFoundError:
            raise Unreadable(f"No such file or directory on {os.uname().nodename}") from None
        except Exception as error:  # each fsspec filesystem has errors of its own
            waited = time.monotonic() - self._started
            after = (
                f", for {waited:.0f} s (retry_seconds=)" if waited >= max(1, self.seconds) else ""
            )
            raise Unreadable(_reason(error) + after) from None

    def _gives_up(self, state: tenacity.RetryCallState) -> bool:
        error, tries = _error(state), state.attempt_number
        waited = max(time.monotonic() - self._started, state.idle_for)
        if self.request:
            self.request.has_failed = True
        if isinstance(error, FileNotFoundError):
            return not self.known or tries >= _MOMENTARY_TRIES
        if isinstance(error, PermissionError) and self.traffic:  # credentials may just have expired
            return tries >= (_MOMENTARY_TRIES if self.known else 2)
        if _is_final(error) or (self.request and self.request.is_over) or waited >= self.seconds:
            return True
        is_busy = isinstance(error, ServerBusy) or bool(_BUSY.search(str(error)))
        if self.traffic and is_busy:
            self.traffic.slow_down(self.sent)
        # A store that has never answered is more likely misspelt than down.
        is_outage = self.traffic and (is_busy or self.known or self.traffic.has_answered)
        if not is_outage or isinstance(error, FileShrunk):
            return tries >= _BRIEF_TRIES or waited >= _BRIEF_SECONDS
        self._say(error, waited)
        return False

    def _pause(self, state: tenacity.RetryCallState) -> float:
        if isinstance(error := _error(state), FileNotFoundError | PermissionError):
            return _SHORT_PAUSES(state)
        asked = error.seconds if isinstance(error, ServerBusy) else 0
        left = max(0, self.seconds - state.idle_for)
        # Not from Python's global generator, which is the user's.
        return min(asked, left) + random.SystemRandom().uniform(0, _GROWING_PAUSES(state))

    def _say(self, error: BaseException, waited: float) -> None:
        now, left = time.monotonic(), self.seconds - waited
        text = f"waiting for {self.store}: {_reason(error)}. Retrying for another {left:.0f} s"
        heartbeat.remark(text)
        expected = waited + (error.seconds if isinstance(error, ServerBusy) else 0)
        if expected > _FIRST_WORD_SECONDS and now >= _said.get(self.store, now):
            _said[self.store] = now + _NEXT_WORD_SECONDS
            _log.warning("%s", text)


def _error(state: tenacity.RetryCallState) -> BaseException:
    error = state.outcome and state.outcome.exception()
    assert error
    return error


def _is_final(error: BaseException) -> bool:
    final = (
        PermanentError,
        RowFailure,
        NotADirectoryError,
        IsADirectoryError,
        PermissionError,
        MemoryError,
    )
    is_final = isinstance(error, final) or _REFUSED.search(str(error))
    return bool(is_final) or not isinstance(error, Exception)


def _reason(error: BaseException) -> str:
    return getattr(error, "strerror", None) or str(error)
