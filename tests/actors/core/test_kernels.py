"""The compiled core's pixel kernels, against OpenCV, Pillow and NumPy."""

import colorsys
import io
import json
import shutil
import sys

import cloudpickle
import cv2
import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import ingest
from actors import operations as op
from actors.backends import cpu
from actors.core import library, tasks
from ingest import transforms as T
from ingest.pipeline.pipeline import Pipeline
from tests.support.helpers import batch_of
from tests.support.kernel_fuzzing import CASES, OTHERS, compare
from tests.support.processes import run

CROP, NORMALIZE = T.RandomResizedCrop(64), T.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.25])
RECIPES = {
    "imagenet": ingest.recipes.imagenet(size=64),
    "evaluation": ingest.recipes.imagenet(size=56, train=False, keep_aspect=True),
    "simclr": ingest.recipes.simclr(size=96),
    "simclr evaluation": ingest.recipes.simclr(size=96, train=False),
    "policy": ingest.Recipe([CROP, T.RandAugment(3), NORMALIZE, T.RandomErasing(), T.MixUp()]),
    "partly compiled": ingest.Recipe([CROP, T.RandomCrop(64, 4), T.ColorJitter(0.4, hue=0.1)]),
    "only a crop": ingest.Recipe([T.CenterCrop(20)]),
    "named views": ingest.Recipe([T.Views(image=[[CROP], [CROP]], small=[[T.Resize((9, 7))]])]),
}


@pytest.fixture(autouse=True)
def as_in_a_worker():
    assert library.load(), library.why_not()
    before = cv2.getNumThreads()
    cv2.setNumThreads(0)
    yield
    cv2.setNumThreads(before)


@pytest.fixture(scope="module")
def mixed(photos, tmp_path_factory):
    """Baseline JPEGs, among files that the core leaves to the libraries."""
    folder = shutil.copytree(photos / "class0", tmp_path_factory.mktemp("mixed") / "all/one")
    turned = Image.Exif()
    turned[0x0112] = 6
    others = [{"format": "PNG"}, {"progressive": True}, {"exif": turned}]
    for path, options in zip(sorted(folder.iterdir())[1::3], others, strict=False):
        Image.open(io.BytesIO(path.read_bytes())).save(path, **options)
    return folder.parent


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_has_one_result_within_a_level_of_the_librarys(name):
    compare(name, cases=20, seed=0)


@pytest.mark.parametrize("comparison", OTHERS)
def test_the_cores_other_work_is_exact(comparison):
    comparison(cases=60, seed=0)


@pytest.mark.parametrize("turns", [-0.5, -0.013, 0, 1 / 6, 0.41, 0.99999999])
def test_a_turned_hue_is_the_nearest_to_the_exact_one(turns):
    image = np.random.default_rng(0).integers(256, size=(1, 500, 3), dtype=np.uint8)
    colours = (colorsys.rgb_to_hsv(*pixel) for pixel in image[0].tolist())
    exact = [colorsys.hsv_to_rgb((hue + turns) % 1, *rest) for hue, *rest in colours]
    assert np.abs(cpu.run([op.Hue(turns)], image) - exact).max() < 0.51


@pytest.mark.parametrize(
    "operation",
    [
        op.Blur(0.7, 5, 5, True),
        op.Blur(30, 241, 241, True),
        op.ResizeTo(37, 91, "bicubic", False),
        op.BicubicAffine(np.array([[0.3, 0.1, 3.3], [0.1, 0.4, 4.1]]), 40, 40, True),
    ],
)
def test_a_flat_image_stays_flat(operation):
    for level in range(0, 256, 15):
        assert (cpu.run([operation], np.full((50, 60, 3), level, np.uint8)) == level).all()


def test_a_crop_beyond_the_image_is_declined():
    image = np.zeros((4, 4, 3), np.uint8)
    for corner in (-1, 0), (0, -1), (3, 0), (0, 3):
        assert tasks.transform(image, [tasks.step(None, (2, 2), corner)], (2, 2)) is None


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_differs_only_by_rounding_without_the_core(mixed, monkeypatch, name):
    source = ingest.open(mixed)
    found = batch_of(source, RECIPES[name])
    monkeypatch.setenv(library.VARIABLE, "0")
    expected = batch_of(source, RECIPES[name])
    if "simclr" in name or name in ("policy", "partly compiled"):
        error = np.abs(found.pop("image").astype(float) - (image := expected.pop("image")))
        assert error.mean() < 0.25 * np.ptp(image) / 255
    np.testing.assert_equal(found, expected)


@pytest.mark.parametrize("kind", ["turned", "label maps"])
def test_a_block_of_jpegs_takes_one_call(tmp_path, monkeypatch, kind):
    rng, exif = np.random.default_rng(0), Image.Exif()
    for folder in ("images", "masks") if kind == "label maps" else ("images", "others"):
        (tmp_path / folder).mkdir()
        for number in range(8):
            exif[0x0112] = number + 1 if kind == "turned" else 1
            image = Image.fromarray(rng.integers(256, size=(40, 56, 3), dtype=np.uint8))
            if folder == "masks":
                image.convert("L").save(tmp_path / f"masks/{number}.png")
            else:
                image.save(tmp_path / f"{folder}/{number}.jpg", exif=exif)
    source = ingest.open(tmp_path)
    recipe = ingest.Recipe([T.RandomRotation(30, "bilinear"), T.RandomCrop(32), T.RandomInvert()])
    answers, call = [], tasks.CoreTasks.run
    with monkeypatch.context() as patch:
        patch.setattr(
            tasks.CoreTasks, "run", lambda self: answers.append(call(self)) or answers[-1]
        )
        found = batch_of(source, recipe)
    assert answers == [[True] * len(source)]
    monkeypatch.setenv(library.VARIABLE, "0")
    expected = batch_of(source, recipe)
    assert np.abs(found["image"].astype(int) - expected["image"]).max() <= 1
    assert np.array_equal(found["label"], expected["label"])


def test_rows_after_a_damaged_one_keep_their_pixels(mixed, tmp_path, monkeypatch):
    folder = shutil.copytree(mixed, tmp_path / "damaged")
    path = sorted(folder.glob("*/*"))[2]
    file = path.read_bytes()
    path.write_bytes(file[: file.index(b"\xff\xda") + 40] + file[-2:])

    def load():
        source, recipe = ingest.open(folder), RECIPES["evaluation"]
        with ingest.Loader(source, recipe, batch_size=64, max_errors=1) as loader:
            return next(iter(loader)), loader.stats()

    found, stats = load()
    assert stats["compiled_core"] is True and "compiled core" not in str(stats)
    monkeypatch.setenv(library.VARIABLE, "0")
    expected, stats = load()
    assert stats["compiled_core"] is False and "compiled core: INGEST_CORE=0" in str(stats)
    assert np.flatnonzero(~found["mask"]).tolist() == [2]
    np.testing.assert_equal(found, expected)


@pytest.mark.parametrize(
    ("trainer", "worker", "message"),
    [("1", "0", "worker on .* does not"), ("0", "1", "trainer's process does not")],
)
def test_a_worker_must_agree_with_the_trainer_on_the_core(
    photos, monkeypatch, trainer, worker, message
):
    monkeypatch.setenv(library.VARIABLE, trainer)
    catalog = ingest.open(photos).catalog
    sent = cloudpickle.dumps(Pipeline.of(catalog, RECIPES["imagenet"].bind(catalog.schema)))
    monkeypatch.setenv(library.VARIABLE, worker)
    with pytest.raises(library.MixedClusterError, match=message):
        cloudpickle.loads(sent).decode(pa.table({}))


@pytest.mark.slow
def test_kernels_under_sanitizers():
    done = run(sys.executable, "-m", "tests.support.kernel_fuzzing", "--seed", 0, "--cases", 60)
    assert sum(json.loads(done.stdout).values()) > 500
