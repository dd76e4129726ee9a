"""The commands read as one tool."""

import argparse
import re
import shutil
import sys

import numpy as np
import pytest
import timm
from PIL import Image

import ingest
from jobs.cli import _COMMANDS, _parser, main
from jobs.train.driver import _plan
from tests.jobs.test_check_and_preview import panel
from tests.jobs.test_predict import rows_of
from tests.support.helpers import write_photos
from tests.support.runs import TINY, job_for, write_run


def parsed(*words):
    return _parser().parse_args([*map(str, words)])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    write_run(folder := tmp_path_factory.mktemp("run"))
    return folder


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"ingest {ingest.__version__}\n"


@pytest.mark.parametrize("name", _COMMANDS)
def test_the_help_explains_every_flag_and_its_default(name):
    (commands,) = _parser()._subparsers._group_actions
    parser = commands.choices[name]
    for group in parser._action_groups:
        for action in group._group_actions:
            assert action.help, action.dest
            flags = action.option_strings
            if not flags or action.nargs == 0 or action.help == argparse.SUPPRESS:
                continue
            if flags[0] not in parser.usage and "By default" not in (group.description or ""):
                stated = re.search(r"\(default: (.*)\)$", action.help)
                assert stated, flags
                if isinstance(action.default, int | str):
                    assert stated[1] == str(action.default), flags
    assert ("--workers" in parser.format_help()) == (name in ("predict", "features"))


@pytest.mark.parametrize("name", ["predict", "features", "pack", "prepare"])
def test_the_output_comes_with_or_without_its_flag(name, capsys):
    more = ["--model", "m"] if name in ("predict", "features") else ["--json"]
    for words in (["out", *more], [*more, "out"], ["--output", "out", *more]):
        assert parsed(name, "data", *words).output == "out"
    for words in (more, ["out", "--output", "other", *more]):
        with pytest.raises(SystemExit, match="2"):
            parsed(name, "data", *words)
        assert "exactly one output" in capsys.readouterr().err


def test_train_takes_no_second_folder_for_its_output():
    with pytest.raises(SystemExit, match="2"):
        parsed("train", "data/cats", "data/dogs")


@pytest.mark.parametrize("flag", ["--trainers", "--workers"])
def test_trainers_keep_their_released_name(flag):
    assert parsed("train", "data", flag, "2:4").trainers == (2, 4)
    assert parsed("preview", "data", "--output", "a.png", flag, 3).trainers == 3


def test_train_explains_its_counts(photos, tmp_path):
    job = job_for(photos, "--trainers", 2, "--batch-size", 12, "--val-share", 0.2, output=tmp_path)
    assert _plan(job, 3).splitlines() == [
        "training on 80 samples of 4 classes, validating on 20",
        "an epoch has 3 steps of 24 samples, 12 for each of 2 trainers; "
        "it leaves out 8, which change from epoch to epoch",
    ]


def test_too_few_samples_get_advice_in_flags(cli, photos, tmp_path):
    error = cli("train", photos, "--batch-size", 128, "--output", tmp_path, status=2)["error"]
    assert error == "100 samples do not fill one step of 128. Lower --batch-size"


def test_the_advice_to_go_without_labels_can_be_followed(cli, tmp_path):
    folder = write_photos(tmp_path / "photos", 4) / "class0"
    (folder / "000.json").write_text('{"boxes": [[0, 0, 1, 1]]}')
    assert "pass --no-labels for" in cli("check", folder, status=1)["error"]
    assert cli("check", folder, "--no-labels")["splits"][""]["samples"] == 1


def test_predict_takes_either_file_of_weights(cli, photos, run, tmp_path):
    def scores(model):
        cli("predict", photos / "class0", "--output", tmp_path / "p.csv", "--model", model)
        return [row["score"] for row in rows_of(tmp_path / "p.csv")]

    both = shutil.copytree(run, tmp_path / "both")
    write_run(other := tmp_path / "other", seed=1)
    shutil.copy(other / "best.pt", both / "model.pt")
    assert scores(both) == scores(both / "best.pt") != scores(both / "model.pt") == scores(other)
    (both / "best.json").unlink()
    flags = "--output", tmp_path / "p.csv", "--model", both / "best.pt"
    assert "best.json" in cli("predict", photos, *flags, status=2)["error"]


@pytest.mark.parametrize("within", ["", "class0"], ids=["class folders", "images"])
def test_predict_in_the_current_folder_leaves_the_dataset_as_it_was(
    cli, run, tmp_path, monkeypatch, within
):
    monkeypatch.chdir(folder := write_photos(tmp_path / "photos", 8) / within)
    before = ingest.open(".")
    for _ in range(2):
        assert cli("predict", ".", "--output", "p.csv", "--model", run)["samples"] == len(before)
    after = ingest.open(".")
    assert (after.format, after.fingerprint) == (before.format, before.fingerprint)
    assert len(ingest.open("p.csv")) == len(before)
    (folder / "own.csv").write_text("mine")
    for name in ("own.csv", "p.parquet", "below/p.csv"):
        flags = "--output", name, "--model", run, "--overwrite"
        assert "only read" in cli("predict", ".", *flags, status=2)["error"]
    assert (folder / "own.csv").read_text() == "mine"


def test_preview_shows_the_batch_that_fine_tuning_gets(cli, photos, tmp_path):
    job = job_for(photos, "--model", TINY, "--weights", "none", "--size", 224, output=tmp_path)
    with job.loader(job.train, train=True, rank=0, world_size=1) as loader:
        loader.set_epoch(0, step=1)
        batch = next(iter(loader))
    flags = "--model", TINY, "--size", 224, "--step", 1, "--output", tmp_path / "sheet.png"
    assert cli("preview", photos, *flags)["names"] == [*map(job.train.name, batch["index"])]
    image = batch["image"][0].transpose(1, 2, 0) * job.preprocessing["std"]
    assert np.allclose(panel(flags[-1]), 255 * (image + job.preprocessing["mean"]), atol=0.01)


def test_preview_shows_what_a_run_is_evaluated_on(cli, photos, source, tmp_path):
    model, sheet = write_run(tmp_path / "run", size=224), tmp_path / "sheet.png"
    flags = "--model", tmp_path / "run", "--eval", "--val-share", 0, "--index", 3
    cli("preview", photos, *flags, "--output", sheet)
    config = timm.data.resolve_model_data_config(model) | {"input_size": 224}
    resize, crop, *_ = timm.data.create_transform(**config).transforms
    assert np.allclose(panel(sheet), crop(resize(Image.open(source.name(3)))), rtol=0, atol=1)


@pytest.mark.parametrize(
    ("module", "extra", "words"),
    [
        ("botocore", "s3", ["s3://bucket/data"]),
        ("pycurl", "s3", ["s3://bucket/data"]),
        ("google.cloud.storage", "gcs", ["gs://bucket/data"]),
        ("pycocotools", "masks", [".", "--masks"]),
    ],
)
def test_a_missing_extra_is_named(cli, monkeypatch, tmp_path, module, extra, words):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    error = cli("check", *words, status=2)["error"]
    assert error.endswith(f"needs an extra: pip install 'ray-ingest[{extra}]'")
