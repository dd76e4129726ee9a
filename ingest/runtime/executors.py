"""Which executors there are. Each is imported only when it is used."""

import logging
import os
import sys
from functools import cache
from pkgutil import resolve_name

from ingest import arguments
from ingest.runtime import fork
from ingest.runtime.executor import Executor, Planner

VARIABLE = "INGEST_EXECUTOR"
RAY_DATA, PLAIN_RAY, IN_PROCESS = "ray-data", "ray", "in-process"
EXECUTORS = {
    RAY_DATA: "ingest.runtime.ray.ray_data:RayDataExecutor",
    PLAIN_RAY: "ingest.runtime.ray.ray_core:RayCoreExecutor",
    IN_PROCESS: "ingest.runtime.local:LocalExecutor",
}
"""Each one's class, as `module:name`."""


def chosen() -> str:
    name = _asked_for()
    return PLAIN_RAY if name == RAY_DATA and not has_ray_data_hooks() else name


def is_in_process() -> bool:
    """Whether work must stay in this process. Unlike `chosen`, it never imports Ray."""
    return _asked_for() == IN_PROCESS


def has_cluster() -> bool:
    """Whether this process is connected to Ray, or has been told where a cluster is."""
    is_connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return not is_in_process() and bool(is_connected or os.environ.get("RAY_ADDRESS"))


def _asked_for() -> str:
    if fork.has_parents_ray():
        return IN_PROCESS
    return arguments.choice(VARIABLE, os.environ.get(VARIABLE) or RAY_DATA, EXECUTORS)


@cache
def has_ray_data_hooks() -> bool:
    try:
        resolve_name(EXECUTORS[RAY_DATA])
    except (ImportError, AttributeError, TypeError) as error:
        logging.getLogger("ingest").info("plain Ray tasks stand in for Ray Data: %s", error)
        return False
    return True


def start(planner: Planner, *, in_process: bool = False) -> Executor:
    kind = resolve_name(EXECUTORS[IN_PROCESS if in_process else chosen()])
    executor: Executor = kind(planner)
    return executor
