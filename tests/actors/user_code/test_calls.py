"""What a `Map` may do: draw from any generator, return other forms, fail, and be edited."""

import importlib
import random
import sys

import cloudpickle
import numpy as np
import pytest
import torch

import ingest
from ingest import transforms as T
from tests.support.helpers import batch_of, render

MEAN, STD = np.array([0.4, 0.5, 0.6]), np.array([0.2, 0.3, 0.4])


def drawing():
    """It travels by value, with a copy of each generator."""
    uniform, legacy, modern = random.uniform, np.random.RandomState(0), np.random.default_rng(0)
    torchs = torch.Generator()

    def draw(sample, rng):
        own = uniform(0, 1), legacy.rand(), modern.random(), torch.rand((), generator=torchs)
        return {**sample, "drawn": [*map(float, own), np.random.rand(), float(torch.rand(()))]}

    return draw


def test_every_generator_is_seeded_for_the_sample(source):
    def draws(function, batch_size):
        recipe = ingest.Recipe([T.Resize((4, 4)), T.Map(function)], train=False)
        loader = ingest.Loader(source.select(range(20)), recipe, batch_size=batch_size)
        return np.concatenate([batch["drawn"] for _ in range(2) for batch in loader])

    state, found = random.getstate(), draws(drawing(), 5)
    assert len(np.unique(found)) == found.size == 240 and random.getstate() == state
    assert np.array_equal(found, draws(cloudpickle.loads(cloudpickle.dumps(drawing())), 4))


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.transpose(2, 0, 1),
        lambda x: x / 255,
        lambda x: torch.from_numpy(x).permute(2, 0, 1).float() / 255,
        lambda x: x.astype(np.float32),
        lambda x: x.astype(np.int64),
    ],
)
@pytest.mark.parametrize("brightest", [255, 3, 1])
def test_normalize_gets_the_same_from_any_form(change, brightest):
    pixels = np.random.default_rng(0).integers(0, brightest + 1, (9, 11, 3), np.uint8)
    for size in (slice(None), slice(7)):
        step = T.Map(lambda sample, rng, size=size: {"image": change(sample["image"][size])})
        twice = T.Map(lambda sample, rng: sample)
        recipe = ingest.Recipe([step, T.RandomVerticalFlip(1), twice, T.Normalize(MEAN, STD)])
        expected = ((pixels[size][::-1] / 255 - MEAN) / STD).transpose(2, 0, 1)
        assert np.allclose(recipe({"image": pixels, "index": 0})["image"], expected, atol=1e-5)


@pytest.mark.parametrize("factors", [(1.0, 0.003), (1 / 255, 1.0), (0.019, 0.021)])
def test_floats_whose_range_is_in_doubt_are_refused(factors):
    source = ingest.open([{"image": np.full((4, 4, 3), 200, np.uint8)}] * 2)
    darken = T.Map(lambda sample, rng: {"image": sample["image"] * factors[sample["index"]]})
    with pytest.raises(ingest.ConfigError, match="max_value=1 or max_value=255"):
        batch_of(source, ingest.Recipe([darken, T.Normalize([0], [1])]))
    stated = batch_of(source, ingest.Recipe([darken, T.Normalize([0], [1], max_value=255)]))
    assert np.allclose(stated["image"][:, 0, 0, 0], np.multiply(factors, 200 / 255))


def test_one_range_holds_for_bright_and_dark_samples():
    source = ingest.open([{"image": np.full((4, 4, 3), n, np.uint8)} for n in (200, 0, 10, 3)])
    halve = T.Map(lambda sample, rng: {"image": sample["image"] / 2})
    found = batch_of(source, ingest.Recipe([halve, T.Normalize([0], [1])]))["image"]
    assert np.allclose(found[:, 0, 0, 0] * 255, [100, 0, 5, 1.5])


def test_an_exception_brings_the_samples_name_and_its_traceback(source):
    def look_up(table):
        return table["missing"]

    with pytest.raises(ingest.SampleError) as caught:
        render(source, ingest.Recipe([T.Map(lambda sample, rng: look_up({}))]), [0])
    first, *rest = str(caught.value).splitlines()
    assert first.startswith(f"{source.name(0)}: Map raised KeyError: 'missing'")
    assert rest[0].startswith("Traceback") and 'return table["missing"]' in caught.value.traceback
    with pytest.raises(ingest.ConfigError, match=r"(?s)000\.jpg.*in look_up"):
        source.filter(lambda label: look_up({}))


@pytest.mark.slow
def test_living_workers_run_an_edited_module(source, tmp_path, monkeypatch, no_ray):
    import ray

    (tmp_path / "marking.py").write_text(
        "import os\nfrom mark import MARK\n\n"
        "def mark(sample, rng):\n    return {**sample, 'mark': MARK, 'worker': os.getpid()}\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    ray.init("local", num_cpus=1, include_dashboard=False)
    workers = []
    for mark in (1, 22, 333):
        (tmp_path / "mark.py").write_text(f"MARK = {mark}\n")
        for name in ("mark", "marking"):
            module = importlib.reload(importlib.import_module(name))
        recipe = ingest.Recipe([T.Resize((4, 4)), T.Map(module.mark)])
        with ingest.Loader(source, recipe, batch_size=50) as loader:
            batches = list(loader)
        assert {int(value) for batch in batches for value in batch["mark"]} == {mark}
        workers.append({int(value) for batch in batches for value in batch["worker"]})
    assert workers[0] & workers[1] or workers[1] & workers[2]
