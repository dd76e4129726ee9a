import json
import logging
import os
import sys
import tarfile
from functools import cache
from pathlib import Path

import pytest

import ingest
from ingest.runtime import executors, ranks
from tests.support.helpers import write_photos
from tests.support.writers import WRITERS, samples_of

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it asks PyPI for its newest version
USES_RAY = {"shared_ray", "no_ray", "executor", "ray_executor"}


def pytest_generate_tests(metafunc):
    if "on" in metafunc.fixturenames:  # each batch back end, on each device
        from tests.support.chains import EVERYWHERE

        metafunc.parametrize("on", EVERYWHERE)


@pytest.hookimpl(tryfirst=True)  # before xdist reads the marks
def pytest_collection_modifyitems(items):
    for item in items:  # one process runs them all, so that there is one Ray at a time
        asks_later = item.path.name in ("test_docs.py", "test_reference.py")
        if asks_later or USES_RAY & {*item.fixturenames}:
            item.add_marker(pytest.mark.xdist_group("ray"))
    # Tests that need Ray stopped come last, so that the shared one starts once.
    items.sort(key=lambda item: "no_ray" in item.fixturenames)


@pytest.fixture(scope="session")
def data():
    folder = os.environ.get("INGEST_TEST_DATA")
    if not folder or not Path(folder, "imagenet").is_dir():
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("INGEST_TEST_DATA does not name the folder of real test data")
    return Path(folder)


@pytest.fixture
def manuals_data(data, tmp_path, monkeypatch):
    """A working folder whose `data/` holds what the manual's examples open."""
    (tmp_path / "data").mkdir()
    nested = "ade20k/ADEChallengeData2016", "msd/Task04_Hippocampus"
    for folder in ("imagenet", "tfds", "coco", "yolo", "video", *nested):
        (tmp_path / "data" / folder.rpartition("/")[2]).symlink_to(data / folder)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def cifar(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cifar")
    with tarfile.open(data / "cifar10.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """100 small JPEGs of many sizes, in 4 class folders."""
    return write_photos(tmp_path_factory.mktemp("photos"), 100)


@pytest.fixture(scope="session")
def source(photos):
    return ingest.open(photos)


@pytest.fixture(scope="session")
def samples(source):
    return samples_of(source)


@pytest.fixture(scope="session")
def written(samples, tmp_path_factory):
    """From a format's name to a folder with the photos in it. Copy it before changing it."""
    return cache(lambda name: WRITERS[name](tmp_path_factory.mktemp("written") / "set", samples))


@pytest.fixture(scope="session", autouse=True)
def own_index_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def site_folder(tmp_path_factory):
    """A folder that every worker can import from, as from an installed package."""
    sys.path.append(str(folder := tmp_path_factory.mktemp("site")))
    return folder


@pytest.fixture(autouse=True)
def without_ray_unless_asked_for(request, monkeypatch):
    if not USES_RAY & {*request.fixturenames}:
        monkeypatch.setenv(executors.VARIABLE, executors.IN_PROCESS)


@pytest.fixture(params=executors.EXECUTORS)
def executor(request, monkeypatch):
    """The matrix: a test with this fixture holds every executor to its promise."""
    if request.param in (executors.RAY_DATA, executors.PLAIN_RAY):
        request.getfixturevalue("shared_ray")
    monkeypatch.setenv(executors.VARIABLE, request.param)
    return request.param


@pytest.fixture(params=["ray-data", "ray"])
def ray_executor(request, monkeypatch):
    """For what only a cluster can do, which takes longer."""
    monkeypatch.setenv(executors.VARIABLE, request.param)
    return request.param


@pytest.fixture
def local_workers(without_ray_unless_asked_for, monkeypatch):
    """Worker processes on two cores, as on a machine with no cluster."""
    monkeypatch.setenv(executors.VARIABLE, executors.LOCAL)
    monkeypatch.setattr(ranks, "cores", lambda: 2)


@pytest.fixture
def shared_ray():
    """The address of a Ray with 2 CPUs and a logical GPU, which stays up between tests."""
    import ray

    from ingest.runtime.ray import cluster

    if not ray.is_initialized():
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("RAY_ADDRESS", raising=False)
            patch.setattr(ranks, "cores", lambda: 2)
            cluster.connect(num_gpus=1)
    return ray.get_runtime_context().gcs_address


@pytest.fixture
def no_ray(monkeypatch):
    """For tests that start a cluster of their own."""
    import ray

    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    ray.shutdown()
    yield
    ray.shutdown()


@pytest.fixture
def cli(capfd):
    """Runs `ingest … --json` in this process. With `shared_ray`, it uses that cluster."""
    from jobs.cli import main

    def call(*arguments, status=0):
        capfd.readouterr()
        assert main([*map(str, arguments), "--json"]) == status, capfd.readouterr()
        return json.loads(capfd.readouterr().out.splitlines()[-1])

    log = logging.getLogger("ingest")
    before = log.handlers[:], log.level, log.propagate
    yield call
    log.handlers, level, log.propagate = before
    log.setLevel(level)


@pytest.fixture
def resnet18():
    import timm

    try:
        model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    except OSError:
        pytest.skip("timm/resnet18.a1_in1k has not been downloaded")
    return model.eval().requires_grad_(False)
