"""Stages of work, sized to what the cluster has free."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import pyarrow as pa

from ingest.pipeline.block import Block
from ingest.pipeline.pipeline import Pipeline
from ingest.pipeline.placement import Placement, choose_for
from ingest.pool import Pool
from ingest.runtime.capacity import DECODE_ACTOR, NO_CLUSTER, Capacity
from ingest.runtime.executor import CALLS_PER_ACTOR, Plan, Stage
from ingest.runtime.resources import size_tasks

# A pool keeps what it holds, so on the CPU it must leave room for reading and for other pools.
_CPU_ACTOR_CPUS = 0.25
_POOLS_PER_RANK = 2  # training and validation
AUTOSCALED_GPU_ACTORS = 4
_READERS_PER_GPU_THREAD = 8  # they also draw, and decode label maps
_OBJECT_STORE_SHARE, _BYTES_PER_TICKET = 0.2, 80 << 20


class LoaderPlanner:
    """Plans a loader's stages. It chooses the back end once, and resizes as the cluster changes."""

    def __init__(
        self, pipeline: Pipeline, waits: bool, pool: Pool, ranks: int, destination: str | None
    ) -> None:
        """Makes a planner for one of `ranks` ranks.

        `waits` says whether reading waits for a network. `destination` is the torch device that
        batches go to, if they go to one.
        """
        self._destination = destination
        self._pipeline, self._waits, self._pool, self._ranks = pipeline, waits, pool, ranks
        self._placement: Placement | None = None

    def __call__(self, capacity: Capacity) -> Plan:
        pool, recipe, waits = self._pool, self._pipeline.recipe, self._waits
        placement = self._placement = self._placement or choose_for(
            pool, recipe, capacity, in_trainer=True, destination=self._destination
        )
        pipeline = placement.applied_to(self._pipeline)
        limits = pool.worker_range
        if capacity is NO_CLUSTER and placement.backend == "cpu":
            return Plan((), 1, receive=pipeline.run)
        if capacity is NO_CLUSTER:
            return Plan((Stage("Read", pipeline.read),), 1, receive=_trainer_decoder(pipeline))
        # Under a launcher, each process without a cluster has its share of the machine already.
        home = capacity.own_node
        sharing = self._ranks if capacity.own_node else 1
        memory = capacity.sum("object_store_memory") * _OBJECT_STORE_SHARE / sharing
        if placement.backend == "cpu" and placement.placement == "cluster":
            cpus, slots, tasks = size_tasks(capacity, sharing, waits=waits)
            if limits:
                tasks = min(limits[1], 2 * slots) if limits[1] != slots else 2 * slots
            fused = Stage("ReadAndDecode", pipeline.make, cpus, tasks, home=home)
            return Plan(
                (fused,),
                tasks + 2,
                min(memory, (tasks + 2) * _BYTES_PER_TICKET),
                *_receiver(pipeline, self._destination),
            )

        # A user's function stays where the pool decodes: it may need that process, or its GPU.
        prepare = pipeline.read if recipe.calls_user_code else pipeline.plan

        def read(decoders: int, held: float = 0) -> tuple[Stage, int]:
            """Returns the reading stage, and the number of open tickets that it needs."""
            cpus, slots, tasks = size_tasks(capacity, sharing, waits=waits, held=held)
            readers = decoders + 1
            if placement.device != "cpu":
                readers = max(readers, min(slots // sharing, _READERS_PER_GPU_THREAD * decoders))
            avoid = _gpu_nodes(capacity, cpus)
            tickets = 2 * decoders + readers
            return Stage("Read", prepare, cpus, min(tasks, tickets), avoid, home=home), tickets

        if placement.placement == "trainer":
            threads = limits[1] if limits else CALLS_PER_ACTOR
            reading, tickets = read(threads)
            decode = _trainer_decoder(pipeline)
            if recipe.calls_user_code:
                return Plan((reading,), tickets, memory, decode, threads=1, receives_ahead=False)
            return Plan((reading,), tickets, memory, decode, threads)
        actors = replace(
            actor_stage(pipeline.decode, pool, placement, self._ranks, capacity), home=home
        )
        assert actors.actors is not None
        most = actors.actors[1]
        reading, tickets = read(CALLS_PER_ACTOR * most, actors.cpus * most)
        return Plan((reading, actors), tickets, memory, *_receiver(pipeline, self._destination))


def actor_stage(
    function: Callable[[pa.Table], pa.Table],
    pool: Pool,
    placement: Placement,
    ranks: int,
    capacity: Capacity,
) -> Stage:
    spare = max(1, math.floor(capacity.spare_gpus(real_only=False)))
    on_gpu = placement.device != "cpu"
    usual = max(spare // ranks, AUTOSCALED_GPU_ACTORS if capacity.autoscales else 1)
    least, most = pool.worker_range or (1, usual if on_gpu else 1)
    gpus = pool.gpus_per_worker or 0.0
    if on_gpu and not gpus and capacity.autoscales:
        gpus = 1 / _POOLS_PER_RANK
    elif on_gpu and not gpus:
        # Small enough that all ranks' pools fit side by side at their largest.
        gpus = math.floor(1e4 / max(2, math.ceil(_POOLS_PER_RANK * ranks * most / spare))) / 1e4
    cpus = 0 if gpus else _CPU_ACTOR_CPUS
    return Stage(
        DECODE_ACTOR, function, cpus, avoid=placement.avoid, gpus=gpus, actors=(least, most)
    )


def _trainer_decoder(pipeline: Pipeline) -> Callable[[pa.Table], Block]:
    if pipeline.backend == "cpu":
        return lambda encoded: pipeline.open(pipeline.decode(encoded))
    from ingest.frameworks.torch.transfer import decode_for_trainer

    return partial(decode_for_trainer, pipeline)


def _receiver(
    pipeline: Pipeline, destination: str | None
) -> tuple[Callable[[pa.Table], Block], int]:
    """Returns the function that receives decoded blocks, and the threads that run it ahead."""
    if not (destination and destination.startswith("cuda")):
        return pipeline.open, 0
    from ingest.frameworks.torch.transfer import send_to_trainer

    return partial(send_to_trainer, pipeline, destination), 1


def _gpu_nodes(capacity: Capacity, cpus: float) -> tuple[str, ...]:
    """Returns the nodes with GPUs, which reading avoids if another node has room for it."""
    nodes = tuple(node for node, total in capacity.total.items() if total["GPU"])
    return nodes if capacity.slots("CPU", cpus, nodes) else ()
