"""The compiled core's pixel kernels, against OpenCV, Pillow and NumPy."""

import io
import json
import re
import shutil
import sys

import cv2
import numpy as np
import pytest
from PIL import Image

import ingest
from actors import operations as op
from actors.backends import cpu
from actors.backends.cpu import compiled
from actors.core import library, tasks
from ingest import transforms as T
from tests.support.helpers import batch_of
from tests.support.kernel_fuzzing import (
    CASES,
    compare,
    compare_normalising,
    compare_padding,
    compare_views,
)
from tests.support.processes import run
from tests.support.streams import STORED, libraries

KERNELS = {
    name
    for source in library.SOURCES.rglob("*.c")
    for name in re.findall(r"^KERNEL\((\w+)\)", source.read_text(), re.MULTILINE)
}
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
def test_a_kernel_gives_the_librarys_pixels(name):
    assert compare(name, cases=60, seed=0), "the kernel disagreed, and has switched itself off"


def test_normalising_gives_numpys_floats():
    compare_normalising(cases=200, seed=0)
    compare_padding(cases=100, seed=0)


def test_views_lie_side_by_side():
    compare_views(cases=60, seed=0)


def test_every_kernel_is_used_with_the_releases_libraries(data):
    if libraries(data) != json.loads((STORED / "streams-1.json").read_text())["libraries"]:
        pytest.skip("OpenCV, Pillow or NumPy round otherwise here")
    assert {kernel for name in CASES for kernel in compare(name, 20, seed=1)} - {None} == KERNELS


def test_a_library_that_rounds_otherwise_has_the_last_word(monkeypatch):
    def truncating(brightness, image):
        return (image * brightness.factor).clip(0, 255).astype(np.uint8)

    monkeypatch.setitem(cpu.KERNELS, op.Brightness, truncating)
    monkeypatch.setattr(compiled, "agrees", compiled.agrees.__wrapped__)
    assert cpu.run([op.Brightness(0.9)], np.full((1, 1, 3), 1, np.uint8)).max() == 0


def test_a_crop_beyond_the_image_is_declined():
    image = np.zeros((4, 4, 3), np.uint8)
    for corner in (-1, 0), (0, -1), (3, 0), (0, 3):
        assert tasks.transform(image, [tasks.step(None, (2, 2), corner)], (2, 2)) is None


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_is_the_same_without_the_core(mixed, monkeypatch, name):
    source = ingest.open(mixed)
    found = batch_of(source, RECIPES[name])
    monkeypatch.setenv(library.VARIABLE, "0")
    np.testing.assert_equal(found, batch_of(source, RECIPES[name]))


def test_a_block_of_jpegs_takes_one_call(photos, monkeypatch):
    source, recipe = ingest.open(photos), ingest.Recipe([T.RandomCrop(32), T.RandomInvert()])
    answers, call = [], tasks.CoreTasks.run
    monkeypatch.setattr(
        tasks.CoreTasks, "run", lambda self: answers.append(call(self)) or answers[-1]
    )
    batch_of(source, recipe)
    assert answers == [[True] * len(source)]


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


@pytest.mark.slow
def test_kernels_under_sanitizers():
    done = run(sys.executable, "-m", "tests.support.kernel_fuzzing", "--seed", 0, "--cases", 60)
    assert sum(json.loads(done.stdout).values()) > 500
