"""Settles each "auto" of a pool from what is installed and which GPUs are free."""

import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

from actors.backends import BATCH_BACKENDS, installed
from ingest.errors import ConfigError
from ingest.pipeline.bound import BoundRecipe
from ingest.pipeline.pipeline import Pipeline
from ingest.pool import Pool
from ingest.runtime import ranks
from ingest.runtime.capacity import NO_CLUSTER, Capacity

_GREEDY = ("tensorflow", "jax")
"""Libraries that take nearly all memory of every GPU, and tell neither Ray nor torch."""
_log = logging.getLogger("ingest")


@dataclass(frozen=True)
class Hardware:
    installed: Sequence[str]
    """The back ends that have all they need on a GPU."""
    own_gpu: str | None
    """The rank's device, as "cuda:N"."""
    spare_gpus: float
    """Real NVIDIA GPUs of the cluster that no trainer holds."""
    cluster_may_have_gpus: bool
    avoid: tuple[str, ...] = ()
    """Nodes whose GPUs are a trainer's, although Ray takes them for free."""


@dataclass(frozen=True)
class Placement:
    backend: str
    device: str
    placement: str
    asked_for: bool
    avoid: tuple[str, ...] = ()

    def applied_to(self, pipeline: Pipeline) -> Pipeline:
        optional = not self.asked_for
        return replace(pipeline, backend=self.backend, device=self.device, optional=optional)

    def __str__(self) -> str:
        where = "the trainer's process" if self.placement == "trainer" else "workers"
        return f"the {self.backend} back end on {self.device.partition(':')[0]}, in {where}"


def choose_for(
    pool: Pool,
    recipe: BoundRecipe,
    capacity: Capacity,
    *,
    in_trainer: bool,
    destination: str | None = None,
) -> Placement:
    """Settles the pool for this recipe, and logs the choice.

    `destination` is the torch device that batches go to, if they go to one.
    """
    if recipe.settings.reduced and (pool.backend in BATCH_BACKENDS or pool.device == "cuda"):
        _log.warning("reduced_decode runs on the host, and keeps all other work there too")
    if recipe.needs_host:
        pool = Pool("cpu", workers=pool.workers)
    situation = _situation(pool, capacity, in_trainer, destination)
    has_gpu = situation.own_gpu or situation.spare_gpus
    if has_gpu and pool in (Pool(), Pool(workers=0)) and recipe.calls_user_code:
        pool = Pool("cpu")
    if capacity is NO_CLUSTER:
        pool = replace(pool, placement="trainer", gpus_per_worker=None)
    choice = choose(pool, situation)
    _log.info("decoding with %s", choice)
    return choice


def _situation(
    pool: Pool, capacity: Capacity, in_trainer: bool, destination: str | None
) -> Hardware:
    usable = installed(on_gpu=True)
    own_gpu = None
    is_taken = False
    wants_gpu = pool.device == "cuda" or pool.placement == "trainer" or pool.gpus_per_worker
    if destination and destination.startswith("cuda"):
        own_gpu = destination
    elif in_trainer and not wants_gpu and any(name in sys.modules for name in _GREEDY):
        is_taken = True
    # `auto` does not import torch for a program that has no use for it.
    elif in_trainer and usable and (wants_gpu or "torch" in sys.modules):
        from ingest.runtime.devices import rank_device

        own_gpu = str(device) if (device := rank_device()).type == "cuda" else None
    # Ray knows which GPUs the trainers use only if it started them.
    insists = pool.placement == "cluster" or pool.gpus_per_worker
    is_unknown = (is_taken or (own_gpu and not insists)) and not ranks.in_ray_train()
    avoid = (capacity.own_node,) if is_unknown and capacity.own_node else ()
    spare = capacity.spare_gpus(real_only=True, avoid=avoid)
    is_private = (own_gpu or is_taken) and not capacity.own_node
    # Nothing tells on which other nodes a launcher's ranks are.
    if is_private or (avoid and not insists and ranks.spans_machines()):
        spare = 0.0
    return Hardware(usable, own_gpu, spare, capacity.autoscales or capacity.sum("GPU") > 0, avoid)


def choose(pool: Pool, situation: Hardware) -> Placement:
    reserves = bool(pool.gpus_per_worker)
    demands_gpu = pool.device == "cuda"
    is_installed = any(pool.backend in ("auto", name) for name in situation.installed)
    allows_gpu = is_installed and pool.device != "cpu"
    if demands_gpu and not is_installed:
        raise ConfigError(
            "device='cuda' needs a GPU back end: pip install 'ray-ingest[cuda12]' or "
            "'ray-ingest[cuda13]', whichever `torch.version.cuda` starts with"
        )
    cluster_will_do = allows_gpu and pool.placement != "trainer" and pool.gpus_per_worker != 0
    own_will_do = allows_gpu and pool.placement != "cluster" and not reserves
    if cluster_will_do and situation.spare_gpus > 0:
        device, placement = "cuda:0", "cluster"  # Ray shows an actor only its own GPU
    elif own_will_do and situation.own_gpu:
        device, placement = situation.own_gpu, "trainer"
    elif cluster_will_do and demands_gpu and situation.cluster_may_have_gpus:
        device, placement = "cuda:0", "cluster"
    elif demands_gpu:
        whose = {"trainer": "this rank has", "cluster": "the cluster has"}
        raise ConfigError(
            f"device='cuda', but {whose.get(pool.placement, 'this rank and the cluster have')} "
            "no GPU; use device='cpu' or 'auto'"
        )
    else:
        device = "cpu"
        placement = "trainer" if pool.placement == "trainer" else "cluster"
    backend = pool.backend
    if backend == "auto":
        backend = "cpu" if device == "cpu" else situation.installed[0]
    asked_for = demands_gpu or pool.backend != "auto"
    return Placement(
        backend, device, placement, asked_for, situation.avoid if device != "cpu" else ()
    )
