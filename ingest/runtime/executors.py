"""Which executors there are. Each is imported only when it is used."""

import logging
import os
from functools import cache
from importlib import import_module

from ingest import arguments
from ingest.runtime import forking
from ingest.runtime.executor import Executor, Planner

VARIABLE = "INGEST_EXECUTOR"
RAY_DATA, PLAIN_RAY, IN_PROCESS = "ray-data", "ray", "in-process"
EXECUTORS = {
    RAY_DATA: "ingest.runtime.ray_data",
    PLAIN_RAY: "ingest.runtime.plain_ray",
    IN_PROCESS: "ingest.runtime.in_process",
}
"""The module that holds each one's `Executor`."""


def chosen() -> str:
    name = _asked_for()
    return PLAIN_RAY if name == RAY_DATA and not has_ray_data_hooks() else name


def is_in_process() -> bool:
    """Unlike `chosen`, it never imports Ray."""
    return _asked_for() == IN_PROCESS


def _asked_for() -> str:
    if forking.has_parents_ray():
        return IN_PROCESS
    return arguments.choice(VARIABLE, os.environ.get(VARIABLE) or RAY_DATA, EXECUTORS)


@cache
def has_ray_data_hooks() -> bool:
    try:
        import_module(EXECUTORS[RAY_DATA])
    except (ImportError, AttributeError, TypeError) as error:
        logging.getLogger("ingest").info("plain Ray tasks stand in for Ray Data: %s", error)
        return False
    return True


def start(planner: Planner, *, in_process: bool = False) -> Executor:
    module = import_module(EXECUTORS[IN_PROCESS if in_process else chosen()])
    executor: Executor = module.Executor(planner)
    return executor
