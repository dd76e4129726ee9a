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
LOCAL, RAY_DATA, PLAIN_RAY, IN_PROCESS = "local", "ray-data", "ray", "in-process"
EXECUTORS = {
    LOCAL: "ingest.runtime.local.executor:LocalExecutor",
    RAY_DATA: "ingest.runtime.ray.ray_data:RayDataExecutor",
    PLAIN_RAY: "ingest.runtime.ray.ray_core:RayCoreExecutor",
    IN_PROCESS: "ingest.runtime.in_process:InProcessExecutor",
}
"""The class of each executor, as `module:name`."""


def chosen(*, needs_ray: bool = False) -> str:
    """Returns the executor to start. `needs_ray` says that the local one will not do."""
    name = _asked_for() or (RAY_DATA if has_cluster() else LOCAL)
    if name == LOCAL and (needs_ray or sys.platform != "linux"):
        name = RAY_DATA
    return PLAIN_RAY if name == RAY_DATA and not has_ray_data_hooks() else name


def is_in_process() -> bool:
    """Whether work must stay in this process. Unlike `chosen`, it never imports Ray."""
    return _asked_for() == IN_PROCESS


def uses_ray() -> bool:
    """Whether ordinary work connects to Ray, or starts a private one."""
    return chosen() in (RAY_DATA, PLAIN_RAY)


def has_cluster() -> bool:
    """Whether this process is connected to Ray, or has been told where a cluster is."""
    is_connected = (ray := sys.modules.get("ray")) and ray.is_initialized()
    is_allowed = _asked_for() not in (LOCAL, IN_PROCESS)
    return is_allowed and bool(is_connected or os.environ.get("RAY_ADDRESS"))


def _asked_for() -> str | None:
    if fork.has_parents_ray():
        return IN_PROCESS
    name = os.environ.get(VARIABLE)
    return arguments.choice(VARIABLE, name, EXECUTORS) if name else None


@cache
def has_ray_data_hooks() -> bool:
    try:
        resolve_name(EXECUTORS[RAY_DATA])
    except (ImportError, AttributeError, TypeError) as error:
        logging.getLogger("ingest").info("plain Ray tasks stand in for Ray Data: %s", error)
        return False
    return True


def start(planner: Planner, *, in_process: bool = False, needs_ray: bool = False) -> Executor:
    kind = resolve_name(EXECUTORS[IN_PROCESS if in_process else chosen(needs_ray=needs_ray)])
    executor: Executor = kind(planner)
    return executor
