import csv
import json
import os
import pickle
import shutil
import tarfile
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace

import filelock
import numpy as np
import pyarrow.parquet
import pytest
import timm
import torch
from PIL import Image
from sklearn.metrics import confusion_matrix, log_loss

import ingest
from jobs.train import report
from jobs.train.validation import Answers
from tests.support.helpers import write_photos
from tests.support.processes import command, killed
from tests.support.runs import CLASSES, TINY, write_run

IN_A_SPREADSHEET = ["'=cmd()", *CLASSES[1:]]


def plain_loop(model, names, size=None):
    config = timm.data.resolve_model_data_config(model)
    transform = timm.data.create_transform(**config | ({"input_size": size} if size else {}))
    with torch.no_grad():
        images = torch.stack([transform(Image.open(name).convert("RGB")) for name in names])
        return model(images).softmax(1).numpy()


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    write_run(folder := tmp_path_factory.mktemp("run"))
    return folder


@pytest.mark.parametrize("name", [TINY, "timm/test_efficientnet", "timm/test_vit"])
def test_answers_are_those_of_timms_own_loop(cli, photos, source, tmp_path, name):
    model = write_run(tmp_path / "run", name)
    cli("predict", photos, tmp_path / "out.csv", "--model", tmp_path / "run")
    rows, names = rows_of(tmp_path / "out.csv"), [*map(source.name, range(100))]
    assert (tmp_path / "out.csv").read_text().startswith("name,class,score\n")
    assert [row["name"] for row in rows] == names
    expected = plain_loop(model, names, size=32)
    chosen = expected[range(100), [IN_A_SPREADSHEET.index(row["class"]) for row in rows]]
    assert np.allclose(chosen, expected.max(1), atol=2e-3)
    assert np.allclose([float(row["score"]) for row in rows], chosen, atol=2e-3)
    assert sorted(os.listdir(tmp_path)) == [".ingest", "out.csv", "run"]


@pytest.mark.slow
def test_any_workers_give_one_file(cli, photos, run, shared_ray, tmp_path, monkeypatch):
    cli("predict", photos, tmp_path / "tasks.csv", "--model", run, "--workers", 2)
    monkeypatch.setenv("INGEST_EXECUTOR", "in-process")
    for count in (1, 3, 20):
        cli("predict", photos, tmp_path / "out.csv", "--model", run, "--workers", count)
        assert (tmp_path / "out.csv").read_bytes() == (tmp_path / "tasks.csv").read_bytes()


def test_other_formats_and_splits(cli, photos, written, run, tmp_path):
    def scores(data, *flags):
        cli("predict", data, tmp_path / "out.PARQUET", "--model", run, *flags)
        table = pyarrow.parquet.read_table(tmp_path / "out.PARQUET")
        assert {*table["class"].to_pylist()} <= {*CLASSES}
        return table["score"].to_numpy()

    expected = scores(photos)
    for format in ("mds zstd", "tar", "parquet"):
        assert np.allclose(scores(written(format)), expected, atol=1e-5)
    assert np.allclose(scores(photos / "class0/000.jpg"), expected[:1], atol=1e-5)
    shutil.copytree(photos / "class0", tmp_path / "data/test")
    shutil.copytree(photos / "class1", tmp_path / "data/train/class1")
    assert np.allclose(scores(tmp_path / "data"), expected[:50], atol=1e-5)
    assert np.allclose(scores(tmp_path / "data", "--split", "train"), expected[25:50], atol=1e-5)


def test_a_bad_file_is_named_and_loses_nothing_else(cli, photos, run, tmp_path):
    data, out = shutil.copytree(photos / "class0", tmp_path / "data"), tmp_path / "out.csv"
    for name in ("=1+1.jpg", 'a,"b";\n.jpg', os.fsdecode(b"\xff.jpg")):
        shutil.copy(data / "000.jpg", data / name)
    cli("predict", data, out, "--model", run)
    clean, files = rows_of(out), sorted(data.iterdir())
    assert [Path(row["name"]).name for row in clean[-3:]] == [
        "=1+1.jpg",
        'a,"b";\n.jpg',
        r"\xff.jpg",
    ]
    assert not any(row["name"].startswith("=") for row in clean)
    spoilt = [*range(8), 13]  # a whole batch, and one of another
    for number in spoilt:
        files[number].write_bytes(files[number].read_bytes()[: number * 50])
    result = cli("predict", data, out, "--model", run, status=1)
    assert [entry["name"] for entry in result["bad"]] == [str(files[n]) for n in spoilt]
    blank = {"class": "", "score": ""}
    assert rows_of(out) == [row | blank if n in spoilt else row for n, row in enumerate(clean)]


def test_an_interrupted_run_goes_on_unless_its_inputs_changed(cli, tmp_path, monkeypatch):
    data, out = write_photos(tmp_path / "data", 30), tmp_path / "out.csv"
    write_run(tmp_path / "run")
    arguments = "predict", data, out, "--model", tmp_path / "run"
    cli(*arguments)
    clean, answers = out.read_bytes(), ingest.Predictor.predict

    def three_batches(*arguments, **options):
        yield from [*answers(*arguments, **options)][:3]
        raise ingest.SourceError("the storage is gone")

    def interrupt():
        with monkeypatch.context() as patch:
            patch.setattr(ingest.Predictor, "predict", three_batches)
            cli(*arguments, "--workers", 1, status=1)

    interrupt()
    assert out.read_bytes() == clean
    (saved,) = tmp_path.glob(".out.csv.progress/*.npy")
    saved.with_stem(saved.stem[:-32] + "0" * 32).write_text("damaged")
    (own := saved.with_name("mine.npy")).write_text("x")
    with filelock.FileLock(tmp_path / ".out.csv.progress/.lock"):
        assert "another run" in cli(*arguments, status=2)["error"]
    assert cli(*arguments, "--workers", 3)["kept"] == 24 and out.read_bytes() == clean
    interrupt()
    shutil.copy(data / "class1/001.jpg", data / "class0/004.jpg")
    assert cli(*arguments)["kept"] == 0
    interrupt()
    write_run(tmp_path / "run", seed=1)
    assert cli(*arguments)["kept"] == 0 and [*own.parent.glob("*.npy")] == [own]


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_only_our_own_table_is_replaced(cli, photos, run, tmp_path, name):
    arguments = "predict", photos / "class0", (out := tmp_path / name), "--model", run
    out.write_text(labels := 'name,class,score\n"a.jpg","cat",1\n')
    assert "--overwrite" in cli(*arguments, status=2)["error"] and out.read_text() == labels
    cli(*arguments, "--overwrite")
    shutil.rmtree(tmp_path / ".ingest")  # as the release left its tables
    cli(*arguments)
    out.write_bytes(edited := out.read_bytes() + b"\n")
    assert cli(*arguments, status=2) and out.read_bytes() == edited


@pytest.mark.parametrize("name", ["labels.csv", "predictions.csv"])
def test_predictions_become_labels_only_once_the_user_has_edited_them(
    cli, photos, run, tmp_path, name
):
    images = shutil.copytree(photos / "class0", tmp_path / "data/images")
    cli("predict", images, (out := images.parent / name), "--model", run)
    assert out.name not in ingest.open(images.parent).reason
    labels = {path.name: "ab"[n % 2] for n, path in enumerate(sorted(images.iterdir()))}
    out.write_text("name,class\n" + "".join(f"images/{n},{c}\n" for n, c in labels.items()))
    source = ingest.open(images.parent)
    assert [source.classes[source[i]["label"]] for i in range(len(source))] == [*labels.values()]


def test_images_beside_the_splits_are_predicted(cli, photos, written, run, tmp_path):
    for number, folder in enumerate(["train/a", "test/a", "new", "more/below"]):
        shutil.copytree(photos / f"class{number}", tmp_path / "data" / folder)
    shutil.copy(photos / "class0/000.jpg", tmp_path / "data/loose.jpg")
    cli("predict", tmp_path / "data", tmp_path / "out.csv", "--model", run)
    names = sorted(row["name"] for row in rows_of(tmp_path / "out.csv"))
    assert names == sorted(map(str, tmp_path.glob("data/**/*.jpg")))
    for folder in ("train", "test", "new"):
        shutil.copytree(written("tar"), tmp_path / "shards" / folder)
    assert (
        cli("predict", tmp_path / "shards", tmp_path / "out.csv", "--model", run)["samples"] == 300
    )


def test_a_multi_label_model_gives_each_tag_a_score(cli, photos, tmp_path):
    model = write_run(tmp_path / "run", multi_label=True)
    for name in ("out.csv", "out.parquet"):
        cli("predict", photos / "class0", tmp_path / name, "--model", tmp_path / "run")
    table = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pydict()
    scores = np.transpose([table[f"score:{name}"] for name in CLASSES])
    shares = torch.tensor(scores).logit().softmax(1)
    assert np.allclose(shares, plain_loop(model, table["name"], size=32), atol=2e-3)
    assert table["class"] == ["|".join(np.array(CLASSES)[row > 0.5]) for row in scores]
    assert [*rows_of(tmp_path / "out.csv")[0]] == [*table]


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_nothing_in_a_run_is_executed(cli, photos, run, tmp_path):
    def refusal(**changes):
        settings = json.loads((run / "best.json").read_text())
        (copy / "best.json").write_text(json.dumps(settings | changes))
        return cli("predict", photos, tmp_path / "out.csv", "--model", copy, status=2)["error"]

    copy = shutil.copytree(run, tmp_path / "run")
    assert "not one of timm's" in refusal(model=f"timm/local-dir:{tmp_path}")
    assert "is no classifier" in refusal(recipe="ade20k")
    assert "damaged" in refusal(framework="os")
    assert "upgrade" in refusal(version=2)
    (copy / "best.pt").write_bytes(pickle.dumps(Touch(tmp_path / "ran"), 2))
    assert "plain weights" in refusal()
    assert os.listdir(tmp_path) == ["run"]


def test_mistakes_get_a_message(cli, photos, run, tmp_path):
    def refusal(data, out, model=run):
        return cli("predict", data, out, "--model", model, status=2)["error"]

    manifest = tmp_path / "labels.csv"
    manifest.write_text(f"image,label\n{photos}/class0/000.jpg,a\n")
    assert "only read" in refusal(manifest, manifest)
    assert ".csv or .parquet" in refusal(photos, tmp_path / "out.xlsx")
    for model in ("timm/resnet18", photos, run / "best.json", tmp_path / "best.pt"):
        assert "--output of `ingest train`" in refusal(photos, tmp_path / "out.csv", model)


@pytest.mark.parametrize("framework", ["torch", pytest.param("tensorflow", marks=pytest.mark.slow)])
def test_a_run_of_the_release_predicts(cli, photos, tmp_path, framework):
    with tarfile.open(Path(__file__).parents[1] / f"stored/run-{framework}-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    cli("predict", photos, tmp_path / "out.csv", "--model", tmp_path / "run")
    scores = [float(row["score"]) for row in rows_of(tmp_path / "out.csv")]
    assert np.allclose(scores, [0.25] * 100, atol=0.01)  # its weights are nearly zero


def test_validation_and_the_page_agree_with_scikit_learn(photos, source):
    logits, true = np.random.default_rng(0).normal(size=(100, 4)), np.arange(100) // 25
    engine = SimpleNamespace(
        batches=iter,
        summed=lambda table: table,
        classify=lambda batch: (batch["index"], batch["label"], logits[batch["index"]]),
    )
    recipe = ingest.recipes.imagenet(train=False, size=8)
    answers = Answers.of(engine, ingest.Loader(source, recipe, batch_size=32, last="pad"))
    shares, scores = torch.tensor(logits).softmax(1).numpy(), answers.summary()
    assert scores["val_loss"] == pytest.approx(log_loss(true, shares))
    assert scores["accuracy"] == (logits.argmax(1) == true).mean()
    epoch = {"epoch": 1, "loss": None, **scores}
    job = SimpleNamespace(model="small", train=source, classes=CLASSES, epochs=1)
    result = {"epochs": 1, "history": [epoch], "best": epoch, **scores}
    page = report.page(job, result, report.findings(source, answers)).decode()
    parser, tags = HTMLParser(), []
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes), []))
    parser.handle_data = lambda text: tags and tags[-1][2].append(text.strip())
    parser.feed(page)
    cells = [
        int("".join(text) or 0) for tag, own, text in tags if tag == "td" and "class" not in own
    ]
    assert cells == confusion_matrix(true, logits.argmax(1)).ravel().tolist()
    wrong = [n for n in np.argsort(shares[range(100), true]) if logits[n].argmax() != true[n]]
    names = [os.path.relpath(source.name(n), photos) for n in wrong[:24]]
    assert [own["alt"] for tag, own, _ in tags if tag == "img"] == names and str(photos) not in page
    assert "<b>é" not in page and "&lt;b&gt;é" in page


@pytest.mark.slow
def test_fine_tuning_holds_out_resumes_and_keeps_the_best(shared_ray, tmp_path):
    data, run = write_photos(tmp_path / "data", 60), tmp_path / "run"
    flags = [data, "--model", TINY, "--weights", "none", "--size", 32, "--output", run]
    first = command("train", *flags, "--epochs", 2, "--workers", 2, RAY_ADDRESS=shared_ray)
    assert (first["train_samples"], first["val_samples"]) == (48, 12)
    result = command("train", *flags, "--epochs", 4, RAY_ADDRESS=shared_ray)
    assert result["history"][:2] == first["history"] and len(result["history"]) == 4
    assert result["best"]["accuracy"] == max(epoch["accuracy"] for epoch in result["history"])
    source = ingest.open(data)
    held_out = source.split([0.8, 0.2], seed=0)[1]
    model = timm.create_model(TINY.removeprefix("timm/"), num_classes=4).eval()
    model.load_state_dict(torch.load(run / "best.pt"))
    shares = plain_loop(model, map(held_out.name, range(12)), size=32)
    assert log_loss(held_out.labels, shares) == pytest.approx(result["best"]["val_loss"], rel=0.02)
    assert "4 of 4 epochs" in (run / "report.html").read_text()


@pytest.mark.slow
def test_real_photographs_from_a_folder_to_predictions(data, resnet18, shared_ray, tmp_path):
    run, out = tmp_path / "run", tmp_path / "out.csv"
    flags = ["--model", "timm/resnet18.a1_in1k", "--epochs", 1, "--output", run]
    result = command("train", data / "imagenet", *flags, RAY_ADDRESS=shared_ray)
    arguments = "predict", data / "imagenet", out, "--model", run
    killed(lambda: [*tmp_path.glob(".out.csv.progress/*.npy")], *arguments, "--workers", 1)
    assert not out.exists() and 0 < command(*arguments)["kept"] < 153
    rows = rows_of(out)
    right = [
        row["class"] == Path(row["name"]).parent.name for row in rows if "/val/" in row["name"]
    ]
    assert len(rows) == 153 and np.mean(right) == pytest.approx(result["accuracy"])
    assert result["accuracy"] >= 0.8
