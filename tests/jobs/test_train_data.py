"""What `ingest train` trains, validates and tests on. None of this needs Ray."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import xxhash
from PIL import Image
from sklearn.metrics import accuracy_score, average_precision_score, log_loss

import ingest
from jobs.train import trained_on
from jobs.train.holding_out import hold_out
from jobs.train.rank import best_of
from jobs.train.validation import score_tags
from tests.support.runs import (
    TINY,
    job_for,
    noise,
    write_classes,
    write_pairs,
    write_tagged,
)


def pixels_in(source):
    return {sample["image"].tobytes() for sample in source}


@pytest.mark.parametrize("seed", range(6))
def test_a_hold_out_shares_no_image_and_takes_no_class(tmp_path, seed):
    rng = np.random.default_rng(seed)
    for number in range(40):  # copies in several formats and classes, and classes of one image
        name = f"only{number}" if number < 8 else f"class{rng.integers(3)}"
        noise(tmp_path / name / f"{number}.{rng.choice(['png', 'bmp'])}", rng.integers(25))
    train, validation = hold_out(ingest.open(tmp_path), 0.4, seed)
    assert len(train) + len(validation) == 40 and len({*train.labels}) == 11
    assert not pixels_in(train) & pixels_in(validation)


def test_without_copies_a_hold_out_is_the_sources_split(source):
    ours, theirs = hold_out(source, 0.2, 3)[1], source.split([0.8, 0.2], seed=3)[1]
    assert [*map(ours.name, range(len(ours)))] == [*map(theirs.name, range(20))]


def test_copies_between_given_splits_are_not_scored(tmp_path):
    data = tmp_path / "data"
    write_classes(data / "train", range(8)), write_classes(data / "val", range(6, 12))
    write_classes(data / "test", [0, 10, 20, 21, 22])
    job = job_for(data)
    assert [len(job.train), len(job.validation), len(job.test)] == [8, 4, 3]
    assert len(pixels_in(job.train) | pixels_in(job.validation) | pixels_in(job.test)) == 15


def test_a_validation_split_copied_out_of_training_leaves_it(tmp_path):
    write_classes(tmp_path / "data/train", range(8)), write_classes(tmp_path / "data/val", range(2))
    job = job_for(tmp_path / "data")
    assert (len(job.train), len(job.validation)) == (6, 2)
    shutil.copytree(tmp_path / "data/train", tmp_path / "data/val", dirs_exist_ok=True)
    with pytest.raises(ingest.ConfigError, match="hold the same images"):
        job_for(tmp_path / "data")


def test_no_split_validates_itself_and_test_never_does(tmp_path):
    data = tmp_path / "data"
    write_classes(data / "train", range(8)), write_classes(data / "test", range(10, 13))
    assert (job := job_for(data)).validation is None and len(job.test) == 3
    assert len(job_for(data, "--val-share", 0.25).validation) == 2
    assert (job := job_for(data, "--split", "test")).validation is job.test is None
    write_classes(data / "validation", range(20, 24))
    assert job_for(data, "--split", "val").validation is None
    with pytest.raises(ingest.ConfigError, match="hold the same images"):
        job_for(data, "--split", "val", "--val-split", "validation")


def recorded(job):
    """Leaves what a run leaves for the next, with any weights."""
    (folder := Path(job.output.folder)).mkdir()
    (folder / "model.pt").write_bytes(job.initial_weights or b"weights")
    trained_on.record(job, job.output)
    return folder


def test_no_image_is_scored_that_earlier_runs_trained_the_weights_on(tmp_path):
    data, flags = write_classes(tmp_path / "data", range(20)), ("--model", TINY, "--size", 32)
    jobs, weights = [], "none"
    for seed in range(3):
        write_classes(data, range(20 * seed, 20 * seed + 20))
        output = tmp_path / f"run{seed}"
        jobs.append(job_for(data, *flags, "--weights", weights, "--seed", seed, output=output))
        assert len(jobs[-1].train) + len(jobs[-1].validation) == 20 * seed + 20
        assert not any(pixels_in(job.train) & pixels_in(jobs[-1].validation) for job in jobs)
        weights = recorded(jobs[-1]) / "model.pt"
    other = write_classes(tmp_path / "other/train", range(100, 104)).parent
    old = [int(Path(jobs[0].train.name(n)).stem) for n in (0, 1)]
    write_classes(other / "val", [old[0], 110, 111]), write_classes(other / "test", [old[1], 120])
    job = job_for(other, *flags, "--weights", weights, output=tmp_path / "last")
    assert (len(job.validation), len(job.test)) == (2, 1)


def test_a_hold_out_that_was_pre_trained_on_is_refused(tmp_path):
    data, flags = write_classes(tmp_path / "data", range(20)), ("--recipe", "simclr")
    share, pretrain = ("--val-share", 0.2), ("--mode", "pretrain")
    whole = recorded(job_for(data, *flags, *pretrain, output=tmp_path / "whole"))
    part = recorded(job_for(data, *flags, *pretrain, *share, output=tmp_path / "part"))
    assert len(job_for(data, *flags, *share, "--init", part).validation) == 4
    with pytest.raises(ingest.ConfigError, match="trained on all images that would be held out"):
        job_for(data, *flags, *share, "--init", whole)


def test_the_stored_digests_of_version_1(tmp_path):
    source = ingest.open([noise(tmp_path / f"{seed}.png", seed) for seed in (0, 1)])
    pixels = np.asarray(Image.open(tmp_path / "1.png"))
    stored = xxhash.xxh3_128_digest(b"(16, 16, 3)" + pixels.tobytes())
    assert trained_on.among(stored, source).tolist() == [False, True]


def test_a_manifests_split_column_divides_the_data(tmp_path):
    splits = ["train"] * 6 + ["val"] * 3 + ["test"] * 2
    rows = [
        f"{noise(tmp_path / f'{n}.png', n).name},{'ab'[n % 2]},{s}" for n, s in enumerate(splits)
    ]
    (tmp_path / "list.csv").write_text("\n".join(["path,label,split", *rows]))
    job = job_for(tmp_path / "list.csv")
    assert [len(job.train), len(job.validation), len(job.test)] == [6, 3, 2]


def test_one_class_is_refused(tmp_path):
    write_classes(tmp_path / "data", range(0, 8, 2))
    with pytest.raises(ingest.SourceError, match="needs two"):
        job_for(tmp_path / "data")


@pytest.mark.parametrize(
    ("values", "flags", "outcome"),
    [
        ((0, 1), [], (2, False)),
        ((0, 3, 255), [], (4, False)),
        ((0, 1, 2), ["--ignore-zero"], (2, True)),
        ((0, 255), ["--palette", 0, 255], (2, False)),
        ((0, 1), ["--ignore-zero"], "fewer than two classes"),
        ((0, 0), ["--classes", 2], "fewer than two classes"),
        ((0, 1), ["--classes", 1], "pass --classes 2"),
        ((0, 128, 255), [], "--palette 0 128 255"),
    ],
)
def test_the_classes_of_label_maps(tmp_path, values, flags, outcome):
    arguments = write_pairs(tmp_path / "data", values, range(4)), "--recipe", "ade20k", *flags
    if isinstance(outcome, str):
        with pytest.raises(ingest.IngestError, match=outcome):
            job_for(*arguments)
    else:
        assert (len((job := job_for(*arguments)).classes), job.ignores_zero) == outcome


@pytest.mark.parametrize("folder", ["ade20k", "mds/ade20k"])
def test_ade20k_ignores_zero(data, tmp_path, folder):
    job = job_for(data / folder, "--recipe", "ade20k", output=tmp_path)
    assert job.ignores_zero and len(job.classes) == 150


def test_padding_is_no_class(tmp_path):
    data = write_pairs(tmp_path / "data", (1, 2), range(8))
    job = job_for(data, "--recipe", "ade20k", "--size", 16, "--batch-size", 8)
    with job.loader(job.train, train=True, rank=0, world_size=1) as loader:
        assert {*next(iter(loader))["label"].ravel()} == {1, 2, 255}


def test_tags_make_a_multi_label_job_unless_each_image_has_one(tmp_path):
    job = job_for(write_tagged(tmp_path / "data", 24), "--val-share", 0.25)
    assert job.multi_label and job.classes == ["blue", "photo", "red"] and len(job.validation) == 6
    rows = ({"path": f"{n}.png", "label": ["ab"[n % 2]]} for n in range(8))
    (single := tmp_path / "data/single.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert not job_for(single).multi_label


@pytest.mark.parametrize("seed", range(3))
def test_the_scores_of_tags_agree_with_scikit_learn(source, seed):
    rng = np.random.default_rng(seed)
    true, logits = rng.random((100, 3)) < [0.3, 0.6, 1], rng.normal(size=(100, 3)).round(1) + 0.01
    engine = SimpleNamespace(batches=iter, summed=lambda table: table)
    engine.classify = lambda batch: (ids := batch["index"], true[ids], logits[ids])
    recipe = ingest.recipes.imagenet(train=False, size=8)
    scores = score_tags(engine, ingest.Loader(source, recipe, batch_size=32, last="pad"), [*"abc"])
    expected = average_precision_score(true[:, :2], logits[:, :2])
    assert scores["mean_average_precision"] == pytest.approx(expected)
    assert scores["accuracy"] == accuracy_score(true, logits > 0)
    shares = 1 / (1 + np.exp(-logits))
    assert scores["val_loss"] == pytest.approx(log_loss(true.ravel(), shares.ravel()))


def test_an_epoch_that_is_not_finite_is_never_the_best():
    sound = {"epoch": 1, "loss": 0.9, "accuracy": 0.4, "val_loss": 0.8}
    for flaw in ({"loss": None}, {"val_loss": None}):
        flawed = sound | {"epoch": 2, "accuracy": 0.5} | flaw
        assert best_of([sound, flawed]) == sound and best_of([flawed]) is None
    unvalidated = [{"epoch": n, "loss": loss} for n, loss in enumerate([0.5, 0.7, None])]
    assert best_of(unvalidated)["epoch"] == 1
