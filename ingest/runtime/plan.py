"""A rank's Ray Data stages, sized to what the cluster has free."""

import logging
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import cv2
import pyarrow as pa

from actors.blocks import has_label_maps
from actors.worker import Worker
from ingest.batches import Block
from ingest.choice import Choice, Situation, choose
from ingest.pool import Pool, installed_backends
from ingest.recipes import Recipe
from ingest.recipes.probing import suits_a_gpu
from ingest.runtime import cluster
from ingest.runtime.capacity import DECODE_ACTOR, Capacity
from ingest.runtime.execution import CALLS_PER_ACTOR, Stage
from ingest.sources.base import Reader, Source

# Ray starts a process for every task that fits, so tiny requests would flood a node.
_SMALLEST_TASK_CPUS = 0.1
# A pool keeps what it holds, so on the CPU it must leave room for reading and for other pools.
_CPU_ACTOR_CPUS = 0.25
_POOLS_PER_RANK = 2  # training and validation
_AUTOSCALED_GPU_ACTORS = 4
_OBJECT_STORE_SHARE = 0.2
_log = logging.getLogger("ingest")


@dataclass(frozen=True)
class Plan:
    stages: tuple[Stage, ...]
    open_tickets: int
    open_bytes: float
    in_trainer: Callable[[pa.Table], Block] | None = None
    """Decodes the last stage's blocks, if no stage does."""
    trainer_threads: int = CALLS_PER_ACTOR
    decodes: bool = True

    def shortage(self, capacity: Capacity) -> str | None:
        """The arithmetic, if there is no room for the work."""
        for stage in self.stages:
            count = stage.actors[0] if stage.actors else 1
            if stage.gpus and _slots(capacity, "GPU", stage.gpus) < count:
                return (
                    f"{count} decode workers need {stage.gpus:g} GPU each, but "
                    f"{capacity.arithmetic('GPU')}. Lower workers or gpus_per_worker, or decode "
                    "on the trainers' GPUs with placement='trainer'"
                )
        first, last = self.stages[0], self.stages[-1]
        if first.memory and not _slots(capacity, "memory", first.memory):
            return (
                f"one task needs {first.memory / 2**30:.1f} GiB of memory, but no node has more "
                f"than {max(capacity.free('memory')) / 2**30:.1f} GiB free"
            )
        held = last.cpus * last.actors[0] if last.actors and last is not first else 0
        if (
            not _slots(capacity, "CPU", first.cpus, first.avoid)
            or sum(capacity.free("CPU")) < first.cpus + held
        ):
            return (
                f"decoding needs {first.cpus + held:g} free CPU, but {capacity.arithmetic('CPU')}. "
                "Reserve less for each trainer, as with resources_per_worker={'CPU': 0.5}, "
                "or add nodes"
            )
        return None


@dataclass(frozen=True)
class InRayWorker:
    worker: Worker
    reader: Reader | None = None
    """Fused in front, if the input is a ticket and not yet an encoded block."""

    def __call__(self, table: pa.Table) -> pa.Table:
        cv2.setNumThreads(0)  # Ray already runs one of these on each core
        return self.worker(self.reader(table) if self.reader else table)


def choose_for(
    pool: Pool, recipe: Recipe, source: Source | None, capacity: Capacity, *, in_trainer: bool
) -> Choice:
    own_gpu = None
    if (
        recipe._takes != "images" or recipe.reduced_decode
    ):  # every back end leaves these to the host
        pool = Pool("cpu", workers=pool.workers)
    elif pool == Pool() and not _suits_a_gpu(recipe, source):
        pool = Pool("cpu")
    # `auto` does not import torch for a program that has no use for it.
    wants_gpu = pool.device == "cuda" or pool.placement == "trainer"
    installed = installed_backends()
    if in_trainer and "torch" in installed and (wants_gpu or "torch" in sys.modules):
        from ingest.frameworks.torch import rank_device

        own_gpu = str(device) if (device := rank_device()).type == "cuda" else None
    # A private Ray does not know that the launcher's processes train on the GPUs it sees.
    spare = 0.0 if cluster.is_private() and own_gpu else capacity.spare_gpus(real_only=True)
    possible = capacity.autoscales or capacity.sum("GPU") > 0
    choice = choose(pool, Situation(installed, own_gpu, spare, possible))
    _log.info("decoding with %s", choice)
    return choice


def _suits_a_gpu(recipe: Recipe, source: Source | None) -> bool:
    """Label maps and some operations would be left to a GPU worker's few host threads."""
    if source is not None and has_label_maps(source._schema):
        return False
    return suits_a_gpu(recipe, antialiases="dali" in installed_backends())


def make_plan(
    source: Source, recipe: Recipe, pool: Pool, choice: Choice, ranks: int, capacity: Capacity
) -> Plan:
    # Under a launcher, each process with a private Ray has its share of the machine already.
    sharing = 1 if cluster.is_private() else ranks
    memory = capacity.sum("object_store_memory") * _OBJECT_STORE_SHARE / sharing
    reader = source._reader_for(recipe._draw)
    worker, limits = choice.worker(recipe), pool._worker_range()
    home = None if cluster.is_private() else cluster.own_node()
    if choice.backend == "cpu" and choice.placement == "cluster":
        cpus, slots, tasks = _tasks(capacity, sharing, waits=source._waits)
        if limits:
            tasks = min(limits[1], 2 * slots) if limits[1] != slots else 2 * slots
        fused = Stage("ReadAndDecode", InRayWorker(worker, reader), cpus, tasks, home=home)
        return Plan((fused,), tasks + 2, memory)

    def read(open_tickets: int, held: float = 0) -> Stage:
        cpus, _, tasks = _tasks(capacity, sharing, waits=source._waits, held=held)
        avoid = _gpu_nodes(capacity, cpus)
        return Stage("Read", reader, cpus, min(tasks, open_tickets), avoid, home=home)

    if choice.placement == "trainer":
        threads = limits[1] if limits else CALLS_PER_ACTOR
        tickets = _open_tickets(threads)
        return Plan((read(tickets),), tickets, memory, _trainer_decoder(worker), threads)
    actors = replace(actor_stage(InRayWorker(worker), pool, choice, ranks, capacity), home=home)
    assert actors.actors is not None
    tickets = _open_tickets(CALLS_PER_ACTOR * actors.actors[1])
    return Plan((read(tickets, actors.cpus * actors.actors[1]), actors), tickets, memory)


def task_plan(function: Callable[[pa.Table], pa.Table], memory: int, capacity: Capacity) -> Plan:
    """For work other than a loader's, whose results are plain tables."""
    cpus, _, tasks = _tasks(capacity, 1, waits=False)
    stage = Stage("Scan", function, cpus, tasks, memory=memory)
    return Plan((stage,), tasks, math.inf, decodes=False)


def model_plan(
    decode: InRayWorker,
    model: Callable[[pa.Table], pa.Table],
    on_gpu: bool,
    workers: int | None,
    capacity: Capacity,
) -> Plan:
    """An actor pool that runs a model on decoded blocks. On the CPU, it decodes them too."""
    cpus, slots, tasks = _tasks(capacity, 1, waits=False)
    room = _slots(capacity, "GPU", 1) if on_gpu else slots
    most = workers or max(room, _AUTOSCALED_GPU_ACTORS if capacity.autoscales else 1)
    actors = max(1, min(most, room)), most
    tickets = 2 * CALLS_PER_ACTOR * most
    if not on_gpu:
        fused = Stage("Model", lambda ticket: model(decode(ticket)), cpus, actors=actors)
        return Plan((fused,), tickets, math.inf, decodes=False)
    stages = (
        Stage("ReadAndDecode", decode, cpus, tasks),
        Stage("Model", model, 0, gpus=1, actors=actors),
    )
    return Plan(stages, tasks + tickets, math.inf, decodes=False)


def _tasks(
    capacity: Capacity, ranks: int, *, waits: bool, held: float = 0
) -> tuple[float, int, int]:
    """A task's CPUs, how many fit in the cluster, and how many a rank may submit."""
    cpus = _task_cpus(capacity, held)
    if waits:  # two processes share a core, and one decodes while the other waits for storage
        cpus = max(_SMALLEST_TASK_CPUS, cpus / 2)
    slots = max(1, _slots(capacity, "CPU", cpus))
    # A second task waits behind each running one, or the core would idle between them.
    return cpus, slots, 2 * math.ceil(slots / ranks)


def _open_tickets(decoders: int) -> int:
    """With one reading and one waiting for each block that is being decoded."""
    return 3 * decoders + 1


def actor_stage(
    function: Callable[[pa.Table], pa.Table],
    pool: Pool,
    choice: Choice,
    ranks: int,
    capacity: Capacity,
) -> Stage:
    spare = max(1, math.floor(capacity.spare_gpus(real_only=False)))
    on_gpu = choice.device != "cpu"
    usual = max(spare // ranks, _AUTOSCALED_GPU_ACTORS if capacity.autoscales else 1)
    least, most = pool._worker_range() or (1, usual if on_gpu else 1)
    gpus = pool.gpus_per_worker or 0.0
    if on_gpu and not gpus and capacity.autoscales:
        gpus = 1 / _POOLS_PER_RANK
    elif on_gpu and not gpus:
        # Small enough that all ranks' pools fit side by side at their largest.
        gpus = math.floor(1e4 / max(2, math.ceil(_POOLS_PER_RANK * ranks * most / spare))) / 1e4
    cpus = 0 if gpus else _CPU_ACTOR_CPUS
    return Stage(DECODE_ACTOR, function, cpus, gpus=gpus, actors=(least, most))


def _trainer_decoder(worker: Worker) -> Callable[[pa.Table], Block]:
    if worker.backend == "cpu" or "torch" not in installed_backends():
        return lambda encoded: Block(worker(encoded))
    from ingest.frameworks.handover import decode_for_trainer

    return partial(decode_for_trainer, worker)


def _slots(capacity: Capacity, resource: str, each: float, avoid: tuple[str, ...] = ()) -> int:
    nodes = zip(capacity.total, capacity.free(resource), strict=True)
    return sum(int(free / each + 1e-6) for node, free in nodes if node not in avoid)


def _task_cpus(capacity: Capacity, held: float) -> float:
    """One CPU, or less where trainers leave only parts: 1.5 free CPUs run two tasks of 0.75."""
    largest = min(max(capacity.free("CPU")), sum(capacity.free("CPU")) - held)
    if largest >= 2 or (largest < _SMALLEST_TASK_CPUS and capacity.autoscales):
        return 1
    if largest < _SMALLEST_TASK_CPUS:
        return _SMALLEST_TASK_CPUS
    return math.floor(100 * largest / math.ceil(largest) + 1e-6) / 100


def _gpu_nodes(capacity: Capacity, cpus: float) -> tuple[str, ...]:
    """Reading keeps off these, if another node has room for it."""
    nodes = tuple(node for node, total in capacity.total.items() if total["GPU"])
    return nodes if _slots(capacity, "CPU", cpus, nodes) else ()
