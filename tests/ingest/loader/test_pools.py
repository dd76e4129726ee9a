"""Actor pools on logical GPUs, and decoding in the trainer. The back ends run on the CPU."""

import logging
import os
import shutil
import signal
import time

import numpy as np
import pytest
import ray
import torch

import ingest
from actors import backends
from ingest import transforms as T
from tests.support.helpers import SMALL, SMALL_EVAL, epoch_of, ids_of, ranks, render
from tests.support.processes import wait_until

pytestmark = pytest.mark.usefixtures("shared_ray", "ray_executor")


@pytest.fixture(params=backends.installed())
def backend(request):
    return request.param


def pool(backend="torch", **options):
    return ingest.Pool(backend, device="cpu", **options)


def decode_actors():
    actors = ray._private.state.actors(actor_state_name="ALIVE").values()
    return [actor["Pid"] for actor in actors if "IngestDecode" in actor["ActorClassName"]]


def wait_for_free(gpus):
    def free():
        available = ray.available_resources()
        return round(available.get("GPU", 0), 3), available.get("CPU")

    wait_until(lambda: free() == (gpus, 2), 60)


@pytest.mark.slow
def test_pools_share_a_gpu_survive_a_kill_and_give_it_back(source, backend):
    half = pool(backend, gpus_per_worker=0.5)
    with (
        ranks(1, source, SMALL, batch_size=5, pool=half) as training,
        ingest.Loader(source, SMALL_EVAL, batch_size=32, pool=half) as validation,
    ):
        expected = [epoch_of(training) for _ in range(12)]
        (victim,) = decode_actors()
        images = np.concatenate([batch["image"] for batch in validation])
        assert np.array_equal(images, render(source, SMALL_EVAL, on=(backend, "cpu")))
        wait_for_free(gpus=0)
        with pytest.raises(ingest.ClusterError, match=r"need 0.5 GPU each.*1 GPUs.*leaves 0"):
            next(iter(ingest.Loader(source, SMALL, batch_size=5, pool=half)))
        training[0].set_epoch(0)
        next(iter(training[0]))
        assert victim in decode_actors()  # a seek keeps the pool
        os.kill(victim, signal.SIGKILL)
        assert [epoch_of(training) for _ in range(12)] == expected
    wait_for_free(gpus=1)
    with ingest.Loader(source, SMALL, batch_size=5) as on_cpu:
        assert ids_of(on_cpu) == [sample for sample, _ in expected[0]]


@pytest.mark.slow
def test_a_pool_grows_with_demand_and_shrinks_when_paused(source):
    slow = ingest.Recipe([T.Resize((8, 8)), T.Map(lambda sample, rng: time.sleep(0.02) or sample)])
    options = {"pool": pool(workers=(1, 3), gpus_per_worker=0.25), "steps_per_epoch": 10**6}
    with ingest.Loader(source, slow, batch_size=10, **options) as loader:
        batches = iter(loader)
        wait_until(lambda: next(batches) and len(decode_actors()) == 3)
        wait_for_free(gpus=0.75)
        assert len(decode_actors()) == 1 and next(batches)


def test_trainer_placement_gives_the_back_ends_batches(photos, backend, tmp_path):
    folder = shutil.copytree(photos, tmp_path / "photos")
    (folder / "class3/bad.jpg").write_text("<html>")
    source = ingest.open(folder)
    expected = render(source, SMALL_EVAL, range(100), on=(backend, "cpu"))
    options = {"last": "pad", "max_errors": 1, "pool": pool(backend, placement="trainer")}
    with ingest.Loader(source, SMALL_EVAL, batch_size=16, **options) as loader:
        arrays = np.concatenate([batch["image"] for batch in loader])
        tensors = torch.cat([batch["image"] for batch in loader.torch("cpu")])
        assert not decode_actors() and len(loader.errors) == 1
    assert np.array_equal(arrays[:100], expected) and np.array_equal(tensors, arrays)
    assert np.array_equal(arrays[100], expected[96]) and not arrays[101:].any()


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_map_runs_in_the_trainers_process(source, backend):
    recipe = ingest.Recipe([T.CenterCrop(4), T.Map(lambda s, rng: {**s, "pid": os.getpid()})])
    with ingest.Loader(
        source, recipe, batch_size=50, pool=pool(backend, placement="trainer")
    ) as it:
        assert {pid for batch in it for pid in batch["pid"]} == {os.getpid()}


def test_threads_receive_only_the_next_few_blocks(source):
    options = {"pool": pool(placement="trainer"), "steps_per_epoch": 1000}
    with ingest.Loader(source, SMALL, batch_size=32, **options) as loader:
        batches = iter(loader)
        assert len(next(batches)["image"]) == 32 and loader.stats()["device_share"] == 1
        prefetcher = loader.stepper._prefetcher
        sent = [task.handle for task in prefetcher.tasks]
        received = [prefetcher.executor._receiver._received.get(handle) for handle in sent]
        wait_until(lambda: received[3].done() and all(handle.done() for handle in sent))
        assert len(sent) > 4 and not any(received[4:])


def test_auto_ignores_logical_gpus_and_logs_one_line(source, caplog):
    if torch.cuda.is_available():
        pytest.skip("this machine has a real GPU")
    with caplog.at_level(logging.INFO, "ingest"), ingest.Loader(source, SMALL, batch_size=50) as it:
        list(it), list(it)
    ours = [record.message for record in caplog.records if record.name == "ingest"]
    assert ours == ["decoding with the cpu back end on cpu, in workers"]


@pytest.mark.slow
def test_cuda_on_a_gpu_that_is_only_logical_is_explained(source):
    if torch.cuda.is_available():
        pytest.skip("this machine has a real GPU")
    loader = ingest.Loader(source, SMALL, batch_size=5, pool=ingest.Pool("dali", device="cuda"))
    with pytest.raises(
        ingest.ClusterError, match=r"dali back end does not work on cuda.*Pool\('cpu'\)"
    ):
        next(iter(loader))


def test_a_ray_dataset_decodes_in_an_actor_pool(source):
    loader = ingest.Loader(source, SMALL_EVAL, batch_size=5, pool=pool("dali", gpus_per_worker=0.5))
    images = [row["image"] for row in loader.to_ray_dataset().take_all()]
    assert np.array_equal(images, render(source, SMALL_EVAL, on=("dali", "cpu")))
    wait_for_free(gpus=1)
