"""Starts the trainers through Ray Train, and collects the result."""

import math
import os
import shutil
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock
import ray
from ray.train import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig

from ingest import ClusterError, ConfigError
from ingest.runtime import capacity
from jobs.options import connect
from jobs.training import monitor, rank
from jobs.training.engine import engine_of
from jobs.training.job import Job

_RESTARTS = 5
_RUN_FOLDER = "checkpoints"


def launch(job: Job, workers: int) -> dict[str, Any]:
    job.loader(job.train, train=True, rank=0, world_size=workers)  # raises if a step cannot fill
    engine = engine_of(job.framework)
    engine.check(job)
    # Each checkpoint waits for the controller's next poll, which is 2 s away by default.
    os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.25")
    with _output_folder(job.output) as folder:
        connect()
        board = monitor.create_board()
        scaling = _scaling(workers)
        trainer = engine.ray_trainer(
            rank.train,
            train_loop_config={"job": replace(job, output=job.output and folder), "board": board},
            scaling_config=scaling,
            use_gpu=scaling.use_gpu,
            run_config=RunConfig(
                name=_RUN_FOLDER,
                storage_path=folder,
                failure_config=FailureConfig(max_failures=_RESTARTS),
                checkpoint_config=CheckpointConfig(num_to_keep=2),
            ),
        )
        failure = None
        with monitor.progress_bar(board, job.epochs):
            try:
                checkpoint = _fit(trainer).checkpoint
            except ray.train.TrainingFailedError as error:
                failure = ClusterError(f"training failed {_RESTARTS + 1} times, last with: {error}")
        status = ray.get(board.read.remote())
        if failure := status.error or failure:
            raise failure
        weights = _publish_weights(checkpoint.path, folder, engine.WEIGHTS) if job.output else None
    return {**status.result, "workers": workers, "model": weights}


def _fit(trainer: Any) -> Any:
    handler = signal.getsignal(signal.SIGINT)
    try:
        return trainer.fit()
    except SystemExit:  # how Ray Train answers Ctrl-C, with the status 0
        raise KeyboardInterrupt from None
    finally:
        signal.signal(signal.SIGINT, handler)


@contextmanager
def _output_folder(output: str | None) -> Iterator[str]:
    if output is None:
        with tempfile.TemporaryDirectory(prefix="ingest-train-") as folder:
            yield folder
        return
    if "://" in output:
        raise ConfigError(f"--output {output}: only local and mounted folders can be written")
    folder = os.path.abspath(os.path.expanduser(output))
    lock = filelock.FileLock(os.path.join(folder, ".lock"), blocking=False)
    try:
        os.makedirs(folder, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise ConfigError(f"another run is writing to {folder}; choose another --output") from None
    except OSError as error:
        raise ConfigError(f"cannot write to --output {folder}: {error.strerror}") from None
    try:
        yield folder
    finally:
        lock.release()


def _scaling(workers: int) -> ScalingConfig:
    """Trainers reserve at most half of the free CPUs, which leaves the rest to decoding."""
    found = capacity.survey()
    gpus = sum(map(math.floor, found.free("GPU"))) if found.spare_gpus(real_only=True) else 0
    if 0 < gpus < workers and not found.autoscales:
        raise ClusterError(f"--workers {workers} needs a GPU each, but {found.arithmetic('GPU')}")
    cpus = math.floor(100 * min(1, sum(found.free("CPU")) / 2 / workers)) / 100
    if cpus < 0.1 and not found.autoscales:
        raise ClusterError(
            f"--workers {workers} needs {0.2 * workers:g} free CPUs, half of them for decoding, "
            f"but {found.arithmetic('CPU')}"
        )
    resources = {"CPU": cpus if cpus >= 0.1 else 1}
    return ScalingConfig(num_workers=workers, use_gpu=gpus > 0, resources_per_worker=resources)


def _publish_weights(checkpoint: str, folder: str, name: str) -> str:
    target, partial = Path(folder, name), Path(folder, f".{name}")
    shutil.copyfile(Path(checkpoint, name), partial)
    return str(partial.replace(target))
