"""The next batch is finished while a trainer is busy, and nothing shows that but the wait."""

import threading
import time
from itertools import islice

import pytest

import ingest
from ingest import transforms as T
from ingest.pipeline.finish import Finisher
from tests.support.helpers import SMALL

RECIPE = ingest.Recipe([*SMALL.steps, T.RandomErasing(1), T.MixUp()])


def trained(loader):
    """Changes each batch in place, breaks, and seeks."""
    seen = []
    for steps, seek in [(4, None), (5, 2), (99, 3)]:
        for batch in islice(loader, steps):
            seen.append((batch["image"].tobytes(), batch["label"].tobytes(), loader.state_dict()))
            batch["image"][:] = 0
            time.sleep(0.02)
        if seek:
            loader.set_epoch(1, step=seek)
    return seen


def test_batches_and_states_are_the_same(source, executor, monkeypatch):
    expected = trained(ingest.Loader(source, RECIPE, batch_size=10, pool=ingest.Pool(workers=0)))
    finish, threads = Finisher.__call__, set()

    def noted(finisher, raw):
        threads.add(threading.current_thread().name)
        return finish(finisher, raw)

    monkeypatch.setattr(Finisher, "__call__", noted)
    with ingest.Loader(source, RECIPE, batch_size=10) as loader:
        assert trained(loader) == expected
    assert ("ingest-finish" in threads) == (executor != "in-process")


def test_a_bad_sample_is_raised_at_its_own_step(source, local_workers):
    def step(sample, rng):
        assert sample["index"] != 75
        return sample

    recipe = ingest.Recipe([T.CenterCrop(8), T.Map(step)])
    loader = ingest.Loader(source, recipe, batch_size=10, shuffle=False)
    with pytest.raises(ingest.SampleError):
        for _ in loader:
            time.sleep(0.02)
    assert loader.step == 7
