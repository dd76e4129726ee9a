"""Makes each block when it is taken, in the caller's own thread, so that a breakpoint works."""

from collections.abc import Mapping
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import suppress
from typing import Any

import pyarrow as pa

from actors.failures import BackendBroken
from actors.trails import Footprint
from ingest.errors import ClusterError
from ingest.runtime.capacity import NO_CLUSTER
from ingest.runtime.executor import Planner
from ingest.runtime.threads import Threads


class Executor:
    is_usable, works_ahead, fetch_seconds = True, False, 0.0

    def __init__(self, planner: Planner) -> None:
        self.plan = planner(NO_CLUSTER)
        self._thread = Threads(1, "ingest-decode")
        self._closed: Future[Any] = Future()

    def submit(self, ticket: pa.Table) -> pa.Table:
        return ticket

    def take(self, order: pa.Table) -> Any:
        if not self.plan.threads:
            return self._make(order)
        made = self._thread.submit(self._make, order)
        wait([made, self._closed], return_when=FIRST_COMPLETED)
        if not made.done():
            raise ClusterError("the loader was closed")
        return made.result()

    def _make(self, order: pa.Table) -> Any:
        try:
            for stage in self.plan.stages:
                order = stage.function(order)
            return self.plan.receive(order)
        except BackendBroken as error:
            raise ClusterError(f"decoding stopped: {error}. {error.remedy}") from None

    def cancel(self, order: pa.Table) -> None:
        """Nothing was started."""

    def publish(self, stats: Mapping[str, Any], tags: dict[str, str]) -> None:
        """There is no cluster to show them."""

    def footprints(self, owner: str) -> list[Footprint]:
        return []

    def hold_up(self) -> str:
        return "it is being made in this process"

    def close(self) -> None:
        self._thread.close()
        with suppress(InvalidStateError):  # closed before
            self._closed.set_result(None)
