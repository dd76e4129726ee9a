"""Finds this process's data-parallel rank."""

import json
import os
import sys
import warnings
from typing import NamedTuple

from ingest import arguments
from ingest.errors import ConfigError

_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
)
_LOCAL_SIZE_VARIABLES = (
    "LOCAL_WORLD_SIZE",
    "HOROVOD_LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
)
_SIZE_VARIABLES = (
    *(size for _, size in _RANK_VARIABLES),
    *_LOCAL_SIZE_VARIABLES,
    "SLURM_STEP_NUM_TASKS",
)
_LONE_RANK_VARIABLES = (*(rank for rank, _ in _RANK_VARIABLES), "LOCAL_RANK", "PMIX_RANK")


class Rank(NamedTuple):
    number: int
    world_size: int


ALONE = Rank(0, 1)


def given(rank: int | None, world_size: int | None) -> Rank | None:
    if rank is None and world_size is None:
        return None
    if rank is None or world_size is None:
        raise ConfigError("pass rank and world_size together, or neither")
    number = arguments.integer("rank", rank, least=0)
    size = arguments.integer("world_size", world_size, least=1)
    if number >= size:
        raise ConfigError(f"rank {number} does not exist in a world_size of {size}")
    return Rank(number, size)


def find() -> Rank | None:
    """Returns the rank that the launcher gave this process, or None if there is no sign of a
    launcher."""
    for look in (_ray_train, _torch_distributed, _variables, _tf_config):
        if found := look():
            return given(*found)
    signs = [name for name in _SIZE_VARIABLES if (_variable(name) or 0) > 1]
    signs += [name for name in _LONE_RANK_VARIABLES if (_variable(name) or 0) > 0]
    if signs:
        raise ConfigError(
            f"{signs[0]}={os.environ[signs[0]]} suggests several processes, but this one's rank "
            "cannot be found, so all would train on the same samples. Initialise "
            "torch.distributed before using the loader, or pass rank= and world_size="
        )
    return None


def local_processes() -> int:
    """Returns how many processes the launcher started on this machine."""
    for name in _LOCAL_SIZE_VARIABLES:
        if count := _variable(name):
            return count
    if "LOCAL_RANK" in os.environ:  # Lightning gives no local size; assume one machine
        return _variable("WORLD_SIZE") or 1
    return 1


def in_ray_train() -> bool:
    return _ray_train() is not None


def _variable(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    try:
        return int(text) if text else None
    except ValueError:
        raise ConfigError(f"the variable {name} must be an integer, not {text!r}") from None


def _ray_train() -> tuple[int, int] | None:
    train = sys.modules.get("ray.train")
    if train is None:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            # Outside a worker, Ray Train's first version warns, and answers rank 0 of 1.
            if (context := train.get_context()).get_experiment_name() is None:
                return None
        return context.get_world_rank(), context.get_world_size()
    except (RuntimeError, DeprecationWarning):  # outside a worker; inside a Tune trial
        return None


def _torch_distributed() -> tuple[int, int] | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def _variables() -> tuple[int, int] | None:
    for names in _RANK_VARIABLES:
        rank, size = map(_variable, names)
        if rank is not None and size is not None:
            return rank, size
    return None


def _tf_config() -> tuple[int, int] | None:
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        cluster = config.get("cluster")
        if not cluster:
            return None
        chiefs = len(cluster.get("chief", ()))
        size = chiefs + len(cluster.get("worker", ()))
        role, index = config["task"]["type"], int(config["task"]["index"])
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"TF_CONFIG gives no rank ({error!r}); pass rank= and world_size="
        ) from None
    return {"chief": (index, size), "worker": (chiefs + index, size)}.get(role, ALONE)
