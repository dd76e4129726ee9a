"""`check` and `preview` with a recipe from the user's own file."""

import numpy as np
import pytest
import tifffile
from PIL import Image

RECIPES = """
import ingest
from ingest import transforms as T
from own_neighbour import picky

strict = ingest.Recipe([T.Map(picky), T.Resize((8, 6)), T.Normalize([0.5] * 3, [0.5] * 3)])
uneven = [T.Resize(8)]
bands = ingest.Recipe([T.Resize((4, 4))], pixels="stored")

def red():
    return T.Map(lambda sample, rng: {"image": sample["image"][:9, :9] * 0 + [255, 0, 0]})
"""
NEIGHBOUR = """
def picky(sample, rng):
    return sample if sample["index"] != 7 else {}["seven"]
"""


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("code")
    (folder / "own_neighbour.py").write_text(NEIGHBOUR)
    (folder / "own_steps.py").write_text(RECIPES)
    return folder / "own_steps.py"


def test_check_names_the_samples_that_a_recipe_fails_on(
    photos, source, file, cli, executor, monkeypatch
):
    monkeypatch.setattr(
        "ingest.tools.checker.report.WORTH_A_CLUSTER", 1000 if executor == "in-process" else 10
    )
    report = cli("check", photos, "--recipe", f"{file}:strict", status=1)
    (bad,) = report["bad"]
    assert bad["name"] == source.name(7) and "KeyError: 'seven'" in bad["reason"]
    assert report["results"] == {"float32 3x8x6": 99} and not report["warnings"]


def test_check_warns_of_results_that_do_not_stack(photos, file, cli, monkeypatch):
    monkeypatch.chdir(file.parent)
    assert "do not stack" in cli("check", photos, "--recipe", "own_steps:uneven")["warnings"][0]
    assert cli("check", photos, "--recipe", "imagenet")["results"] == {"float32 3x224x224": 100}


def test_bands_of_floats_are_checked_and_drawn_as_stored(file, cli, tmp_path):
    (root := tmp_path / "scenes").mkdir()
    scene = np.ones((16, 16, 5), np.float32) * np.float32([-1, 0, 1, 2, 4])
    tifffile.imwrite(root / "a.tif", scene, photometric="minisblack", planarconfig="contig")
    assert cli("check", root, status=1)["bad"]
    assert cli("check", root, "--recipe", f"{file}:bands")["results"] == {"float32 5x4x4": 1}
    cli("preview", root, "--recipe", f"{file}:bands", "--output", tmp_path / "sheet.png")
    middles = np.array(Image.open(tmp_path / "sheet.png"))[140, 120::224, 0]
    assert middles.tolist() == [0, 51, 102, 153, 255]


def test_preview_draws_what_a_function_returns(photos, file, cli, tmp_path):
    cli("preview", photos, "--recipe", f"{file}:red", "--output", tmp_path / "sheet.png")
    assert Image.open(tmp_path / "sheet.png").getpixel((100, 100)) == (255, 0, 0)


def test_what_cannot_be_loaded_is_named(photos, file, cli, tmp_path):
    (tmp_path / "broken.py").write_text("steps = []\nsize = 1 / 0\n")
    for recipe, words in {
        f"{file}:other": "no recipe 'other'; it has strict, bands",
        f"{tmp_path}/absent.py:steps": "there is no file",
        f"{tmp_path}/broken.py:steps": "broken.py, line 2",
        "absent_module:steps": "No module named",
    }.items():
        assert words in cli("check", photos, "--recipe", recipe, status=2)["error"]
