"""A rank's Ray Data stages, sized to what the cluster has free."""

import math
from dataclasses import dataclass

import cv2
import pyarrow as pa

from actors.worker import Worker
from ingest.pool import Pool
from ingest.recipes import Recipe
from ingest.runtime.capacity import Capacity
from ingest.runtime.execution import Stage
from ingest.sources.base import Reader

# Ray starts a process for every task that fits, so tiny requests would flood a node.
SMALLEST_TASK_CPUS = 0.1
_OBJECT_STORE_SHARE = 0.2


@dataclass(frozen=True)
class Plan:
    stages: tuple[Stage, ...]
    open_tickets: int
    open_bytes: float

    def shortage(self, capacity: Capacity) -> str | None:
        """The arithmetic, if no node has room for the work."""
        cpus = max(stage.cpus for stage in self.stages)
        if max(capacity.free("CPU")) >= cpus:
            return None
        return (
            f"decoding needs {cpus:g} free CPU on one node, but {capacity.arithmetic('CPU')}. "
            "Reserve less for each trainer, as with resources_per_worker={'CPU': 0.5}, or add nodes"
        )


@dataclass(frozen=True)
class Decode:
    recipe: Recipe
    reader: Reader | None = None
    """Fused in front, if the input is a ticket and not yet an encoded block."""

    def __call__(self, table: pa.Table) -> pa.Table:
        cv2.setNumThreads(0)  # Ray already runs one of these on each core
        worker = Worker(self.recipe._draw, self.recipe.exif)
        return worker(self.reader(table) if self.reader else table)


def make_plan(reader: Reader, recipe: Recipe, pool: Pool, capacity: Capacity, ranks: int) -> Plan:
    """`ranks` is how many share this cluster."""
    cpus = task_cpus(capacity)
    slots = max(1, sum(int(free / cpus + 1e-6) for free in capacity.free("CPU")))
    workers = math.ceil(slots / ranks)
    # A second task waits behind each running one, or the core would idle between them.
    concurrency = 2 * workers
    if limits := pool._worker_range():
        workers = limits[1]
        concurrency = workers if workers < slots else max(workers, 2 * slots)
    stage = Stage("ReadAndDecode", Decode(recipe, reader), cpus, concurrency)
    memory = capacity.sum("object_store_memory") * _OBJECT_STORE_SHARE / ranks
    return Plan((stage,), concurrency + 2, memory)


def task_cpus(capacity: Capacity) -> float:
    """One CPU, or less where trainers leave only parts: 1.5 free CPUs run two tasks of 0.75."""
    largest = max(capacity.free("CPU"))
    if largest >= 2 or (largest < SMALLEST_TASK_CPUS and capacity.autoscales):
        return 1
    if largest < SMALLEST_TASK_CPUS:
        return SMALLEST_TASK_CPUS
    return math.floor(100 * largest / math.ceil(largest) + 1e-6) / 100
