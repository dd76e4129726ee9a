"""All other tests run on the newest Ray. These run on the oldest, and on one with no hooks."""

import json
import re
import sys
import tomllib

import pytest

import ingest
from ingest.runtime import executors
from tests.support.processes import REPOSITORY, run
from tests.support.streams import record

OLDEST = REPOSITORY / ".venv/oldest-ray"
ON_THE_OLDEST = {
    "loaders": [
        "test_digests.py",
        "loader/test_loader.py",
        "loader/test_resume.py",
        "loader/test_bad_samples.py",
    ],
    "pools": [
        "loader/test_pools.py",
        "loader/test_ray_datasets.py",
        "frameworks/torch/dataloader/test_cluster.py",
    ],
}
RECORD = """
import json, pathlib, sys
from tests.support.streams import record
from ingest.runtime import executors
print(json.dumps([record("simclr options", pathlib.Path(sys.argv[1])), executors.chosen()]))
"""
WITHOUT_HOOKS = """
import builtins
imports = builtins.__import__
def refuse(name, names=None, *others, **options):
    is_ours = (names or {}).get("__name__", "").startswith("ingest")
    if is_ours and name.startswith(("ray._", "ray.core", "ray.experimental", "ray.data._")):
        raise ImportError(name)
    return imports(name, names, *others, **options)
builtins.__import__ = refuse
"""


@pytest.fixture
def oldest(no_ray):
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    (least,) = re.findall(r"ray\[data,train\]>=([\d.]+)'", str(project["dependencies"]))
    assert [*OLDEST.glob(f"ray-{least}.0.dist-info")], "`make test-slow` installs it"
    return {"PYTHONPATH": ":".join(map(str, [OLDEST, REPOSITORY]))}


def assert_plain_ray_gives_the_same(data, script, **environment):
    printed = run(
        sys.executable, "-c", script, data, INGEST_EXECUTOR="ray-data", **environment
    ).stdout
    found, executor = json.loads(printed.splitlines()[-1])
    assert executor == "ray"
    assert found == record("simclr options", data, ingest.Pool(workers=0))


def test_the_newest_ray_has_the_hooks():
    assert executors.has_ray_data_hooks()


def test_outside_its_workers_ray_train_gives_no_rank():
    script = "import ray.train; from ingest.runtime import ranks; print(*ranks.find())"
    done = run(sys.executable, "-c", script, RAY_TRAIN_V2_ENABLED="0", RANK="2", WORLD_SIZE="3")
    assert done.stdout.split() == ["2", "3"]


@pytest.mark.slow
def test_a_ray_without_hooks_gives_the_same_batches_and_state(data, no_ray):
    assert_plain_ray_gives_the_same(data, WITHOUT_HOOKS + RECORD, PYTHONPATH=str(REPOSITORY))


@pytest.mark.slow
def test_the_oldest_ray_gives_the_same_batches_and_state(data, oldest):
    assert_plain_ray_gives_the_same(data, RECORD, **oldest)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("files", ON_THE_OLDEST.values(), ids=ON_THE_OLDEST)
def test_the_promises_hold_on_the_oldest_ray(oldest, files):
    chosen = "-k", "(ray-data or test_pools or test_ray_datasets) and not each_pass"
    done = run(
        sys.executable,
        "-m",
        "pytest",
        *(f"tests/ingest/{name}" for name in files),
        *chosen,
        cwd=REPOSITORY,
        timeout=580,
        **oldest,
    )
    assert " passed" in done.stdout


@pytest.mark.slow
def test_two_workers_train_on_the_oldest_ray(cifar, oldest, tmp_path):
    flags = "--workers", 2, "--size", 32, "--epochs", 2, "--output", tmp_path / "run", "--json"
    main = "import sys, jobs.cli; sys.exit(jobs.cli.main())"
    result = json.loads(run(sys.executable, "-c", main, "train", cifar, *flags, **oldest).stdout)
    assert result["accuracy"] > 0.25
