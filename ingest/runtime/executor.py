"""What an executor is: it turns tickets into blocks, by a plan that fits where it runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import pyarrow as pa

from actors.blocks.failures import BackendBroken
from actors.process.heartbeat import ProgressMark
from ingest.errors import ClusterError
from ingest.runtime.capacity import Capacity

CALLS_PER_ACTOR = 2
"""The calls that an actor takes at once. One keeps the GPU busy while the other is in Python."""
RETRIES = 1
"""How often Ray retries after a lost worker or node. Then the supervisor seeks a cause."""


class WorkerDied(ClusterError):
    """A worker died while it made this block or another. The executor may be of no further use."""


class ClusterChanged(ClusterError):
    """The plan no longer fits the cluster, so the executor must be replaced."""


def stopped_by(error: Exception) -> ClusterError:
    """Returns the error that a rank raises for an unexpected one in a worker."""
    if isinstance(error, BackendBroken):
        return ClusterError(f"decoding stopped: {error}. {error.remedy}")
    return ClusterError(f"decoding stopped: {type(error).__name__}: {error}")


@dataclass(frozen=True)
class Stage:
    name: str
    function: Callable[[pa.Table], pa.Table]
    cpus: float = 0
    tasks: int | None = None
    """The most tasks that may be submitted at once."""
    avoid: tuple[str, ...] = ()
    gpus: float = 0
    actors: tuple[int, int] | None = None
    """The least and the most actors, if the stage is an actor pool."""
    memory: int = 0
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
    """The number of threads that run `receive` ahead of time."""
    receives_ahead: bool = True
    """Whether `receive` may run ahead. It may not if it calls the user's code.

    That code borrows the global random generators, which all threads of a process share.
    """
    block_bytes: int = 40 << 20
    """The size to which a block of several batches may grow."""


Planner = Callable[[Capacity], Plan]


class Executor(Protocol):
    """Turns tickets into blocks.

    It does only what was submitted, so open tickets bound the memory.
    """

    plan: Plan
    works_ahead: bool
    fetch_seconds: float
    """The time spent waiting for finished blocks to arrive."""

    def __init__(self, planner: Planner) -> None: ...

    @property
    def is_usable(self) -> bool:
        """Whether its cluster is still running."""

    def submit(self, ticket: pa.Table) -> Any:
        """Returns a handle for `take` or `cancel`. Any thread may submit."""

    def take(self, handle: Any) -> Any:
        """Waits for the block, or raises why it will never come."""

    def cancel(self, handle: Any) -> None: ...

    def publish(self, stats: Mapping[str, Any], tags: dict[str, str]) -> None:
        """Sends a loader's figures to the cluster's metrics, if it has any."""

    def progress_marks(self, owner: str) -> list[ProgressMark]:
        """Returns the marks of the work in other processes.

        Any thread may call it, and `hold_up` too.
        """

    def hold_up(self) -> str:
        """Says what may keep a block from being begun."""

    def close(self) -> None:
        """Any thread may close. It takes seconds at most, and ends a `take` with an error."""
