"""Which executors there are. Each is imported only when it is used."""

import os
from importlib import import_module

from ingest import arguments
from ingest.runtime import forking
from ingest.runtime.executor import Executor, Planner

VARIABLE = "INGEST_EXECUTOR"
IN_PROCESS = "in-process"
EXECUTORS = {
    "ray-data": "ingest.runtime.ray_data",
    "ray": "ingest.runtime.plain_ray",
    IN_PROCESS: "ingest.runtime.in_process",
}
"""The module that holds each one's `Executor`."""


def chosen() -> str:
    if forking.has_parents_ray():
        return IN_PROCESS
    return arguments.choice(VARIABLE, os.environ.get(VARIABLE) or "ray-data", EXECUTORS)


def start(planner: Planner, *, in_process: bool = False) -> Executor:
    module = import_module(EXECUTORS[IN_PROCESS if in_process else chosen()])
    executor: Executor = module.Executor(planner)
    return executor
