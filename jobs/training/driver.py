"""Starts the trainers through Ray Train, and collects the result."""

import argparse
import math
import os
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any

import ray
from ray.train import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig

from ingest import ClusterError, ConfigError
from ingest.runtime import cluster
from ingest.runtime.capacity import Capacity
from jobs.options import connect
from jobs.outputs import Output
from jobs.training import checkpoints, monitor, rank, report
from jobs.training.engine import engine_of
from jobs.training.job import Job

_RESTARTS, _ELASTIC_RESTARTS = 5, 100
_RESIZE_SECONDS = 15


def launch(job: Job, options: argparse.Namespace) -> tuple[dict[str, Any], bytes | None]:
    """The result, and the weights if the job keeps any."""
    job.loader(job.train, train=True, rank=0, world_size=job.workers[1])  # can a step fill?
    engine = engine_of(job.framework)
    engine.check(job)
    # Each checkpoint waits for the controller's next poll, which is 2 s away by default.
    os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.25")
    with _claimed(job.output) as folder:
        connect(options.data)
        if job.output:
            job.output.require_shared()
        board = monitor.create_board()
        scaling = _scaling(job, options.trainer_resource)
        restarts = _ELASTIC_RESTARTS if job.is_elastic else _RESTARTS
        trainer = engine.ray_trainer(
            rank.train,
            train_loop_config={"job": job, "board": board},
            scaling_config=scaling,
            use_gpu=scaling.use_gpu,
            run_config=RunConfig(
                name=checkpoints.FOLDER,
                storage_path=folder.folder,
                storage_filesystem=folder.filesystem,
                failure_config=FailureConfig(max_failures=restarts),
                checkpoint_config=CheckpointConfig(num_to_keep=2),
            ),
        )
        failure = None
        with monitor.progress_bar(board, job.epochs):
            try:
                checkpoint = _fit(trainer).checkpoint
            except ray.train.TrainingFailedError as error:
                failure = ClusterError(f"training failed {restarts + 1} times, last with: {error}")
        status = ray.get(board.read.remote())
        if failure := status.error or failure:
            raise failure
        if not job.output:
            kept = ray.get(board.kept.remote())
            return {**status.result, **dict.fromkeys(("model", "best_model", "report"))}, kept.get(
                engine.WEIGHTS
            )
        weights = replace(folder, folder=checkpoint.path).read(engine.WEIGHTS)
        folder.write(engine.WEIGHTS, weights)
        there = folder.listing().files
    best = checkpoints.best_weights(job.framework)
    files = {"model": engine.WEIGHTS, "best_model": best, "report": report.PAGE}
    paths = {key: str(folder.below(name)) if name in there else None for key, name in files.items()}
    return {**status.result, **paths}, weights


def _fit(trainer: Any) -> Any:
    handler = signal.getsignal(signal.SIGINT)
    try:
        return trainer.fit()
    except SystemExit:  # how Ray Train answers Ctrl-C, with the status 0
        raise KeyboardInterrupt from None
    finally:
        signal.signal(signal.SIGINT, handler)


@contextmanager
def _claimed(output: Output | None) -> Iterator[Output]:
    if output is None:
        with tempfile.TemporaryDirectory(prefix="ingest-train-") as folder:
            yield Output.at(folder)
    else:
        with output.claimed():
            yield output


def _scaling(job: Job, resources: list[str]) -> ScalingConfig:
    """Trainers reserve at most half of the free CPUs, which leaves the rest to decoding."""
    found, (least, most) = cluster.survey(), job.workers
    asked = f"--workers {least}:{most}" if job.is_elastic else f"--workers {least}"
    gpus = sum(map(math.floor, found.free("GPU"))) if found.spare_gpus(real_only=True) else 0
    cpus = math.floor(100 * min(1, sum(found.free("CPU")) / 2 / least)) / 100
    if not found.autoscales:
        if 0 < gpus < least:
            raise ClusterError(f"{asked} needs a GPU each, but {found.arithmetic('GPU')}")
        for name in resources:
            if sum(map(math.floor, found.free(name))) < least:
                raise ClusterError(f"{asked} needs a {name} each, but {found.arithmetic(name)}")
        if cpus < 0.1:
            raise ClusterError(
                f"{asked} needs {0.2 * least:g} free CPUs, half of them for decoding, "
                f"but {found.arithmetic('CPU')}"
            )
    needs = {*resources, "GPU"} if gpus else {*resources}
    cpus = cpus if cpus >= 0.1 else 1
    if job.is_elastic:
        cpus = min([cpus, *_half_of_each_node(found, needs, most)])
    each = {"CPU": cpus} | {name: 1 for name in resources if name != "GPU"}
    size: dict[str, Any] = {"num_workers": least}
    if job.is_elastic:
        size = {"num_workers": job.workers, "elastic_resize_monitor_interval_s": _RESIZE_SECONDS}
        if size.keys() - {field.name for field in fields(ScalingConfig)}:
            raise ConfigError(f"{asked} needs elastic training, which Ray {ray.__version__} lacks")
    return ScalingConfig(**size, use_gpu="GPU" in needs, resources_per_worker=each)


def _half_of_each_node(found: Capacity, needs: set[str], most: int) -> Iterator[float]:
    """Per trainer that fits on it, since an elastic run may be left with that node alone."""
    for cpus, *others in zip(*map(found.free, ["CPU", *needs]), strict=True):
        if cpus and (trainers := math.floor(min([most, *others]))):
            yield max(1, math.floor(50 * cpus / trainers)) / 100
