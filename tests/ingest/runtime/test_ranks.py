import json

import pytest

import ingest
from ingest.runtime import ranks
from tests.support.helpers import SMALL

TF_CLUSTER = {"chief": ["a:1"], "worker": ["b:1", "c:1"], "ps": ["d:1"]}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, None),
        ({"RANK": "2", "WORLD_SIZE": "4"}, (2, 4)),
        ({"HOROVOD_RANK": "1", "HOROVOD_SIZE": "3"}, (1, 3)),
        ({"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"}, (0, 2)),
        ({"PMI_RANK": "5", "PMI_SIZE": "6"}, (5, 6)),
        (
            {
                "TF_CONFIG": json.dumps(
                    {"cluster": TF_CLUSTER, "task": {"type": "worker", "index": 1}}
                )
            },
            (2, 3),
        ),
        ({"WORLD_SIZE": "1", "LOCAL_RANK": "0"}, None),
    ],
)
def test_the_rank_comes_from_the_launchers_variables(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert ranks.find() == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("WORLD_SIZE", "4"),
        ("LOCAL_RANK", "1"),
        ("SLURM_STEP_NUM_TASKS", "2"),
        ("RANK", "x"),
        ("TF_CONFIG", "{"),
    ],
)
def test_several_processes_without_a_rank_are_an_error(monkeypatch, source, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ingest.ConfigError, match=name):
        len(ingest.Loader(source, SMALL, batch_size=5))
    assert len(ingest.Loader(source, SMALL, batch_size=5, rank=0, world_size=1)) == 20


def test_asking_for_the_length_early_does_not_fix_the_rank(monkeypatch, source):
    loader = ingest.Loader(source, SMALL, batch_size=5)
    loader.set_epoch(3, step=4)
    assert len(loader) == 20
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert (len(loader), loader.epoch, loader.step) == (10, 3, 2)
