"""Whole loaders and `ingest train` on a real GPU."""

import json
import logging
import sys

import numpy as np
import pytest
import torch

import ingest
from actors import backends
from tests.support.helpers import render
from tests.support.processes import run

pytest.importorskip("ray")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
EVALUATION = ingest.recipes.imagenet(train=False, size=64)


@pytest.fixture
def train(data):
    return ingest.open(data / "imagenet", split="train")


def images_on_gpu(loader):
    batches = list(loader.torch("cuda"))
    assert all(value.is_cuda for batch in batches for value in batch.values())
    assert batches[0]["image"].is_contiguous(memory_format=torch.channels_last)
    return torch.cat([batch["image"] for batch in batches]).cpu().numpy()


def test_host_batches_reach_the_gpu_unchanged(shared_ray, train):
    with ingest.Loader(train, EVALUATION, batch_size=8, pool=ingest.Pool("cpu")) as loader:
        assert np.array_equal(images_on_gpu(loader), render(train, EVALUATION))


@pytest.mark.parametrize("placement", ["cluster", "trainer"])
@pytest.mark.parametrize("backend", backends.installed())
def test_every_placement_gives_its_back_ends_pixels(shared_ray, train, backend, placement):
    pool = ingest.Pool(backend, device="cuda", placement=placement)
    expected = render(train, EVALUATION, on=(backend, "cuda:0"))
    with ingest.Loader(train, EVALUATION, batch_size=8, pool=pool) as loader:
        for _ in range(3):
            assert np.array_equal(images_on_gpu(loader), expected)
        assert np.array_equal(np.concatenate([batch["image"] for batch in loader]), expected)


def test_batches_stay_right_while_the_trainers_stream_lags(shared_ray, train):
    pool = ingest.Pool(device="cuda", placement="trainer")
    with ingest.Loader(train, EVALUATION, batch_size=41, pool=pool) as loader:
        sums = []
        for _ in range(20):
            torch.cuda._sleep(50_000_000)
            sums.append(torch.stack([batch["image"].sum() for batch in loader.torch("cuda")]))
    assert all(torch.equal(later, sums[0]) for later in sums)


def test_auto_finds_the_gpu(shared_ray, train, caplog):
    caplog.set_level(logging.INFO, "ingest")
    with ingest.Loader(train, EVALUATION, batch_size=8) as loader:
        assert next(iter(loader.torch()))["image"].is_cuda
    assert "back end on cuda" in caplog.text and "CPU instead" not in caplog.text


def test_the_train_command_learns_on_the_gpu(no_ray, cifar, tmp_path):
    flags = ["--size", 32, "--epochs", 8, "--output", tmp_path, "--json"]
    done = run(sys.executable, "-m", "jobs", "train", cifar, *flags)
    result = json.loads(done.stdout)
    assert result["accuracy"] > 0.4 and result["test"]["samples"] == 1000


def test_features_on_the_gpu_are_near_those_on_the_cpu(no_ray, data, tmp_path):
    for device in ("cuda", "cpu"):
        flags = ["--model", "resnet18", "--weights", "none", "--split", "val", "--device", device]
        run(sys.executable, "-m", "jobs", "features", data / "imagenet", tmp_path / device, *flags)
    found, expected = (np.load(tmp_path / device / "feature_0.npy") for device in ("cuda", "cpu"))
    assert found.shape == (30, 512) and np.abs(found - expected).mean() < 0.02 * expected.std()
