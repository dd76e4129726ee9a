"""What `ingest train` keeps, continues and refuses in its output, and whole small runs."""

import csv
import json
import os
import shutil
import tarfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import ingest
from ingest.sources.readers.files import FileCatalog
from jobs.train import checkpoints, driver, run_folder
from tests.support.processes import BIN, STORED_FILES, command, run, started
from tests.support.runs import TINY, job_for, noise, write_classes, write_pairs, write_tagged

SMALL = "--size", 16, "--batch-size", 4, "--decode-workers", 0
FRAMEWORKS = ["torch", "tensorflow"]


@pytest.fixture
def splits(tmp_path):
    write_classes(tmp_path / "data/train", range(8))
    write_classes(tmp_path / "data/val", range(10, 14))
    return tmp_path / "data"


@pytest.fixture
def released(tmp_path):
    """A run of the release, which validated on `test`; its data; and an unfinished prediction."""
    with tarfile.open(STORED_FILES / "run-with-best-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "photos", "--model", TINY, "--weights", "none", "--size", 32


def finish(job):
    job.output.create()
    for name, content in checkpoints.best_files(job, b"weights", {"epoch": 1}).items():
        job.output.publish(name, content)


def prepare(*arguments):
    run_folder.prepare(job := job_for(*arguments), job.output)
    return job


@pytest.mark.parametrize(
    "name",
    [
        "model.pt",
        "best.pt",
        "best.json",
        "report.html",
        "checkpoints/checkpoint_manager_snapshot.json",
    ],
)
def test_a_users_file_is_replaced_only_with_overwrite(splits, tmp_path, name):
    (own := tmp_path / "run" / name).parent.mkdir(parents=True)
    own.write_text('{"version": 1}')
    with pytest.raises(ingest.ConfigError, match="overwrite=True"):
        prepare(splits)
    assert own.read_text() == '{"version": 1}'
    prepare(splits, "--overwrite")


def test_a_run_is_continued_only_with_its_own_inputs(splits, tmp_path):
    def refusal(*flags, data=splits):
        with pytest.raises(ingest.ConfigError, match="holds a run with") as caught:
            prepare(data, *flags)
        return str(caught.value)

    finish(prepare(splits))
    prepare(copy := shutil.copytree(splits, tmp_path / "copy"), "--epochs", 20, "--workers", 2)
    assert "learning rate 0.002, not 0.01" in refusal("--learning-rate", 0.01)
    assert "seed 0, not 1" in refusal("--seed", 1)
    noise(copy / "val/a/10.png", 99)
    assert "another validation set" in refusal(data=copy)
    noise(copy / "train/a/0.png", 98)
    assert "another training set" in refusal(data=copy)
    (tmp_path / "run/notes.txt").write_text("mine")
    prepare(copy, "--overwrite")
    assert sorted(os.listdir(tmp_path / "run")) == [".ingest", "notes.txt"]


def test_other_initial_weights_are_another_run(splits, tmp_path):
    (tmp_path / "first").mkdir()
    flags = "--recipe", "simclr", "--init", tmp_path / "first"
    (tmp_path / "first/model.pt").write_text("one")
    finish(prepare(splits, *flags))
    (tmp_path / "first/model.pt").write_text("two")
    with pytest.raises(ingest.ConfigError, match="another set of initial weights"):
        prepare(splits, *flags)


def test_the_output_never_lies_in_the_data(cli, splits, tmp_path, monkeypatch):
    assert "only read" in cli("train", splits, "--output", splits / "run", status=2)["error"]
    options = SimpleNamespace(data=str(splits), output=None, overwrite=False)
    monkeypatch.chdir(splits)
    with run_folder.chosen(options) as first, run_folder.chosen(options) as second:
        assert [str(first), str(second)] == [f"{tmp_path}/runs/data", f"{tmp_path}/runs/data-2"]


def test_a_run_of_the_release_is_ours_and_keeps_its_samples(released):
    job = prepare(*released)
    assert (len(job.train), job.validation, len(job.test)) == (8, None, 4)


def test_a_prediction_of_the_release_goes_on(cli, released, tmp_path, monkeypatch):
    monkeypatch.setattr(FileCatalog, "version", lambda self: "1")  # it hashes paths and times
    arguments = "predict", released[0], tmp_path / "out.csv", "--model", tmp_path / "run"
    assert cli(*arguments, "--batch-size", 4)["kept"] == 8
    resumed = (tmp_path / "out.csv").read_bytes()
    assert cli(*arguments, "--batch-size", 4)["kept"] == 0
    assert (tmp_path / "out.csv").read_bytes() == resumed


@pytest.mark.slow
def test_a_run_of_the_release_continues_without_choosing_on_test(cli, released, shared_ray):
    flags = "--output", released[0].parent / "run", "--decode-workers", 0
    result = cli("train", *released, *flags, "--epochs", 2)
    assert [epoch["accuracy"] for epoch in result["history"]] == [None, None]
    assert (result["best"]["epoch"], result["test"]["samples"]) == (2, 4)
    assert result["accuracy"] == result["test"]["accuracy"] == 0.25


@pytest.mark.slow
def test_test_is_scored_with_the_best_weights(cli, splits, shared_ray, tmp_path, monkeypatch):
    """Also on a cluster whose nodes cannot see the default output."""
    monkeypatch.setattr(driver, "_is_shared", lambda output: False)
    monkeypatch.chdir(tmp_path)
    write_classes(splits / "test", range(20, 27))
    result = cli("train", splits, *SMALL, "--epochs", 6)
    assert result["model"] == f"{tmp_path}/runs/data/model.pt" and result["best"]["epoch"] < 6
    cli("predict", splits / "test", "out.csv", "--model", "runs/data", "--device", "cpu")
    with open("out.csv") as file:
        rows = [
            (r["class"] == Path(r["name"]).parent.name, r["score"]) for r in csv.DictReader(file)
        ]
    loss = np.mean([-np.log(float(s) if is_right else 1 - float(s)) for is_right, s in rows])
    assert result["test"]["loss"] == pytest.approx(loss, rel=1e-3)
    page = Path(result["report"]).read_text()
    assert "On the test split" in page and str(tmp_path) not in page


@pytest.mark.slow
def test_checkpoints_that_a_restart_abandoned_are_removed(cli, splits, shared_ray, tmp_path):
    flags, folder = (splits, *SMALL, "--output", tmp_path / "run"), tmp_path / "run/checkpoints"
    cli("train", *flags, "--epochs", 1)
    (first,) = folder.glob("checkpoint_2*")
    abandoned, users = (folder / f"checkpoint_2020-01-01_00-00-00.000000{end}" for end in ("", "b"))
    for copy in (abandoned, users):
        shutil.copytree(first, copy)
    cli("train", *flags, "--epochs", 3)
    kept = sorted(folder.glob("checkpoint_2*"))
    epochs = [json.loads((one / "run.json").read_text())["loader"]["epoch"] for one in kept]
    assert kept[0] == users and epochs == [1, 2, 3]


@pytest.mark.slow
def test_a_run_that_diverges_keeps_no_weights_of_that_epoch(splits, shared_ray, tmp_path):
    job = replace(job_for(splits, *SMALL), learning_rate=1e30)
    options = SimpleNamespace(data=str(splits), output="given", trainer_resource=[])
    with pytest.raises(ingest.IngestError, match="diverged"):
        driver.launch(job, options)
    assert not [*tmp_path.glob("run/**/*.pt")]


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        ["--framework", "torch"],
        ["--framework", "tensorflow"],
        ["--model", TINY, "--weights", "none", "--size", 32],
    ],
    ids=[*FRAMEWORKS, "timm"],
)
def test_tags_are_learnt_and_predicted(shared_ray, tmp_path, flags):
    data, run, out = write_tagged(tmp_path / "data", 64), tmp_path / "run", tmp_path / "out.csv"
    flags = [*SMALL, *flags, "--val-share", 0.25, "--epochs", 5, "--output", run]
    best = command("train", data, *flags, RAY_ADDRESS=shared_ray)["best"]
    assert best["mean_average_precision"] > 0.9
    assert [*best["average_precision_by_class"]] == ["blue", "red"]
    command("predict", data, out, "--model", run, INGEST_EXECUTOR="in-process")
    with out.open() as file:
        found = [{*row["class"].split("|")} for row in csv.DictReader(file)]
    true = [{*json.loads(line)["label"]} for line in data.read_text().splitlines()]
    assert np.mean([one == other for one, other in zip(found, true, strict=True)]) > 0.7


@pytest.mark.slow
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_binary_masks_on_two_trainers_that_serve_loopback_alone(no_ray, tmp_path, framework):
    for split, seeds in ("train", range(8)), ("val", range(10, 14)):
        write_pairs(tmp_path / "data" / split, (0, 1, 0, 1, 255), seeds)
    flags = "--recipe", "ade20k", "--workers", 2, "--framework", framework, "--json"
    wide_open = set()
    with started(BIN / "ingest", "train", "data", *SMALL, *flags, cwd=tmp_path) as process:
        while "epoch 1" not in (line := process.stderr.readline()):
            assert line, process.stdout.read()
        for child in psutil.Process(process.pid).children(recursive=True):
            wide_open |= reachable_ports(child)
        result = json.loads(process.communicate(timeout=200)[0])
    assert not wide_open and 0.1 < result["mean_iou"] < 0.9
    assert json.loads((tmp_path / "runs/data/best.json").read_text())["classes"] == ["0", "1"]


def reachable_ports(process):
    """Those on which it listens for other machines. `ss` writes a bound device after a %."""
    with suppress(psutil.NoSuchProcess):
        found = [c.laddr for c in process.net_connections("tcp") if c.status == "LISTEN"]
        ports = {port for ip, port in found if not ip.endswith(("127.0.0.1", "::1"))}
        return {port for port in ports if f"%lo:{port} " not in run("ss", "-ltn").stdout}
    return set()
