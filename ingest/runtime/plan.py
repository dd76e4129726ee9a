"""Stages of work, sized to what the cluster has free."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import pyarrow as pa

from actors.worker import Worker
from ingest.batches.assembly import Block
from ingest.pool import Pool
from ingest.recipes.bound import BoundRecipe
from ingest.runtime.capacity import DECODE_ACTOR, NO_CLUSTER, Capacity
from ingest.runtime.choice import Choice, choose_for
from ingest.runtime.executor import CALLS_PER_ACTOR, Plan, Stage
from ingest.runtime.tickets import Maker
from ingest.sources.catalog import Catalog

# Ray starts a process for every task that fits, so tiny requests would flood a node.
_SMALLEST_TASK_CPUS = 0.1
# A pool keeps what it holds, so on the CPU it must leave room for reading and for other pools.
_CPU_ACTOR_CPUS = 0.25
_POOLS_PER_RANK = 2  # training and validation
_AUTOSCALED_GPU_ACTORS = 4
_READERS_PER_GPU_THREAD = 8  # they also draw, and decode label maps
_OBJECT_STORE_SHARE, _BYTES_PER_TICKET = 0.2, 80 << 20


class LoaderPlanner:
    """The back end is chosen once, and the stages anew whenever the cluster changes."""

    def __init__(
        self, catalog: Catalog, recipe: BoundRecipe, pool: Pool, ranks: int, destination: str | None
    ) -> None:
        """`destination` is the torch device that batches go to, if they go to one."""
        self._destination = destination
        self._catalog, self._recipe, self._pool, self._ranks = catalog, recipe, pool, ranks
        self._choice: Choice | None = None

    def __call__(self, capacity: Capacity) -> Plan:
        pool, recipe, waits = self._pool, self._recipe, self._catalog.waits
        choice = self._choice = self._choice or choose_for(
            pool, recipe, capacity, in_trainer=True, destination=self._destination
        )
        make, limits = Maker.of(self._catalog, choice.worker(recipe)), pool.worker_range
        if capacity is NO_CLUSTER and choice.backend == "cpu":
            return Plan((), 1, receive=lambda ticket: Block(make(ticket)))
        if capacity is NO_CLUSTER:
            return Plan((Stage("Read", make.read),), 1, receive=_trainer_decoder(make.decode))
        # Under a launcher, each process with a private Ray has its share of the machine already.
        home, sharing = capacity.own_node, self._ranks if capacity.own_node else 1
        memory = capacity.sum("object_store_memory") * _OBJECT_STORE_SHARE / sharing
        if choice.backend == "cpu" and choice.placement == "cluster":
            cpus, slots, tasks = _tasks(capacity, sharing, waits=waits)
            if limits:
                tasks = min(limits[1], 2 * slots) if limits[1] != slots else 2 * slots
            fused = Stage("ReadAndDecode", make, cpus, tasks, home=home)
            return Plan(
                (fused,),
                tasks + 2,
                min(memory, (tasks + 2) * _BYTES_PER_TICKET),
                *_receiver(self._destination),
            )

        # A user's function stays where the pool decodes: it may need that process, or its GPU.
        prepare = make.read if recipe.calls_the_user else make.prepare

        def read(decoders: int, held: float = 0) -> tuple[Stage, int]:
            """And the open tickets: one waits for each block that is being decoded."""
            cpus, slots, tasks = _tasks(capacity, sharing, waits=waits, held=held)
            readers = decoders + 1
            if choice.device != "cpu":
                readers = max(readers, min(slots // sharing, _READERS_PER_GPU_THREAD * decoders))
            avoid, tickets = _gpu_nodes(capacity, cpus), 2 * decoders + readers
            return Stage("Read", prepare, cpus, min(tasks, tickets), avoid, home=home), tickets

        if choice.placement == "trainer":
            threads = limits[1] if limits else CALLS_PER_ACTOR
            reading, tickets = read(threads)
            decode = _trainer_decoder(make.decode)
            if recipe.calls_the_user:
                return Plan((reading,), tickets, memory, decode, threads=1, receives_ahead=False)
            return Plan((reading,), tickets, memory, decode, threads)
        actors = replace(actor_stage(make.decode, pool, choice, self._ranks, capacity), home=home)
        assert actors.actors is not None
        most = actors.actors[1]
        reading, tickets = read(CALLS_PER_ACTOR * most, actors.cpus * most)
        return Plan((reading, actors), tickets, memory, *_receiver(self._destination))


def shortage(stages: tuple[Stage, ...], capacity: Capacity) -> str | None:
    """The arithmetic, if there is no room for the work."""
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
    """For work other than a loader's, whose results are plain tables."""
    cpus, _, tasks = _tasks(capacity, 1, waits=False)
    stage = Stage("Scan", function, cpus, tasks, memory=memory)
    return Plan((stage,), tasks)


def model_plan(
    make: Maker,
    model: Callable[[pa.Table], pa.Table],
    on_gpu: bool,
    workers: int | None,
    capacity: Capacity,
) -> Plan:
    """An actor pool that runs a model. On a GPU, a batch back end leaves it blocks to decode."""
    cpus, slots, tasks = _tasks(capacity, 1, waits=False)
    room = capacity.slots("GPU", 1) if on_gpu else slots
    most = workers or max(room, _AUTOSCALED_GPU_ACTORS if capacity.autoscales else 1)
    actors = max(1, min(most, room)), most
    tickets = 2 * CALLS_PER_ACTOR * most
    if not on_gpu:
        fused = Stage("Model", lambda ticket: model(make(ticket)), cpus, actors=actors)
        return Plan((fused,), tickets)
    stages = (
        Stage("Read", make if make.decode.backend == "cpu" else make.prepare, cpus, tasks),
        Stage("Model", model, 0, gpus=1, actors=actors),
    )
    return Plan(stages, tasks + tickets)


def _tasks(
    capacity: Capacity, ranks: int, *, waits: bool, held: float = 0
) -> tuple[float, int, int]:
    """A task's CPUs, how many fit in the cluster, and how many a rank may submit."""
    cpus = _task_cpus(capacity, held)
    if waits:  # two processes share a core, and one decodes while the other waits for storage
        cpus = max(_SMALLEST_TASK_CPUS, cpus / 2)
    slots = max(1, capacity.slots("CPU", cpus))
    # A second task waits behind each running one, or the core would idle between them.
    return cpus, slots, 2 * math.ceil(slots / ranks)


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
    least, most = pool.worker_range or (1, usual if on_gpu else 1)
    gpus = pool.gpus_per_worker or 0.0
    if on_gpu and not gpus and capacity.autoscales:
        gpus = 1 / _POOLS_PER_RANK
    elif on_gpu and not gpus:
        # Small enough that all ranks' pools fit side by side at their largest.
        gpus = math.floor(1e4 / max(2, math.ceil(_POOLS_PER_RANK * ranks * most / spare))) / 1e4
    cpus = 0 if gpus else _CPU_ACTOR_CPUS
    return Stage(DECODE_ACTOR, function, cpus, avoid=choice.avoid, gpus=gpus, actors=(least, most))


def _trainer_decoder(worker: Worker) -> Callable[[pa.Table], Block]:
    if worker.backend == "cpu":
        return lambda encoded: Block(worker(encoded))
    from ingest.batches.handover import decode_for_trainer

    return partial(decode_for_trainer, worker)


def _receiver(destination: str | None) -> tuple[Callable[[pa.Table], Block], int]:
    """Of decoded blocks, and the threads that run it ahead of time."""
    if not (destination and destination.startswith("cuda")):
        return Block, 0
    from ingest.batches.handover import send_to_trainer

    return partial(send_to_trainer, destination), 1


def _task_cpus(capacity: Capacity, held: float) -> float:
    """One CPU, or less where trainers leave only parts: 1.5 free CPUs run two tasks of 0.75."""
    largest = min(max(capacity.free("CPU"), default=0), sum(capacity.free("CPU")) - held)
    if largest >= 2 or (largest < _SMALLEST_TASK_CPUS and capacity.autoscales):
        return 1
    if largest < _SMALLEST_TASK_CPUS:
        return _SMALLEST_TASK_CPUS
    return math.floor(100 * largest / math.ceil(largest) + 1e-6) / 100


def _gpu_nodes(capacity: Capacity, cpus: float) -> tuple[str, ...]:
    """Reading keeps off these, if another node has room for it."""
    nodes = tuple(node for node, total in capacity.total.items() if total["GPU"])
    return nodes if capacity.slots("CPU", cpus, nodes) else ()
