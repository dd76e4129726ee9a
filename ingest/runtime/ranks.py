"""Finds this process's data-parallel rank, and its part of the machine."""

import json
import multiprocessing
import os
import re
import sys
import warnings
from contextlib import suppress
from typing import Any, NamedTuple

import psutil

from ingest import arguments
from ingest.errors import ConfigError

_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
)
# Scripts often copy MPI's numbers into torchrun's variables, so those come last.
_LOCAL_SIZE_VARIABLES = (
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "HOROVOD_LOCAL_SIZE",
    "LOCAL_WORLD_SIZE",
)
_LOCAL_RANK_VARIABLES = (
    "LOCAL_RANK",
    "HOROVOD_LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "SLURM_LOCALID",
)
_LIGHTNING = ("lightning", "lightning_fabric", "pytorch_lightning")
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
    """Returns the rank that the launcher gave this process, or None if there is no launcher."""
    for look in (_ray_train, _torch_distributed, _variables, _tf_config):
        if found := look():
            return given(*found)
    if "NODE_RANK" in os.environ and any(name in sys.modules for name in _LIGHTNING):
        # Lightning's first process knows no world size before `fit`, and all must agree with it.
        return None
    if found := _slurm():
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


def cores() -> int:
    """Returns how many cores this rank may use.

    The ranks of a machine divide the cores of the process that launched them. Cores that it has
    bound this rank to are therefore not divided again.
    """
    from joblib import cpu_count  # heeds a container's quota

    count, launcher = _local_ranks()
    usable, own = cpu_count(), _allowed_cores(psutil.Process())
    shared = usable if usable < own else _allowed_cores(launcher)
    shared = min(shared, _variable("SLURM_CPUS_ON_NODE") or shared)
    return max(1, min(usable, shared // count))


def local_processes() -> int:
    """Returns how many ranks the launcher started on this machine."""
    return _local_ranks()[0]


def spans_machines() -> bool:
    """Whether some of the launcher's ranks run on another machine."""
    _, size = _torch_distributed() or _variables() or _tf_config() or _slurm() or ALONE
    return size > _local_ranks()[0]


def local_rank() -> int | None:
    """Returns this rank's number on its machine, if the launcher gives one."""
    return next((n for n in map(_variable, _LOCAL_RANK_VARIABLES) if n is not None), None)


def process_group() -> Any:
    """Returns the module `torch.distributed` if it is initialised, or else None."""
    distributed = sys.modules.get("torch.distributed")
    is_ready = distributed and distributed.is_available() and distributed.is_initialized()
    return distributed if is_ready else None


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
    if distributed := process_group():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def _variables() -> tuple[int, int] | None:
    for names in _RANK_VARIABLES:
        rank, size = map(_variable, names)
        if rank is not None and size is not None:
            return rank, size
    return None


def _slurm() -> tuple[int, int] | None:
    """Returns the rank of a task of `srun`. A batch script has SLURM_NTASKS too, but runs once."""
    rank = _variable("SLURM_PROCID")
    size = _variable("SLURM_STEP_NUM_TASKS") or 1
    # The processes that a task starts all inherit its number.
    is_started_by_task = (
        multiprocessing.parent_process()
        or "RAY_RAYLET_PID" in os.environ
        or local_rank() != _variable("SLURM_LOCALID")
    )
    return None if rank is None or size == 1 or is_started_by_task else (rank, size)


def _tf_config() -> tuple[int, int] | None:
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        cluster = config.get("cluster")
        if not cluster:
            return None
        chiefs = len(cluster.get("chief", ()))
        size = chiefs + len(cluster.get("worker", ()))
        role = config["task"]["type"]
        index = int(config["task"]["index"])
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"TF_CONFIG gives no rank ({error!r}); pass rank= and world_size="
        ) from None
    return {"chief": (index, size), "worker": (chiefs + index, size)}.get(role, ALONE)


def _local_ranks() -> tuple[int, psutil.Process]:
    """Returns the number of ranks on this machine, and the process that started them."""
    if (count := _slurm_tasks_here()) > 1:
        return count, _setter_of("SLURM_STEP_TASKS_PER_NODE")
    for name in _LOCAL_SIZE_VARIABLES:
        if (count := _variable(name) or 1) > 1:
            return count, _setter_of(name)
    # Lightning and `torch.multiprocessing.spawn` give no count, so their processes are counted.
    own = psutil.Process()
    if parent := multiprocessing.parent_process():
        size = (_torch_distributed() or _variables() or ALONE)[1]
        count = 0
        for sibling in psutil.Process(parent.pid).children() if size > 1 else ():
            with suppress(psutil.Error):
                count += sibling.cmdline()[-1:] == own.cmdline()[-1:]
        return max(1, min(size, count)), own
    if "LOCAL_RANK" in os.environ:
        launcher = _setter_of("LOCAL_RANK")
        numbers = {_first_value(child, "LOCAL_RANK") for child in launcher.children()}
        return len(numbers - {None, "0"}) + 1, launcher
    return 1, own


def _slurm_tasks_here() -> int:
    """Reads a list such as "4(x2),3", which has a count for each node of the step."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(count) for count, nodes in groups for _ in range(int(nodes or 1))]
    node = _variable("SLURM_NODEID") or 0
    return counts[node] if node < len(counts) else 1


def _setter_of(name: str) -> psutil.Process:
    """Returns the nearest of this process and its ancestors that began without the variable."""
    process = psutil.Process()
    while _first_value(process, name) is not None and (parent := process.parent()):
        process = parent
    return process


def _first_value(process: psutil.Process, name: str) -> str | None:
    """Returns the value that a variable had when the process began."""
    try:
        return process.environ().get(name)
    except psutil.Error:  # it has ended, or is another user's, as SLURM's daemon is
        return None


def _allowed_cores(process: psutil.Process) -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    return len(os.sched_getaffinity(process.pid)) if has_affinity else os.cpu_count() or 1
