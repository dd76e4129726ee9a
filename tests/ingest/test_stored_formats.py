"""What earlier releases stored still opens."""

import io
import json
import shutil
import tarfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from PIL import Image

import ingest
from jobs.train import checkpoints
from tests.support.helpers import SMALL, write_photos
from tests.support.processes import command

STORED = Path(__file__).parents[1] / "stored"
STATE = {"version": 1, "seed": 0, "shuffle": True, "epoch": 3, "step": 1, "steps_per_epoch": None}


@pytest.mark.parametrize(
    ("opened", "samples", "fingerprint"),
    [
        (lambda data: ingest.open(data / "imagenet/val"), 30, "2f233e8312e92a881e962303634b4403"),
        (
            lambda data: ingest.open(data / "imagenet/val").select([3, 1, 2, 9]),
            4,
            "9ad967641bfe074d01502e175dd05ec1",
        ),
        (lambda data: ingest.open(data / "odd"), 233, "ffbfe96f39b6fca72cbdcebdcd6a634e"),
    ],
)
def test_loader_state_version_1(data, opened, samples, fingerprint):
    loader = ingest.Loader(opened(data), SMALL, batch_size=2)
    state = {**STATE, "samples": samples, "source": fingerprint, "position": 3 * samples + 2}
    loader.load_state_dict(state)
    assert (loader.epoch, loader.step) == (3, 1) and loader.state_dict() == state


def test_a_checkpoint_without_a_framework_is_torchs(tmp_path):
    settings = {"model": "small", "recipe": "imagenet", "size": 32, "classes": ["a"]}
    state = {**STATE, "source": "0"}
    (tmp_path / "run.json").write_text(json.dumps({"version": 1, **settings, "loader": state}))
    job = SimpleNamespace(**settings, framework="torch", mode=None, output="runs")
    job.multi_label = job.ignores_zero = False
    job.train = SimpleNamespace(fingerprint="0")
    engine = SimpleNamespace(load=lambda folder: None)
    assert checkpoints.load(tmp_path, job, engine)["loader"] == state
    job.framework = "tensorflow"
    with pytest.raises(ingest.ConfigError, match="framework 'torch', not 'tensorflow'"):
        checkpoints.load(tmp_path, job, engine)


def stored_samples(name, recipe):
    source = ingest.open(STORED / name)
    with ingest.Loader(source, recipe, batch_size=1, shuffle=False) as loader:
        return source, [(batch["image"][0], batch["label"][0]) for batch in loader]


def test_pack_version_1():
    rows, columns = np.indices((160, 192))
    ramp = np.dstack([rows, columns, (rows + columns) // 2]).astype(np.uint8)
    Image.fromarray(ramp).save(jpeg := io.BytesIO(), "JPEG", quality=50)
    source, (first, second) = stored_samples("pack-1", ingest.Recipe([], layout="channels_last"))
    assert source.classes == ["a", "b"] and (first[1], second[1]) == (0, 1)
    assert np.array_equal(first[0], Image.open(jpeg))
    assert np.array_equal(second[0], np.full((8, 8, 3), [10, 20, 30]))


def test_pack_of_videos_version_1():
    pytest.importorskip("av")
    source = ingest.open(STORED / "video-pack-1")
    levels = np.arange(0, 250, 25)[:, None, None, None]
    assert (source.classes, source[1]["label"]) == (["a", "b"], 1)
    assert source[1]["video"].shape == (10, 16, 32, 3)
    assert np.abs(source[1]["video"] - levels).max() < 5


def test_features_version_1():
    source, samples = stored_samples("features-1", ingest.Recipe([]))
    vectors, labels = zip(*samples, strict=True)
    assert source.classes == ["a", "b"] and labels == (0, 1) and source.name(1).endswith("flat.png")
    assert np.array_equal(vectors, np.load(STORED / "features-1/feature_0.npy"))


def test_prepared_volumes_version_1():
    source, samples = stored_samples("volumes-1", ingest.recipes.nnunet(train=False))
    voxels = np.arange(1, 721).reshape(8, 9, 10).T[..., None]
    assert source.classes == ["class 0", "class 1"]
    for scale, (image, label) in zip((1, 2), samples, strict=True):
        assert np.allclose(image, (voxels - voxels.mean()) / voxels.std(), atol=1e-5)
        assert np.array_equal(label, voxels > 240 * scale)


def test_cache_and_index_version_1(tmp_path):
    root, fetched = shutil.copytree(STORED / "cache-1", tmp_path / "copy"), []

    class Bucket(DirFileSystem):
        """Entries are kept by path and version, which here are the same on every machine."""

        def __init__(self):
            super().__init__(str(root), LocalFileSystem())

        def info(self, path, **options):
            return {**super().info(path), "ETag": "1"}

        def cat_file(self, path, **options):
            fetched.append(path)
            return super().cat_file(path, **options)

    samples = list(ingest.open("set", filesystem=Bucket(), cache_dir=root / "cache"))
    assert [sample["label"] for sample in samples] == [0, 1, 0, 1]
    assert [s["image"][0, 0].tolist() for s in samples] == [
        [n, 2 * n, 3 * n] for n in (0, 10, 20, 30)
    ]
    assert set(fetched) == {"set/index.json"}


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "tensorflow"])
def test_training_run_version_1(shared_ray, tmp_path, framework):
    """One epoch from weights of zero, which is why the archive is small."""
    with tarfile.open(STORED / f"run-{framework}-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    (run,) = tmp_path.glob("run/checkpoints/*/run.json")
    (loss,) = json.loads(run.read_text())["result"]["losses"]
    flags = [
        "--size",
        16,
        "--batch-size",
        4,
        "--framework",
        framework,
        "--output",
        tmp_path / "run",
    ]
    result = command(
        "train", write_photos(tmp_path / "photos", 8), *flags, "--epochs", 2, RAY_ADDRESS=shared_ray
    )
    assert result["losses"][0] == loss and len(result["losses"]) == 2
    assert result["stats"]["batches"] == 2
