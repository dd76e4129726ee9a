"""Connects to Ray for a command, and checks that its nodes see the data."""

import contextlib
import sys
from pathlib import Path

from ingest.errors import ClusterError
from ingest.runtime import executors
from ingest.sources.source import Source
from ingest.storage.locations import path_in, storage_at

WORTH_A_CLUSTER = 2000
"""A pass over fewer samples ends before workers have started."""


def connect(data: str) -> None:
    """Joins the cluster of `RAY_ADDRESS`, or starts a private Ray, unless one is connected.

    Args:
        data: A location that every node must be able to read.

    Raises:
        ClusterError: Ray cannot be reached, or a node does not see `data`.
    """
    from ingest.runtime.ray import cluster

    # Ray's workers import from the driver's folder first, where a `jobs.py` would hide ours.
    with contextlib.chdir(Path(__file__).parents[2]):
        cluster.connect(log_to_driver=False)
    require_visible(data)


def connect_for_tasks(data: str) -> None:
    """Calls `connect` if workers are Ray's. On one machine they are not, and it does nothing.

    Args:
        data: A location that every node must be able to read.
    """
    if executors.uses_ray():
        connect(data)


def connect_to_scan(data: str, source: Source) -> None:
    """Connects if a pass over a source is long enough to gain from Ray.

    Args:
        data: A location that every node must be able to read.
        source: The samples that lie there.
    """
    if len(source) > WORTH_A_CLUSTER:
        connect_for_tasks(data)


def require_visible(location: str, title: str | None = None) -> None:
    """Refuses a path that a node cannot see. A node that joins later reports that itself."""
    if "://" in location.removeprefix("file://") or "ray" not in sys.modules:
        return
    from ingest.runtime.ray.tasks import nodes_without

    if nodes := nodes_without(path_in(storage_at(location, None, None), location)):
        raise ClusterError(
            f"the workers cannot see {title or location}: it does not exist on the node "
            f"{nodes[0]}. Mount it at the same path on every node, or use object storage"
        )
