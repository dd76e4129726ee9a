"""The automatic choice on a Ray cluster, and the commands, on a real GPU."""

import json
import logging
import sys

import numpy as np
import pyarrow.csv
import pytest
import torch

import ingest
from tests.actors.backends.test_on_gpu import EVALUATION
from tests.support.processes import run
from tests.support.runs import write_run

pytest.importorskip("ray")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def test_auto_finds_the_gpu(shared_ray, data, caplog):
    train = ingest.open(data / "imagenet", split="train")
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


def test_predictions_on_the_gpu_are_near_those_on_the_cpu(no_ray, data, tmp_path):
    write_run(tmp_path / "run")
    scores = []
    for device in ("cuda", "cpu"):
        flags = ["--output", tmp_path / f"{device}.csv", "--model", tmp_path / "run"]
        run(
            sys.executable,
            "-m",
            "jobs",
            "predict",
            data / "imagenet/val",
            *flags,
            "--device",
            device,
        )
        scores.append(pyarrow.csv.read_csv(flags[1])["score"].to_numpy())
    assert len(scores[0]) == 30 and np.allclose(*scores, atol=0.02)
