"""`Pool(workers=0)`. The `executor` fixture holds it to the same promises as the others."""

import sys
import threading

import cv2
import pytest

import ingest
from ingest import transforms as T
from tests.support.helpers import SMALL
from tests.support.processes import run

NO_RAY = """
import sys
sys.modules["ray"] = None  # importing it is now an error
import ingest
from jobs.cli import main
source, recipe = ingest.open(sys.argv[1]), ingest.recipes.imagenet(size=16)
with ingest.Loader(source, recipe, batch_size=8, pool=ingest.Pool(workers=0)) as loader:
    print(len(list(loader)), loader.state_dict()["epoch"], loader.stats()["samples"])
print(recipe(source[3])["image"].shape, flush=True)
sys.exit(main(["bench", sys.argv[1], "--decode-workers", "0", "--size", "16", "--steps", "2"]))
"""


def test_ray_is_never_imported(photos):
    lines = run(sys.executable, "-c", NO_RAY, photos, INGEST_EXECUTOR="").stdout.splitlines()
    assert lines[:2] == ["12 1 96", "(3, 16, 16)"] and "images/s" in lines[2]


def test_a_transform_runs_in_the_callers_thread_for_the_batch_that_is_asked_for(source):
    seen, lock = [], threading.Lock()  # which could not be sent to a worker

    def note(sample, rng):
        with lock:
            seen.append((threading.current_thread(), sample["index"]))
        return sample

    recipe, threads = ingest.Recipe([T.CenterCrop(4), T.Map(note)]), cv2.getNumThreads()
    batch = next(iter(ingest.Loader(source, recipe, batch_size=5, pool=ingest.Pool(workers=0))))
    assert seen == [(threading.current_thread(), sample) for sample in batch["index"]]
    assert cv2.getNumThreads() == threads


def test_a_state_moves_between_executors(source, executor):
    with ingest.Loader(source, SMALL, batch_size=10) as first:
        batches = iter(first)
        next(batches), next(batches)
        state, expected = first.state_dict(), [batch["image"].tobytes() for batch in batches]
    second = ingest.Loader(source, SMALL, batch_size=10, pool=ingest.Pool(workers=0))
    second.load_state_dict(state)
    assert [batch["image"].tobytes() for batch in second] == expected
    assert second.state_dict() == first.state_dict()


def test_what_needs_a_cluster_says_so(source, monkeypatch):
    with pytest.raises(ingest.ConfigError, match="workers=0"):
        ingest.Loader(source, SMALL, batch_size=4, pool=ingest.Pool(workers=0)).to_ray_dataset()
    monkeypatch.setenv("INGEST_EXECUTOR", "spark")
    with pytest.raises(ingest.ConfigError, match="INGEST_EXECUTOR must be one of"):
        next(iter(ingest.Loader(source, SMALL, batch_size=4)))
