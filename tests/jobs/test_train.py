import json
import os
import shutil
import signal
from types import SimpleNamespace

import filelock
import numpy as np
import psutil
import pytest
import torch

import ingest
from tests.support.helpers import batch_of, write_photos
from tests.support.processes import BIN, run, started, wait_until

FRAMEWORKS = ["torch", "tensorflow"]
INGEST = BIN / "ingest"


@pytest.fixture(scope="module")
def splits(tmp_path_factory):
    root = tmp_path_factory.mktemp("splits")
    write_photos(root / "Train", 107)
    for file in sorted(root.glob("Train/*/*"), key=lambda file: file.name)[96:]:
        os.renames(file, root / "validation" / file.parent.name / file.name)
    return root


@pytest.fixture(autouse=True)
def own_runs_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(*arguments, status=0, **environment):
    done = run(INGEST, "train", *arguments, "--json", status=status, **environment)
    assert "Traceback" not in done.stderr
    return json.loads(done.stdout), done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_cifar_passes_40_percent_on_two_workers(cifar, shared_ray, framework):
    flags = ["--framework", framework, "--size", 32, "--workers", 2, "--epochs", 8]
    result, _ = train(cifar, *flags, RAY_ADDRESS=shared_ray)
    assert (result["train_samples"], result["test"]["samples"]) == (4000 // 64 * 64, 1000)
    assert 0.4 < result["accuracy"] <= 1 and result["images_per_second"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_simclr_pre_trains_and_then_fine_tunes(data, shared_ray, tmp_path, framework):
    flags = ["--recipe", "simclr", "--size", 32, "--epochs", 8, "--framework", framework]
    flags += ["--batch-size", 30, "--workers", 2, "--output", tmp_path]
    result, _ = train(data / "tfds/cifar_sample", *flags, RAY_ADDRESS=shared_ray)
    losses = result["pretraining"]["losses"]
    assert losses[-1] < 0.95 * losses[0] and result["val_samples"] == 70
    before, after = (
        next(iter(weights(f).values())).ravel() for f in (tmp_path / "pretrain", tmp_path)
    )
    assert 0.8 < np.corrcoef(before, after)[0, 1] < 1


@pytest.mark.slow
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_mean_iou_over_two_workers_is_that_of_one_pass(data, shared_ray, tmp_path, framework):
    flags = ["--recipe", "ade20k", "--size", 64, "--epochs", 6, "--framework", framework]
    flags += ["--batch-size", 3, "--workers", 2, "--output", tmp_path]
    result, _ = train(data / "ade20k", *flags, RAY_ADDRESS=shared_ray)
    assert result["val_samples"] == 39 and result["losses"][-1] < result["losses"][0]
    if framework == "torch":  # TensorFlow's ranks share the code that follows their counts
        from sklearn.metrics import jaccard_score

        from jobs.train.torch import models

        model = models.build(SimpleNamespace(task="segment", model="small", classes=[0] * 150))
        model.load_state_dict(weights(tmp_path))
        recipe = ingest.recipes.ade20k(train=False, final_size=64)
        batch = batch_of(ingest.open(data / "ade20k", split="val"), recipe)
        predicted = model.eval()(torch.from_numpy(batch["image"])).argmax(1).numpy()
        known = batch["label"] >= 0
        expected = jaccard_score(batch["label"][known], predicted[known], average="macro")
        assert result["mean_iou"] == pytest.approx(expected, rel=1e-3)


def checkpoints(folder):
    return sorted(folder.glob("checkpoints/checkpoint_*/run.json"))


def weights(folder):
    if (folder / "model.npz").exists():
        return dict(np.load(folder / "model.npz"))
    return torch.load(folder / "model.pt", weights_only=True)


def kill_one(title):
    """Among the processes of the shared Ray, which this process started."""
    for process in psutil.Process().children(recursive=True):
        try:
            if process.cmdline()[:1] and process.cmdline()[0].startswith(title):
                process.kill()
                return True
        except psutil.NoSuchProcess:
            continue
    return False


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "flags",
    [
        # SqueezeNet has dropout, and three workers make the order of summing gradients matter.
        ["--workers", 3, "--model", "squeezenet1_1"],
        ["--workers", 2, "--framework", "tensorflow", "--batch-size", 16],
    ],
    ids=FRAMEWORKS,
)
def test_kills_in_mid_epoch_leave_the_weights_bit_for_bit(cifar, shared_ray, tmp_path, flags):
    flags = [*flags, "--size", 32, "--epochs", 1, "--checkpoint-every", 7]
    calm, _ = train(cifar, *flags, "--output", tmp_path / "calm", RAY_ADDRESS=shared_ray)
    for victim in ("ray::ReadAndDecode", "ray::RayTrainWorker"):
        output = tmp_path / victim[5:]
        command = [INGEST, "train", cifar, *flags, "--output", output, "--json"]
        with started(*command, RAY_ADDRESS=shared_ray) as process:
            wait_until(lambda output=output: len(checkpoints(output)) >= 2)
            wait_until(lambda victim=victim: kill_one(victim))
            stdout, stderr = process.communicate(timeout=280)
        assert process.returncode == 0, stderr
        assert ("continuing after 0 epochs" in stderr) == (victim == "ray::RayTrainWorker")
        assert json.loads(stdout)["train_samples"] == calm["train_samples"]
        expected, found = weights(tmp_path / "calm"), weights(output)
        assert all(np.array_equal(found[name], expected[name]) for name in expected)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_second_run_continues_on_other_workers(cifar, no_ray, tmp_path):
    flags = [cifar, "--size", 32, "--output", tmp_path, "--checkpoint-every", 10]
    with filelock.FileLock(tmp_path / ".lock"):
        assert "another run" in train(*flags, status=2)[1]
    with started(INGEST, "train", *flags, "--workers", 2, "--epochs", 2) as process:
        wait_until(lambda: len(checkpoints(tmp_path)) == 2)
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 130
        wait_until(lambda: not any(p.is_running() and p.status() != "zombie" for p in family), 30)
    result, log = train(*flags, "--workers", 1, "--batch-size", 16, "--epochs", 1)
    assert "continuing after 0 epochs" in log
    assert (result["train_samples"], result["test"]["samples"]) == (4000, 1000)
    assert train(*flags, "--epochs", 1)[0]["accuracy"] == result["accuracy"]
    assert "model 'small', not 'resnet18'" in train(*flags, "--model", "resnet18", status=2)[1]


@pytest.mark.slow
def test_a_bad_sample_ends_the_run_with_its_name_unless_allowed(splits, shared_ray, tmp_path):
    root = shutil.copytree(splits, tmp_path / "data")
    (root / "Train/class1/001.jpg").write_text("<html>")
    flags = [root, "--size", 16, "--batch-size", 4, "--workers", 2, "--epochs", 1]
    result, message = train(*flags, status=1, RAY_ADDRESS=shared_ray)
    assert "class1/001.jpg" in result["error"] and "class1/001.jpg" in message
    result, message = train(*flags, "--max-errors", 1, RAY_ADDRESS=shared_ray)
    assert (result["train_samples"], result["val_samples"]) == (95, 11) and "skipped" in message


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["missing"], 1, "missing"),
        (["Train/class0"], 1, "no labels"),
        ([".", "--ignore-zero"], 2, "goes with --recipe ade20k"),
        ([".", "--workers", 4], 2, "96 samples do not fill one step of 128"),
        ([".", "--recipe", "ade20k"], 2, "has no label maps"),
        ([".", "--recipe", "simclr", "--init", "nowhere"], 2, "--init: cannot read"),
        ([".", "--model", "resnet19"], 2, "did you mean resnet18"),
    ],
)
def test_mistakes_get_a_message_and_a_status(splits, arguments, status, message):
    assert message in train(splits / arguments[0], *arguments[1:], status=status)[1]


@pytest.mark.parametrize(
    "name", ["small", "ResNet18", "googlenet", "vit_b_32", "lraspp_mobilenet_v3_large"]
)
def test_every_weight_of_a_model_gets_a_gradient(name):
    from jobs.train.torch import models

    task = "segment" if "aspp" in name else "classify"
    model = models.build(SimpleNamespace(task=task, model=name, classes="abc", size=64))
    logits = model(torch.rand(2, 3, 64, 64))
    logits.sum().backward()
    assert logits.shape[:2] == (2, 3) and all(p.grad is not None for p in model.parameters())


def test_wrong_usage():
    assert "at least 1" in run(INGEST, "train", ".", "--epochs", 0, status=2).stderr


def test_two_workers_train_and_evaluate(splits, shared_ray):
    flags = ["--size", 16, "--batch-size", 4, "--workers", 2, "--epochs", 1]
    result, _ = train(splits, *flags, RAY_ADDRESS=shared_ray)
    assert (result["train_samples"], result["val_samples"]) == (96, 11)


def test_bench(splits, shared_ray):
    flags = ["--size", 16, "--rounds", 3, "--steps", 4, "--json"]
    result = json.loads(run(INGEST, "bench", splits, *flags, RAY_ADDRESS=shared_ray).stdout)
    assert result["samples"] == 96 and result["images_per_second"] == sorted(result["rounds"])[1]
