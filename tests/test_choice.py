import pytest

import ingest
from ingest import Pool, pool
from ingest.runtime.choice import Situation, choose

BOTH = ["dali", "torch"]
NO_GPU = Situation(BOTH, None, 0, False)
SPARE_GPU = Situation(BOTH, "cuda:1", 1, True)
TRAINERS_HOLD_ALL = Situation(BOTH, "cuda:1", 0, True)
GPUS_SCALE_FROM_ZERO = Situation(["torch"], None, 0, True)


@pytest.mark.parametrize(
    ("options", "situation", "expected"),
    [
        ({}, NO_GPU, "cpu cpu cluster"),
        ({}, SPARE_GPU, "dali cuda:0 cluster"),
        ({}, TRAINERS_HOLD_ALL, "dali cuda:1 trainer"),
        ({}, Situation(["torch"], None, 2, True), "torch cuda:0 cluster"),
        ({}, Situation([], None, 2, True), "cpu cpu cluster"),
        ({}, GPUS_SCALE_FROM_ZERO, "cpu cpu cluster"),
        ({"device": "cuda"}, GPUS_SCALE_FROM_ZERO, "torch cuda:0 cluster"),
        ({"device": "cpu"}, SPARE_GPU, "cpu cpu cluster"),
        ({"backend": "cpu"}, SPARE_GPU, "cpu cpu cluster"),
        ({"backend": "torch"}, NO_GPU, "torch cpu cluster"),
        ({"placement": "trainer"}, SPARE_GPU, "dali cuda:1 trainer"),
        ({"placement": "trainer"}, NO_GPU, "cpu cpu trainer"),
        ({"placement": "cluster"}, TRAINERS_HOLD_ALL, "cpu cpu cluster"),
    ],
)
def test_auto(options, situation, expected):
    choice = choose(Pool(**options), situation)
    assert f"{choice.backend} {choice.device} {choice.placement}" == expected


def test_asking_for_what_is_absent(monkeypatch):
    with pytest.raises(ingest.ConfigError, match="no GPU"):
        choose(Pool(device="cuda"), NO_GPU)
    with pytest.raises(ingest.ConfigError, match=r"pip install 'ray-ingest\[dali\]'"):
        choose(Pool(device="cuda"), Situation([], None, 1, True))
    monkeypatch.setattr(pool, "find_spec", lambda name: None)
    for backend in BOTH:
        with pytest.raises(ingest.ConfigError, match=rf"pip install 'ray-ingest\[{backend}\]'"):
            Pool(backend)


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "opencl"},
        {"backend": "cpu", "device": "cuda"},
        {"workers": 0, "placement": "cluster"},
        {"workers": 0, "gpus_per_worker": 0.5},
        {"workers": (0, 2)},
        {"workers": False},
        {"workers": (3, 1)},
        {"gpus_per_worker": 2},
        {"gpus_per_worker": 0.5, "placement": "trainer"},
    ],
)
def test_contradictions(options):
    with pytest.raises(ingest.ConfigError):
        Pool(**options)
