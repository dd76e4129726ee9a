"""Runs each file in examples/ as its docstring says, and checks what every rank saw."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import ray

import ingest
from ingest.order.stream import Stream
from tests.support.helpers import SMALL, ids_of
from tests.support.processes import BIN, REPOSITORY, run
from tests.support.unreliable import free_port

EXAMPLES = REPOSITORY / "examples"
TORCHRUN = [BIN / "torchrun", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
FIRST, SECOND = (Stream(100, 0, True).at(np.arange(96) + 100 * e)[0].tolist() for e in range(2))


def seen(done):
    return {
        int(r): json.loads(ids) for r, ids in re.findall(r"rank (\d) saw (\[.*?\])", done.stdout)
    }


def dealt_to_two(ids):
    return {0: ids[0::2], 1: ids[1::2]}


def test_single_process(photos, shared_ray):
    done = run(sys.executable, EXAMPLES / "single_process.py", photos, RAY_ADDRESS=shared_ray)
    assert seen(done) == {0: FIRST}


@pytest.mark.slow
def test_explicit_ranks(photos, shared_ray):
    done = run(sys.executable, EXAMPLES / "explicit_ranks.py", photos, RAY_ADDRESS=shared_ray)
    assert seen(done) == dealt_to_two(FIRST)


@pytest.mark.slow
def test_torchrun_on_an_existing_cluster(photos, shared_ray):
    done = run(*TORCHRUN, EXAMPLES / "with_torchrun.py", photos, RAY_ADDRESS=shared_ray)
    assert seen(done) == dealt_to_two(FIRST)


@pytest.mark.slow
def test_jax(cifar, shared_ray):
    done = run(sys.executable, EXAMPLES / "with_jax.py", cifar / "test", RAY_ADDRESS=shared_ray)
    assert float(done.stdout.split()[-1]) < np.log(10)


@pytest.mark.slow
def test_keras(photos, no_ray):
    assert (
        "predicted 100 after 3 epochs"
        in run(sys.executable, EXAMPLES / "with_keras.py", photos).stdout
    )


@pytest.mark.slow
def test_tensorflow_workers_under_tf_config(photos, shared_ray):
    cluster = {"worker": [f"127.0.0.1:{free_port()}" for _ in range(2)]}

    def worker(index):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        example = EXAMPLES / "with_tensorflow_workers.py"
        return seen(run(sys.executable, example, photos, TF_CONFIG=config, RAY_ADDRESS=shared_ray))

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(worker, range(2))
    assert first | second == dealt_to_two(FIRST + SECOND)


@pytest.mark.slow
def test_torchrun_without_a_cluster(photos, no_ray):
    assert seen(run(*TORCHRUN, EXAMPLES / "with_torchrun.py", photos)) == dealt_to_two(FIRST)


@pytest.mark.slow
def test_ray_train(photos, shared_ray):
    command = [sys.executable, EXAMPLES / "with_ray_train.py", photos]
    assert seen(run(*command, RAY_ADDRESS=shared_ray, RAY_DEDUP_LOGS="0")) == dealt_to_two(FIRST)


@pytest.mark.slow
def test_ray_train_with_datasets(photos, shared_ray):
    command = [sys.executable, EXAMPLES / "with_ray_datasets.py", photos]
    done = run(*command, RAY_ADDRESS=shared_ray, RAY_DEDUP_LOGS="0")
    assert sorted(seen(done)[0] + seen(done)[1]) == sorted(FIRST)
    assert re.findall(r"decoded (\d+) files", done.stdout) == ["50", "50"]


@pytest.mark.slow
@pytest.mark.parametrize("steps", [3, 12])
def test_lightning_resumes_from_its_own_checkpoint(photos, shared_ray, tmp_path, steps):
    command = [sys.executable, EXAMPLES / "with_lightning.py", photos, tmp_path]
    before = seen(run(*command, "--max-steps", steps, RAY_ADDRESS=shared_ray))
    after = seen(run(*command, RAY_ADDRESS=shared_ray))
    assert len(before[0]) == 4 * steps
    assert {rank: before[rank] + after[rank] for rank in before} == dealt_to_two(FIRST + SECOND)


@pytest.mark.slow
def test_accelerate(photos, shared_ray, tmp_path):
    done = run(*TORCHRUN, EXAMPLES / "with_accelerate.py", photos, tmp_path, RAY_ADDRESS=shared_ray)
    assert seen(done) == dealt_to_two(FIRST)


@pytest.mark.slow
def test_two_tune_trials_share_one_cluster(source, shared_ray, tmp_path):
    from ray import tune

    def trial(config):
        with ingest.Loader(source, SMALL, batch_size=8, seed=config["seed"]) as loader:
            return {"ids": ids_of(loader)}

    results = tune.Tuner(
        tune.with_resources(trial, {"CPU": 0.5}),
        param_space={"seed": tune.grid_search([0, 1])},
        run_config=tune.RunConfig(storage_path=str(tmp_path), verbose=0),
    ).fit()
    ids = {result.config["seed"]: result.metrics["ids"] for result in results}
    assert ids == {0: FIRST, 1: Stream(100, 1, True).at(np.arange(96))[0].tolist()}


@pytest.mark.slow
def test_trainers_that_hold_every_cpu_get_the_arithmetic(source, shared_ray, tmp_path):
    from ray.train.torch import TorchTrainer

    def train():
        next(iter(ingest.Loader(source, SMALL, batch_size=8)))

    trainer = TorchTrainer(
        train,
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=str(tmp_path)),
    )
    with pytest.raises(ray.train.TrainingFailedError, match=r"ClusterError.*2 CPUs.*leaves 0"):
        trainer.fit()
