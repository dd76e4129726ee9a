import csv
import json
import re
import shlex
import shutil
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

import ingest
from actors.core import library
from jobs.cli import _parser
from tests.support.environments import environment_with
from tests.support.helpers import write_photos
from tests.support.processes import REPOSITORY, run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

WITHOUT_EXTRAS = """
import hashlib, json, sys
sys.modules.update(torch=None, torchvision=None, tensorflow=None, nvidia=None)
sys.modules.update(dict.fromkeys(["botocore", "pycurl", "google.cloud", "pycocotools", "av"]))
import ingest
from actors.core import library
with ingest.Loader(ingest.open("data/train"), ingest.recipes.imagenet(), batch_size=8) as loader:
    batches = [(b["image"].shape, hashlib.sha256(b["image"].tobytes()).hexdigest()) for b in loader]
print(json.dumps([ingest.__file__, library.why_not(), batches]))
"""


def wheel(folder, **compiler):
    """Built from the sdist."""
    run(sys.executable, "-m", "build", "--no-isolation", "-o", folder, REPOSITORY, **compiler)
    (built,) = folder.glob("*.whl")
    assert built.name.endswith("-py3-none-any.whl") == bool(compiler)
    return built


@pytest.fixture(scope="module")
def with_core(tmp_path_factory):
    return wheel(tmp_path_factory.mktemp("wheel"))


def test_the_wheel_carries_the_core_and_suits_old_linuxes(with_core):
    assert with_core.name.startswith(f"ray_ingest-{ingest.__version__}-")
    names = zipfile.ZipFile(with_core).namelist()
    assert [name for name in names if name.endswith(".so")] == [
        f"actors/core/{library.path().name}"
    ]
    shown = run(sys.executable, "-m", "auditwheel", "show", with_core).stdout
    assert re.search(r'platform tag: "manylinux_2_17_', " ".join(shown.split())), shown


def from_readme(pattern):
    line = re.search(f"^{pattern}", (REPOSITORY / "README.md").read_text(), re.MULTILINE)
    assert line, f"the README shows no such command: {pattern}"
    return shlex.split(line[0], comments=True)


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_readmes_commands_in_a_fresh_environment(
    data, resnet18, with_core, no_ray, tmp_path, origin
):
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
    declared = ["pip", *project["project"]["dependencies"]]
    declared += project["project"]["optional-dependencies"]["timm"]
    declared += project["build-system"]["requires"] * (origin == "git")
    programs = environment_with(declared, tmp_path / "venv")
    url = with_core.as_uri() if origin == "wheel" else f"git+file://localhost{REPOSITORY}"
    outside = {"cwd": tmp_path, "PYTHONPATH": ""}
    pip = programs / "python", "-m", "pip", "install", "--no-index", "--no-build-isolation"
    run(*pip, f"ray-ingest[timm] @ {url}", **outside)
    (tmp_path / "jobs.py").write_text("raise SystemExit('a file of the user')")

    train, predict = from_readme("ingest train .*timm/.*"), from_readme("ingest predict .*")
    shutil.copytree(data / "imagenet/train", tmp_path / "photos")  # class folders, and no splits
    train[2], predict[2] = "photos", data / "imagenet/val"
    run(programs / "ingest", *train[1:], "--epochs", 1, **outside)
    run(programs / "ingest", *predict[1:], **outside)
    table = _parser().parse_args([*map(str, predict[1:])]).output
    rows = [*csv.DictReader((tmp_path / table).read_text().splitlines())]
    assert len(rows) == 30
    assert sum(row["class"] == Path(row["name"]).parent.name for row in rows) >= 24


@pytest.mark.parametrize("has_compiler", [True, False])
def test_without_extras(with_core, no_ray, tmp_path, has_compiler):
    package = with_core if has_compiler else wheel(tmp_path, CC=str(tmp_path / "missing"))
    site = tmp_path / "site"
    flags = ["--no-index", "--no-deps", "--no-build-isolation", "--target", site]
    run(sys.executable, "-m", "pip", "install", *flags, package)
    assert (site / "ingest/py.typed").exists()
    write_photos(tmp_path / "data/train", 16)
    outside = {"cwd": tmp_path, "PYTHONPATH": str(site)}
    script = sys.executable, "-c", WITHOUT_EXTRAS
    place, why_not, batches = json.loads(run(*script, **outside).stdout)
    assert place.startswith(str(site))
    assert why_not is None if has_compiler else "not built" in why_not
    assert [shape for shape, _ in batches] == [[8, 3, 224, 224]] * 2
    assert batches == json.loads(run(*script, cwd=tmp_path, INGEST_CORE="0").stdout)[2]
