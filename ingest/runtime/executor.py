"""What an executor is: it turns tickets into blocks, by a plan that fits where it runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import pyarrow as pa

from actors.trails import Footprint
from ingest.errors import ClusterError
from ingest.runtime.capacity import Capacity

CALLS_PER_ACTOR = 2
"""While one thread works in Python, the other's batch keeps the GPU busy."""
RETRIES = 1
"""By Ray itself, which covers a lost worker or node. After that, the `Guard` looks for a cause."""


class WorkerDied(ClusterError):
    """While it made this block or another. The executor may be of no further use."""


@dataclass(frozen=True)
class Stage:
    name: str
    function: Callable[[pa.Table], pa.Table]
    cpus: float = 0
    tasks: int | None = None
    """The most that may be submitted at once."""
    avoid: tuple[str, ...] = ()
    """Node ids."""
    gpus: float = 0
    actors: tuple[int, int] | None = None
    """The least and most, if the stage is an actor pool."""
    memory: int = 0
    """Bytes for each task."""
    home: str | None = None
    """The node to run on while it has room."""


@dataclass(frozen=True)
class Plan:
    stages: tuple[Stage, ...]
    open_tickets: int
    open_bytes: float = float("inf")
    receive: Callable[[pa.Table], Any] = pa.table
    """Runs in the rank's process, on the last stage's block."""
    threads: int = 0
    """That run `receive` ahead of time, if it is slow."""
    receives_ahead: bool = True
    """False if `receive` calls the user's code, and so may run only while the trainer waits.

    That code borrows the global random generators, which all threads of a process share.
    """


Planner = Callable[[Capacity], Plan]


class Executor(Protocol):
    """It does only what was submitted, so the caller's open tickets bound the memory."""

    plan: Plan
    works_ahead: bool
    fetch_seconds: float
    """Spent waiting for finished blocks to arrive."""

    def __init__(self, planner: Planner) -> None: ...

    @property
    def is_usable(self) -> bool:
        """False once the cluster that it ran on has been shut down."""

    def submit(self, ticket: pa.Table) -> Any:
        """An order, for `take` or `cancel`. Any thread may submit."""

    def take(self, order: Any) -> Any:
        """Waits for the block, or raises why it will never come."""

    def cancel(self, order: Any) -> None: ...

    def publish(self, stats: Mapping[str, Any], tags: dict[str, str]) -> None:
        """To the cluster's metrics, if it has any."""

    def footprints(self, owner: str) -> list[Footprint]:
        """Of the work in other processes. Any thread may ask, also for `hold_up`."""

    def hold_up(self) -> str:
        """What may keep a block from being begun."""

    def close(self) -> None:
        """Any thread may close. It takes seconds at most, and ends a `take` with an error."""
