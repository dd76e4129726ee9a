"""Settles each "auto" of a pool from what is installed and which GPUs are free."""

import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

from actors.worker import Worker
from ingest.errors import ConfigError
from ingest.pool import Pool, installed_backends
from ingest.recipes.bound import BoundRecipe
from ingest.recipes.probing import suits_a_gpu
from ingest.runtime.capacity import NO_CLUSTER, Capacity

_log = logging.getLogger("ingest")


@dataclass(frozen=True)
class Situation:
    installed: Sequence[str]
    own_gpu: str | None
    """The rank's device, as "cuda:N"."""
    spare_gpus: float
    """Real NVIDIA GPUs of the cluster that no trainer holds."""
    cluster_may_have_gpus: bool


@dataclass(frozen=True)
class Choice:
    backend: str
    device: str
    placement: str
    asked_for: bool

    def worker(self, recipe: BoundRecipe) -> Worker:
        return recipe.worker(self.backend, self.device, not self.asked_for)

    def __str__(self) -> str:
        where = "the trainer's process" if self.placement == "trainer" else "Ray workers"
        return f"the {self.backend} back end on {self.device.partition(':')[0]}, in {where}"


def choose_for(pool: Pool, recipe: BoundRecipe, capacity: Capacity, *, in_trainer: bool) -> Choice:
    own_gpu, installed = None, installed_backends()
    is_unset = pool in (Pool(), Pool(workers=0))
    if recipe.schema.lead.samples != "images" or recipe.settings.reduced:
        pool = Pool("cpu", workers=pool.workers)  # every back end leaves these to the host
    elif is_unset and not suits_a_gpu(recipe, antialiases="dali" in installed):
        pool = Pool("cpu")
    # `auto` does not import torch for a program that has no use for it.
    wants_gpu = pool.device == "cuda" or pool.placement == "trainer"
    if in_trainer and "torch" in installed and (wants_gpu or "torch" in sys.modules):
        from ingest.runtime.devices import rank_device

        own_gpu = str(device) if (device := rank_device()).type == "cuda" else None
    if capacity is NO_CLUSTER:
        pool = replace(pool, placement="trainer", gpus_per_worker=None)
    # A private Ray does not know that the launcher's processes train on the GPUs it sees.
    spare = 0.0 if own_gpu and not capacity.own_node else capacity.spare_gpus(real_only=True)
    possible = capacity.autoscales or capacity.sum("GPU") > 0
    choice = choose(pool, Situation(installed, own_gpu, spare, possible))
    _log.info("decoding with %s", choice)
    return choice


def choose(pool: Pool, situation: Situation) -> Choice:
    reserves = bool(pool.gpus_per_worker)
    demands_gpu = pool.device == "cuda"
    allows_gpu = pool.backend != "cpu" and pool.device != "cpu" and bool(situation.installed)
    if demands_gpu and not situation.installed:
        raise ConfigError(
            "device='cuda' needs a GPU back end: pip install 'ray-ingest[dali]' "
            "or 'ray-ingest[torch]'"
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
        device, placement = "cpu", "trainer" if pool.placement == "trainer" else "cluster"
    backend = pool.backend
    if backend == "auto":
        backend = "cpu" if device == "cpu" else situation.installed[0]
    return Choice(backend, device, placement, asked_for=demands_gpu or pool.backend != "auto")
