"""Makes each block when it is taken, in the caller's own thread, so that a breakpoint works."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from actors.failures import BackendBroken
from ingest.errors import ClusterError
from ingest.runtime.capacity import NO_CLUSTER
from ingest.runtime.executor import Planner


class Executor:
    is_usable, works_ahead, fetch_seconds = True, False, 0.0

    def __init__(self, planner: Planner) -> None:
        self.plan = planner(NO_CLUSTER)

    def submit(self, ticket: pa.Table) -> pa.Table:
        return ticket

    def take(self, order: pa.Table) -> Any:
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

    def close(self) -> None:
        """Nothing is held."""
