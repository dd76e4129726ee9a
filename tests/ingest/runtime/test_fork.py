"""A forked child exits cleanly, and leaves its parent's loader alone."""

import sys

import pytest

from tests.support.processes import run

PROGRAM = """
import gc, multiprocessing, os, sys
import ingest

source, recipe = ingest.open(sys.argv[1]), ingest.recipes.imagenet(size=16, train=False)
loader = ingest.Loader(source, recipe, batch_size=10, steps_per_epoch=1000)
batches = iter(loader)

def goes_on():
    ids = [i for _ in range(10) for i in next(batches)["index"].tolist()]
    assert ids == list(range(100)), ids

def drop():
    global loader, batches
    del loader, batches
    gc.collect()

goes_on()
for deed in (lambda: None, loader.close, drop, goes_on):
    if not (pid := os.fork()):
        deed()
        sys.exit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7
    goes_on()
    (child := multiprocessing.get_context("fork").Process(target=deed)).start()
    child.join()
    assert child.exitcode == 0
    goes_on()

with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map(abs, [-1, -2]) == [1, 2]
if sys.argv[2] .startswith("ray"):
    from torch.utils.data import DataLoader

    for _ in range(3):
        assert len([*DataLoader(source, batch_size=None, num_workers=2)]) == 100
        goes_on()
loader.close()
batches = iter(loader)
goes_on()
"""


@pytest.mark.parametrize("name", ["in-process", "local"])
def test_without_ray(photos, name):
    assert not run(sys.executable, "-c", PROGRAM, photos, name, INGEST_EXECUTOR=name).stderr


@pytest.mark.slow
def test_with_a_private_ray(photos, no_ray, ray_executor):
    stderr = run(sys.executable, "-c", PROGRAM, photos, ray_executor, timeout=90).stderr
    assert not stderr
