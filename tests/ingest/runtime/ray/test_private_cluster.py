"""Importing, starting a private Ray, and leaving nothing behind."""

import os
import signal
import sys
from unittest import mock

import psutil
import pytest
import ray
from ray._private.node import Node

import ingest
from ingest.runtime.ray import cluster, internals
from tests.support.helpers import SMALL_EVAL, ids_of, scheduler_of
from tests.support.processes import run, started, wait_until

LOOP = """
import random, sys, ingest
random.seed(1)
loader = ingest.Loader(ingest.open(sys.argv[1]), ingest.recipes.imagenet(), batch_size=8)
for epoch in range(int(sys.argv[2])):
    for batch in loader:
        pass
    print("epoch", flush=True)
assert random.random() == random.Random(1).random()
"""


SLOW_DECODING = """
import sys, threading, time, torch, ingest
from ingest.frameworks.torch import transfer

decode, began, is_slow = transfer.decode_for_trainer, threading.Event(), False

def slowly(*arguments):  # as on a busy machine
    if is_slow and not began.is_set():
        began.set()
        until = time.monotonic() + 6
        while time.monotonic() < until:
            torch.ones(300, 300) @ torch.ones(300, 300)
        print("finished", flush=True)
    return decode(*arguments)

transfer.decode_for_trainer = slowly
pool, recipe = ingest.Pool("torch", placement="trainer"), ingest.recipes.imagenet(size=16)
source = ingest.open(sys.argv[1])
loader = ingest.Loader(source, recipe, batch_size=8, pool=pool, steps_per_epoch=10**6)
batches = iter(loader)
next(batches)
is_slow = True
while not began.wait(0.5):
    next(batches)
if sys.argv[2] == "closed":
    loader.close()
"""


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["closed", "left open"])
def test_the_exit_waits_for_a_thread_that_is_inside_torch(photos, no_ray, ray_executor, ending):
    assert run(sys.executable, "-c", SLOW_DECODING, photos, ending).stdout == "finished\n"


def test_a_start_that_fails_is_a_cluster_error(monkeypatch):
    monkeypatch.setattr(ray, "init", mock.Mock(side_effect=Exception("The node timed out.")))
    with pytest.raises(ingest.ClusterError, match=r"did not start.*timed out"):
        cluster._start_private({})


def test_importing_loads_no_framework():
    modules = run(sys.executable, "-c", "import ingest, sys; print(*sys.modules)").stdout.split()
    assert not {"ray", "torch", "tensorflow", "nvidia"} & set(modules)


def test_a_users_own_actors_module_is_named(tmp_path):
    (tmp_path / "actors.py").touch()
    stderr = run(sys.executable, "-c", "import ingest", cwd=tmp_path, status=1).stderr
    assert f"{tmp_path}/actors.py shadows" in stderr


@pytest.mark.parametrize("ending", ["exit", pytest.param("ctrl-c", marks=pytest.mark.slow)])
def test_a_private_ray_is_quiet_and_leaves_no_process(photos, no_ray, ray_executor, ending):
    with started(sys.executable, "-c", LOOP, photos, 10 if ending == "exit" else 10**6) as process:
        assert process.stdout.readline() == "epoch\n"
        family = psutil.Process(process.pid).children(recursive=True)
        assert not any("dashboard.py" in part for p in family for part in p.cmdline())
        if ending == "ctrl-c":
            os.killpg(process.pid, signal.SIGINT)
        stdout, stderr = process.communicate(timeout=60)
    assert set(stdout.split()) <= {"epoch"}
    if ending == "exit":
        assert process.returncode == 0
        assert not stderr
    else:
        assert stderr.rstrip().endswith("KeyboardInterrupt")
    wait_until(lambda: not any(p.is_running() and p.status() != "zombie" for p in family), 30)


# Ray ends the thread that is waiting in it with SystemExit, which only pytest remarks on.
shuts_ray_down = pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")


@shuts_ray_down
@pytest.mark.slow
def test_a_loader_moves_to_a_cluster_that_replaces_its_own(source, no_ray, ray_executor):
    with ingest.Loader(source, SMALL_EVAL, batch_size=10) as loader:
        batches = iter(loader)
        first = next(batches)
        ray.shutdown()
        with mock.patch.object(Node, "start_api_server", internals._no_api_server):
            ray.init("local", num_cpus=1, include_dashboard=False)
        assert not cluster.is_private()
        assert ids_of([first, *batches]) == list(range(100))


@shuts_ray_down
@pytest.mark.slow
def test_a_loader_outlives_ray_shutdown(source, no_ray, ray_executor):
    with ingest.Loader(source, SMALL_EVAL, batch_size=10) as loader:
        batches = iter(loader)
        first = next(batches)
        ray.shutdown()  # with blocks in flight
        wait_until(lambda: scheduler_of(loader).failure())
        assert not ray.is_initialized()
        assert ids_of([first, *batches]) == list(range(100))


DROPS_BLOCKS = """
import sys, threading, time, ray, ingest

def drop():  # as a loader's threads do once they see that Ray is going
    while blocks:
        blocks.pop()
        time.sleep(0.0002)

loader = ingest.Loader(ingest.open(sys.argv[1]), ingest.recipes.imagenet(size=16), batch_size=8)
next(iter(loader))
blocks = [ray.ObjectRef.from_random() for _ in range(50_000)]
threading.Thread(target=drop, daemon=True).start()
ray.shutdown()
print("alive" if blocks else "too early")
"""


@pytest.mark.slow
def test_threads_that_drop_blocks_survive_ray_shutdown(photos, no_ray, ray_executor):
    done = run(sys.executable, "-c", DROPS_BLOCKS, photos)
    assert (done.stdout, done.stderr) == ("alive\n", "")
