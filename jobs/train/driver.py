"""Starts the trainers through Ray Train, and collects the result."""

import argparse
import logging
import math
import os
import signal
import tempfile
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

import ray
from ray.train import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig

from ingest import ClusterError, ConfigError, cluster
from ingest.cluster import Capacity, nodes_without
from ingest.tools import Output, connect
from jobs.train import checkpoints, monitor, rank, report, run_folder, trained_on
from jobs.train.clean_exit import CleanExit
from jobs.train.engine import engine_of
from jobs.train.job import Job

_RESTARTS, _ELASTIC_RESTARTS = 5, 100
_RESIZE_SECONDS = 15
_log = logging.getLogger("ingest")


def launch(job: Job, options: argparse.Namespace) -> tuple[dict[str, Any], bytes]:
    """Trains, and returns the result and the last weights."""
    steps = len(job.loader(job.train, train=True, rank=0, world_size=job.trainers[1]))
    engine, output = engine_of(job.framework), job.output
    assert output is not None
    engine.check(job)
    # Each checkpoint waits for the controller's next poll, which is 2 s away by default.
    os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.25")
    with output.claimed():
        run_folder.prepare(job, output)
        trained_on.record(job, output)
        _log.info("%s", _plan(job, steps))
        connect(options.data)
        if options.output:
            output.require_shared()
        elif _is_shared(output):
            _log.info("writing to %s; pass that as --output to continue the run later", output)
        else:
            _log.info("%s is written at the end. Only a shared --output can be continued", output)
            job = replace(job, output=None)
        result, weights = _train(job, output, options.trainer_resource)
        output.publish(engine.WEIGHTS, weights)
        run_folder.remove_abandoned_checkpoints(output)
        there = output.listing().files
    best = checkpoints.best_weights(job.framework)
    files = {"model": engine.WEIGHTS, "best_model": best, "report": report.PAGE}
    paths = {key: str(output.below(name)) if name in there else None for key, name in files.items()}
    return result | paths, weights


def _plan(job: Job, steps: int) -> str:
    """Describes the run's samples and steps, for the first lines of its log."""
    plan = f"training on {len(job.train):,} samples"
    if job.classes:
        plan += f" of {len(job.classes):,} classes"
    if job.validation:
        plan += f", validating on {len(job.validation):,}"
    word = "steps" if steps > 1 else "step"
    plan += f"\nan epoch has {steps:,} {word} of {job.global_batch:,} samples"
    if job.trainers[1] > 1:
        plan += f", {job.batch_size} for each of {job.trainers[1]} trainers"
    if (rest := len(job.train) - steps * job.global_batch) > 0:
        plan += f"; it leaves out {rest:,}, which change from epoch to epoch"
    return plan


def _is_shared(output: Output) -> bool:
    """Whether every node that may train sees this folder of the driver's disk."""
    return cluster.is_private() or not (cluster.survey().autoscales or nodes_without(output.folder))


def _train(job: Job, output: Output, resources: list[str]) -> tuple[dict[str, Any], bytes]:
    engine, board = engine_of(job.framework), monitor.create_board()
    scaling = _scaling(job, resources)
    restarts = _ELASTIC_RESTARTS if job.is_elastic else _RESTARTS
    with tempfile.TemporaryDirectory(prefix="ingest-train-") as scratch:
        folder = job.output or Output.at(scratch)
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
                callbacks=[CleanExit()],
            ),
        )
        failure = None
        try:
            with monitor.progress_bar(board, job.epochs):
                checkpoint = _fit(trainer).checkpoint
        except ray.train.TrainingFailedError as error:
            failure = ClusterError(f"training failed {restarts + 1} times, last with: {error}")
        finally:
            for name, content in () if job.output else ray.get(board.published.remote()).items():
                output.publish(name, content)
    status = ray.get(board.read.remote())
    if failure := status.error or failure:
        raise failure
    if job.output:
        return status.result, replace(output, folder=checkpoint.path).read(engine.WEIGHTS)
    return status.result, ray.get(board.kept.remote())[engine.WEIGHTS]


def _fit(trainer: Any) -> Any:
    handler = signal.getsignal(signal.SIGINT)
    try:
        return trainer.fit()
    except SystemExit:  # how Ray Train answers Ctrl-C, with the status 0
        raise KeyboardInterrupt from None
    finally:
        signal.signal(signal.SIGINT, handler)


def _scaling(job: Job, resources: list[str]) -> ScalingConfig:
    """Returns what the trainers reserve: at most half of the free CPUs, as decoding needs some."""
    found, (least, most) = cluster.survey(), job.trainers
    asked = f"--trainers {least}:{most}" if job.is_elastic else f"--trainers {least}"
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
        size = {"num_workers": job.trainers, "elastic_resize_monitor_interval_s": _RESIZE_SECONDS}
        if size.keys() - {field.name for field in fields(ScalingConfig)}:
            raise ConfigError(f"{asked} needs elastic training, which Ray {ray.__version__} lacks")
    return ScalingConfig(**size, use_gpu="GPU" in needs, resources_per_worker=each)


def _half_of_each_node(found: Capacity, needs: set[str], most: int) -> Iterator[float]:
    """Yields for each node the CPUs of one trainer, if trainers took half of that node.

    An elastic run may be left with any one node.
    """
    for cpus, *others in zip(*map(found.free, ["CPU", *needs]), strict=True):
        if cpus and (trainers := math.floor(min([most, *others]))):
            yield max(1, math.floor(50 * cpus / trainers)) / 100
