"""A rank's number and cores under real SLURM, Open MPI, Lightning and torch's `spawn`."""

import json
import os
import re
import shutil
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.namespaces import network
from tests.support.processes import run, started, wait_until
from tests.support.unreliable import free_port

pytestmark = pytest.mark.slow
CORES = len(os.sched_getaffinity(0))
REPORT = """
import json, os, sys
import ingest
from ingest.runtime import ranks

loader = ingest.Loader(ingest.open(sys.argv[1]), ingest.recipes.imagenet(size=16), batch_size=5)

def report(*more):
    found = [ranks.find(), len(loader), ranks.local_processes(), ranks.cores(), *more]
    os.write(1, f"found {json.dumps(found)}\\n".encode())
"""
LIGHTNING = """
import lightning
before = len(loader)
(fabric := lightning.Fabric(accelerator="cpu", devices=2, num_nodes=2)).launch()
report(before)
fabric.barrier()
"""
SPAWN = """
import torch

def main(rank):
    torch.distributed.init_process_group("gloo", f"file://{__file__}.0", world_size=2, rank=rank)
    report()
    torch.distributed.barrier()

if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=2)
"""
TWO_RANKS = [[[rank, 2], 10, 2, CORES // 2] for rank in range(2)]


@pytest.fixture
def launched(photos, tmp_path):
    def launch(*launcher, ending="report()", **variables):
        (script := tmp_path / f"script{variables.get('NODE_RANK', '')}.py").write_text(
            REPORT + ending
        )
        printed = run(*launcher, sys.executable, script, photos, **variables).stdout
        return sorted(map(json.loads, re.findall(r"found (.*)", printed)))

    return launch


def installed(name):
    return shutil.which(name) or pytest.skip(f"needs {name}: docs/development.md")


def test_srun(launched, tmp_path, monkeypatch):
    host = socket.gethostname().partition(".")[0]
    settings = f"""
        ClusterName=test SlurmctldHost={host}(127.0.0.1) SlurmUser=root AuthType=auth/none
        CredType=cred/none SlurmctldPort={free_port()} SlurmdPort={free_port()} MpiDefault=none
        StateSaveLocation={tmp_path} SlurmdSpoolDir={tmp_path} SlurmdPidFile={tmp_path}/node.pid
        SlurmctldPidFile={tmp_path}/control.pid ProctrackType=proctrack/linuxproc
        TaskPlugin=task/affinity SelectType=select/cons_tres SelectTypeParameters=CR_CPU
        SlurmdParameters=config_overrides ReturnToService=2
    """.split()
    settings += [f"NodeName={host} NodeAddr=127.0.0.1 CPUs={CORES}"]
    settings += ["PartitionName=all Nodes=ALL Default=YES"]
    (tmp_path / "slurm.conf").write_text("\n".join(settings))
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    # SLURM resolves no address on a machine that has loopback alone.
    with network(), started(installed("slurmctld"), "-D"), started(installed("slurmd"), "-D"):
        wait_until(lambda: "idle" in run("sinfo").stdout)
        for binding in ("threads", "none"):
            two = ["srun", "-n2", f"-c{CORES // 2}", f"--cpu-bind={binding}"]
            assert launched(*two) == TWO_RANKS
        # An allocation for two tasks runs its script once.
        assert launched("salloc", "-n2", f"-c{CORES // 2}") == [[None, 20, 1, CORES]]


def test_mpirun(launched):
    flags = ["--allow-run-as-root", "--use-hwthread-cpus", "-n", 2]
    for binding in (["--map-by", f"slot:PE={CORES // 2}"], ["--bind-to", "none"]):
        assert launched(installed("mpirun"), *flags, *binding) == TWO_RANKS


def test_lightning_on_two_nodes(launched):
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "4"}
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(
            lambda node: launched(ending=LIGHTNING, NODE_RANK=node, **meeting), "01"
        )
    assert first + second == [[[rank, 4], 5, 2, CORES // 2, 20] for rank in range(4)]


def test_spawn(launched):
    assert launched(ending=SPAWN) == TWO_RANKS
