"""Settles each "auto" of a pool from what is installed and which GPUs are free."""

from collections.abc import Sequence
from dataclasses import dataclass

from actors.worker import Worker
from ingest.errors import ConfigError
from ingest.pool import Pool
from ingest.recipes import Recipe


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

    def worker(self, recipe: Recipe) -> Worker:
        return recipe._worker(self.backend, self.device, not self.asked_for)

    def __str__(self) -> str:
        where = "the trainer's process" if self.placement == "trainer" else "Ray workers"
        return f"the {self.backend} back end on {self.device.partition(':')[0]}, in {where}"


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
