import json
import os
import sys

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
        ({"SLURM_PROCID": "3", "SLURM_LOCALID": "1", "SLURM_STEP_NUM_TASKS": "4"}, (3, 4)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, None),  # a batch script without srun
        (
            {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2", "RANK": "5", "WORLD_SIZE": "8"},
            (5, 8),
        ),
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


def test_a_process_that_a_slurm_task_started_does_not_take_its_rank(monkeypatch):
    task = {"SLURM_PROCID": "1", "SLURM_LOCALID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    for name, value in {**task, "LOCAL_RANK": "3"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ingest.ConfigError, match="SLURM_STEP_NUM_TASKS=2"):
        ranks.find()


def test_before_lightnings_fit_all_ranks_have_one_length(monkeypatch, source):
    monkeypatch.setitem(sys.modules, "lightning", sys.modules.get("lightning", sys))
    for name, value in {"NODE_RANK": "0", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    assert len(ingest.Loader(source, SMALL, batch_size=5)) == 20


SRUN = {"SLURM_STEP_TASKS_PER_NODE": "2(x2),4", "SLURM_NODEID": "2", "SLURM_CPUS_ON_NODE": "48"}


@pytest.mark.parametrize(
    ("variables", "own", "quota", "expected"),
    [
        ({}, 96, 96, 96),
        ({}, 96, 8, 8),
        (SRUN, 12, 96, 12),
        (SRUN, 96, 96, 12),
        (SRUN | {"LOCAL_WORLD_SIZE": "4"}, 12, 96, 12),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, 12, 96, 12),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, 48, 96, 12),  # four ranks on each socket
        ({"LOCAL_WORLD_SIZE": "8"}, 96, 96, 12),
        ({"LOCAL_WORLD_SIZE": "8"}, 96, 16, 2),
        ({"LOCAL_WORLD_SIZE": "8"}, 96, 4, 1),
    ],
)
def test_a_ranks_cores_on_a_machine_of_96(monkeypatch, variables, own, quota, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("joblib.cpu_count", lambda: min(own, quota))
    monkeypatch.setattr(ranks, "_setter_of", lambda name: ranks.psutil.Process().parent())
    monkeypatch.setattr(
        os, "sched_getaffinity", lambda pid: range(own if pid == os.getpid() else 96)
    )
    assert ranks.cores() == expected
