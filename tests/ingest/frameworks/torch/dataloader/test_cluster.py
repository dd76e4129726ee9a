"""`ingest.DataLoader` with its workers on Ray."""

import importlib
import os
import threading
from itertools import islice

import numpy as np
import pytest
import torch
from torchvision.datasets import ImageFolder

import ingest
from tests.support.loaders import TRAIN, assert_same, ids, numbers, rows, stream

POOL = ingest.Pool(workers=2)


@pytest.mark.slow
def test_the_cluster_gives_what_this_machine_gives(shared_ray, photos, tmp_path, monkeypatch):
    import ray

    np.save(tmp_path / "rows.npy", np.arange(10**6))
    dataset = numbers(23, bad={5})
    dataset.rows = np.load(tmp_path / "rows.npy", mmap_mode="r")
    options = {"batch_size": 4, "shuffle": True, "seed": 1, "max_errors": 1}
    here = ingest.DataLoader(dataset, **options)
    monkeypatch.setenv("RAY_ADDRESS", shared_ray)
    shipped, put = [], ray.put
    monkeypatch.setattr(ray, "put", lambda value: shipped.append(value) or put(value))
    with ingest.DataLoader(dataset, num_workers=2, **options) as there:
        for dataset.offset in (0, 0, 100):
            assert rows(there) == rows(here)
        datasets = [value for value in shipped if isinstance(value, np.ndarray)]
        assert len(datasets) == 2 and datasets[0].size < 10**5
        assert isinstance(there.errors[0], KeyError)
        next(batches := iter(there))
        here.load_state_dict(there.state_dict())
        ray.kill(there._cluster._actors[1], no_restart=False)
        assert rows(batches) == rows(here)


@pytest.mark.slow
def test_streams_and_the_fast_path(shared_ray, photos):
    here = ingest.DataLoader(stream(), 4, num_workers=2, persistent_workers=True, seed=0)
    with ingest.DataLoader(stream(), 4, pool=POOL, persistent_workers=True, seed=0) as there:
        assert [rows(there), rows(there)] == [rows(here), rows(here)]
        list(islice(batches := iter(here), 3))
        there.load_state_dict(here.state_dict())
        assert rows(there) == rows(batches)
    dataset = ImageFolder(photos, TRAIN)
    with ingest.DataLoader(dataset, 32, pool=ingest.Pool(), seed=0) as there:
        assert_same([*there], [*ingest.DataLoader(dataset, 32, seed=0)])


PROJECT = """
import os, time
class CFG:
    size, rare = 224, 1
STARTED = None
class Sized:
    def __len__(self):
        return 8
    def __getitem__(self, i):
        colour = os.environ.get("PROJECT_COLOUR", "red")
        size = CFG.size * (CFG.rare if i == 7 else 1)
        return {"id": size, "colour": colour, "at": time.time_ns()}
"""


@pytest.mark.slow
def test_a_dataset_that_would_differ_is_refused(no_ray, tmp_path, monkeypatch):
    (tmp_path / "project.py").write_text(PROJECT)
    monkeypatch.syspath_prepend(tmp_path)
    project = importlib.import_module("project")
    loader = ingest.DataLoader(project.Sized(), 4, pool=ingest.Pool(workers=1))
    assert ids(loader) == [[224] * 4] * 2
    project.CFG.rare = 2
    with pytest.raises(ingest.ConfigError, match=r"project.CFG.rare is 2 in this process, but 1"):
        list(loader)
    loader.worker_init_fn = lambda _: setattr(project.CFG, "rare", 2)
    assert ids(loader)[1][3] == 448
    monkeypatch.setenv("PROJECT_COLOUR", "blue")
    with pytest.raises(ingest.ConfigError, match=r"batch\['colour'\].*blue.*red"):
        list(loader)
    loader.dataset.lock = threading.Lock()
    with pytest.raises(ingest.ConfigError, match="cannot be sent"):
        list(loader)


@pytest.mark.slow
def test_errors_on_the_cluster(shared_ray):
    with ingest.DataLoader(numbers(8, bad={5}), 4, pool=ingest.Pool(workers=1)) as loader:
        with pytest.raises(KeyError, match=r"Numbers\[5\]"):
            list(loader)
        loader.collate_fn = lambda items: 1 / 0
        with pytest.raises(ZeroDivisionError):
            list(loader)
        loader.collate_fn = lambda items: os._exit(1) if items[0]["id"] else torch.ones(1)
        loader.dataset.__class__.__getitem__ = lambda self, i: {"id": i}
        with pytest.raises(ingest.ClusterError, match="was lost"):
            list(loader)
