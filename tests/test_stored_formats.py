"""What earlier releases stored still opens."""

import json
from types import SimpleNamespace

import pytest
from helpers import SMALL

import ingest
from jobs.training import checkpoints

STATE = {"version": 1, "seed": 0, "shuffle": True, "epoch": 3, "step": 1, "steps_per_epoch": None}


@pytest.mark.parametrize(
    ("opened", "samples", "fingerprint"),
    [
        (lambda data: ingest.open(data / "imagenet/val"), 30, "2f233e8312e92a881e962303634b4403"),
        (
            lambda data: ingest.open(data / "imagenet/val").select([3, 1, 2, 9]),
            4,
            "9ad967641bfe074d01502e175dd05ec1",
        ),
        (lambda data: ingest.open(data / "odd"), 233, "ffbfe96f39b6fca72cbdcebdcd6a634e"),
    ],
)
def test_loader_state_version_1(data, opened, samples, fingerprint):
    loader = ingest.Loader(opened(data), SMALL, batch_size=2)
    state = {**STATE, "samples": samples, "source": fingerprint, "position": 3 * samples + 2}
    loader.load_state_dict(state)
    assert (loader.epoch, loader.step) == (3, 1) and loader.state_dict() == state


def test_a_checkpoint_without_a_framework_is_torchs(tmp_path):
    settings = {"model": "small", "recipe": "imagenet", "size": 32, "classes": ["a"]}
    (tmp_path / "run.json").write_text(json.dumps({"version": 1, **settings, "loader": STATE}))
    job = SimpleNamespace(**settings, framework="torch", mode=None, output="runs")
    engine = SimpleNamespace(load=lambda folder: None)
    assert checkpoints.load(tmp_path, job, engine)["loader"] == STATE
    job.framework = "tensorflow"
    with pytest.raises(ingest.ConfigError, match="framework 'torch', not 'tensorflow'"):
        checkpoints.load(tmp_path, job, engine)
