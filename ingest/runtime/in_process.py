"""The executor without workers.

It makes each block when it is taken, in the caller's own thread, so that a breakpoint works.
A plan with several threads has them work ahead instead.
"""

from collections.abc import Mapping
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import suppress
from typing import Any

import pyarrow as pa

from actors.blocks.failures import BackendBroken
from actors.process.heartbeat import ProgressMark
from actors.process.threads import ThreadPool
from ingest.errors import ClusterError
from ingest.runtime.capacity import NO_CLUSTER
from ingest.runtime.executor import Planner, stopped_by


class InProcessExecutor:
    is_usable, works_ahead, fetch_seconds = True, False, 0.0

    def __init__(self, planner: Planner) -> None:
        self.plan = planner(NO_CLUSTER)
        self._threads = ThreadPool(self.plan.threads, "ingest-decode")
        self._closed: Future[Any] = Future()

    def submit(self, ticket: pa.Table) -> pa.Table | Future[Any]:
        return self._threads.submit(self._make, ticket) if self.plan.threads > 1 else ticket

    def take(self, handle: pa.Table | Future[Any]) -> Any:
        if not self.plan.threads:
            return self._make(handle)
        made = handle if isinstance(handle, Future) else self._threads.submit(self._make, handle)
        wait([made, self._closed], return_when=FIRST_COMPLETED)
        if not made.done() or made.cancelled():
            raise ClusterError("the loader was closed")
        return made.result()

    def _make(self, table: pa.Table) -> Any:
        try:
            for stage in self.plan.stages:
                table = stage.function(table)
            return self.plan.receive(table)
        except BackendBroken as error:
            raise stopped_by(error) from None

    def cancel(self, handle: pa.Table | Future[Any]) -> None:
        if isinstance(handle, Future):
            handle.cancel()

    def publish(self, stats: Mapping[str, Any], tags: dict[str, str]) -> None:
        """Does nothing, since there is no cluster to show the figures."""

    def progress_marks(self, owner: str) -> list[ProgressMark]:
        return []

    def hold_up(self) -> str:
        return "it is being made in this process"

    def close(self) -> None:
        self._threads.close()
        with suppress(InvalidStateError):  # closed before
            self._closed.set_result(None)
