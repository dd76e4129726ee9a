"""Sizes tasks to what the cluster has free, and says why there is no room for them."""

import math
from collections.abc import Callable

import pyarrow as pa

from ingest.runtime.capacity import Capacity
from ingest.runtime.executor import Plan, Stage

# Ray starts a process for every task that fits, so tiny requests would flood a node.
_SMALLEST_TASK_CPUS = 0.1


def shortage(stages: tuple[Stage, ...], capacity: Capacity) -> str | None:
    """Explains with numbers why there is no room for the work, or returns None if there is room."""
    for stage in stages:
        count = stage.actors[0] if stage.actors else 1
        if stage.gpus and capacity.slots("GPU", stage.gpus) < count:
            return (
                f"{count} decode workers need {stage.gpus:g} GPU each, but "
                f"{capacity.arithmetic('GPU')}. Lower workers or gpus_per_worker, or decode "
                "on the trainers' GPUs with placement='trainer'"
            )
    first, last = stages[0], stages[-1]
    if first.memory and not capacity.slots("memory", first.memory):
        return (
            f"one task needs {first.memory / 2**30:.1f} GiB of memory, but no node has more "
            f"than {max(capacity.free('memory')) / 2**30:.1f} GiB free"
        )
    held = last.cpus * last.actors[0] if last.actors and last is not first else 0
    if (
        not capacity.slots("CPU", first.cpus, first.avoid)
        or sum(capacity.free("CPU")) < first.cpus + held
    ):
        return (
            f"decoding needs {first.cpus + held:g} free CPU, but {capacity.arithmetic('CPU')}. "
            "Reserve less for each trainer, as with resources_per_worker={'CPU': 0.5}, "
            "or add nodes"
        )
    return None


def task_plan(function: Callable[[pa.Table], pa.Table], memory: int, capacity: Capacity) -> Plan:
    """Plans work other than a loader's, whose results are plain tables."""
    cpus, _, tasks = size_tasks(capacity, 1, waits=False)
    stage = Stage("Scan", function, cpus, tasks, memory=memory)
    return Plan((stage,), tasks)


def size_tasks(
    capacity: Capacity, ranks: int, *, waits: bool, held: float = 0
) -> tuple[float, int, int]:
    """Returns a task's CPUs, how many fit in the cluster, and how many a rank may submit."""
    cpus = _task_cpus(capacity, held)
    if waits:  # two processes share a core, and one decodes while the other waits for storage
        cpus = max(_SMALLEST_TASK_CPUS, cpus / 2)
    slots = max(1, capacity.slots("CPU", cpus))
    # A second task waits behind each running one, or the core would idle between them.
    return cpus, slots, 2 * math.ceil(slots / ranks)


def _task_cpus(capacity: Capacity, held: float) -> float:
    """Returns a task's CPUs: one, or less where trainers leave parts. 1.5 run two of 0.75."""
    largest = min(max(capacity.free("CPU"), default=0), sum(capacity.free("CPU")) - held)
    if largest >= 2 or (largest < _SMALLEST_TASK_CPUS and capacity.autoscales):
        return 1
    if largest < _SMALLEST_TASK_CPUS:
        return _SMALLEST_TASK_CPUS
    return math.floor(100 * largest / math.ceil(largest) + 1e-6) / 100
