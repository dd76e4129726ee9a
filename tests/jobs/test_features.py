import json
import os

import cv2
import numpy as np
import pyarrow.parquet
import pytest
import timm
import torch
from PIL import Image
from torchvision.models import ResNet18_Weights

import ingest
from jobs.features import _squeezing
from jobs.train.torch import backbones
from tests.support.helpers import batch_of, write_photos
from tests.support.processes import command, killed

TINY = ["--model", "resnet18", "--weights", "none", "--size", 32, "--workers", 1]


def plain_loop(model, source):
    model.reset_classifier(0)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    for sample in range(len(source)):
        yield model(transform(Image.open(source.name(sample)).convert("RGB"))[None])[0].numpy()


@pytest.mark.slow
def test_features_equal_a_plain_loops_and_train_a_head(data, resnet18, shared_ray, cli, tmp_path):
    flags = ["--model", "timm/resnet18.a1_in1k", "--split", "val", "--batch-size", 8]
    cli("features", data / "imagenet", tmp_path, *flags)
    source = ingest.open(data / "imagenet", split="val")
    features, labels = (
        np.concatenate([np.load(tmp_path / f"{kind}_{n}.npy") for n in range(4)])
        for kind in ("feature", "label")
    )
    assert np.allclose(features, [*plain_loop(resnet18, source)], atol=1e-4)
    names = json.loads((tmp_path / "index.json").read_text())["names"]
    assert [name.split("/")[-2] for name in names] == [source.classes[n] for n in labels]
    head, exported = torch.nn.Linear(512, len(source.classes)), ingest.open(tmp_path)
    optimizer = torch.optim.Adam(head.parameters(), 0.01)
    assert (exported.classes, exported.name(29)) == (source.classes, source.name(29))
    with ingest.Loader(exported, ingest.Recipe([]), batch_size=10, steps_per_epoch=60) as loader:
        for batch in loader.torch():
            assert np.array_equal(batch["image"], features[batch["index"]])
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(head(batch["image"]), batch["label"]).backward()
            optimizer.step()
    assert np.array_equal(head(torch.tensor(features)).argmax(1), labels)


def test_a_size_scales_the_models_own_preprocessing(source):
    image = Image.open(source.name(0))
    expected = ResNet18_Weights.DEFAULT.transforms(crop_size=56, resize_size=64)(image)
    own = backbones.load("resnet18", "none", 56).recipe
    assert np.allclose(own(source[0])["image"], expected, atol=1e-5)
    squeezed = cv2.resize(np.array(image), (64, 64))[4:60, 4:60] / 255
    squeezed = (squeezed - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    assert np.allclose(_squeezing(own)(source[0])["image"], squeezed.transpose(2, 0, 1), atol=1e-5)


def test_weights_of_a_deeper_model_are_refused(tmp_path):
    torch.save(timm.create_model("resnet18", num_classes=3).state_dict(), file := tmp_path / "w.pt")
    assert backbones.load("timm/resnet18", str(file), None)
    torch.save(timm.create_model("resnet34").state_dict(), file)
    with pytest.raises(ingest.ConfigError, match=r"larger model: it also has layer1\.2"):
        backbones.load("resnet18", str(file), None)


@pytest.mark.slow
def test_an_export_is_never_reported_for_other_images(shared_ray, cli, tmp_path):
    photos, out = write_photos(tmp_path / "photos", 70), tmp_path / "out"
    first, index = out / "feature_0.npy", out / "index.json"

    def export(*flags, **expected):
        return cli("features", photos, out, *TINY, *flags, **expected)

    def forget_the_digest():
        """As in an older export."""
        record = json.loads(index.read_text())
        del record["content"]
        index.write_text(json.dumps(record))

    assert export()["written"] == 2
    before = np.load(first)
    os.utime(changed := photos / "class0/004.jpg", (0, 0))
    assert export()["written"] == 0
    forget_the_digest()
    assert export()["written"] == 0
    Image.open(changed).rotate(180).save(changed)
    assert "other images" in export(status=2)["error"]
    forget_the_digest()
    assert "feature_0.npy differs" in export(status=2)["error"]
    assert np.array_equal(np.load(first), before)
    (out / "notes.txt").write_text("mine")
    assert export("--overwrite", "--batch-size", 70)["written"] == 1
    assert np.flatnonzero((np.abs(np.load(first)[:64] - before) > 1e-3).any(1)).tolist() == [1]
    names = {path.name for path in out.iterdir()} - {".lock"}
    assert names == {"feature_0.npy", "label_0.npy", "index.json", "notes.txt"}


@pytest.mark.slow
def test_parquet_and_refusals(shared_ray, cli, tmp_path):
    photos, out = write_photos(tmp_path / "photos", 10), tmp_path / "out"
    flags = [*TINY, "--format", "parquet", "--batch-size", 4]
    assert cli("features", photos, out, *flags)["written"] == 3
    table, batch = (
        pyarrow.parquet.read_table(out / "feature_1.parquet"),
        batch_of(ingest.open(out), ingest.Recipe([])),
    )
    assert np.array_equal(table["feature"].to_pylist(), batch["image"][4:8])
    assert table["label"].to_pylist() == batch["label"][4:8].tolist() == [1, 1, 2, 2]
    assert table["name"][0].as_py() == ingest.open(photos).name(4)
    other = cli("features", photos, out, *flags, "--model", "resnet34", status=2)
    assert "another model: 'resnet18'" in other["error"]
    (photos / "class0/000.jpg").write_bytes(b"<html>")
    assert "another source" in cli("features", photos, out, *flags, status=2)["error"]
    assert "000.jpg" in cli("features", photos, tmp_path / "new", *flags, status=1)["error"]
    assert (
        "did you mean resnet18"
        in cli("features", photos, out, "--model", "resnt18", status=2)["error"]
    )


@pytest.mark.slow
def test_a_run_killed_three_times_gives_the_files_of_a_clean_one(
    data, resnet18, shared_ray, tmp_path
):
    arguments = [
        "features",
        data / "imagenet",
        "--model",
        "timm/resnet18.a1_in1k",
        "--batch-size",
        2,
    ]
    out, clean = tmp_path / "out", tmp_path / "clean"
    for count in (2, 14, 28):
        killed(
            lambda n=count: len([*out.glob("label_*")]) >= n,
            *arguments,
            out,
            RAY_ADDRESS=shared_ray,
        )
    (out / "label_0.npy").unlink()
    kept = (out / "feature_1.npy").stat().st_mtime_ns
    assert command(*arguments, out, RAY_ADDRESS=shared_ray)["written"] <= 62 - 27
    command(*arguments, clean, "--workers", 1, RAY_ADDRESS=shared_ray)
    files = [{f.name: f.read_bytes() for f in folder.iterdir()} for folder in (out, clean)]
    assert files[0] == files[1] and (out / "feature_1.npy").stat().st_mtime_ns == kept
