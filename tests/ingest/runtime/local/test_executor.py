"""Worker processes without Ray. The `executor` fixture holds them to the common promises."""

import ctypes
import gc
import os
import signal
import sys
import threading
import time
from itertools import islice

import numpy as np
import psutil
import pyarrow as pa
import pytest

import ingest
from actors import blocks
from ingest import transforms as T
from ingest.runtime import parallel
from ingest.runtime.executor import Plan, Stage
from ingest.runtime.local import launcher
from ingest.runtime.local.executor import LocalExecutor
from tests.support.helpers import SMALL, epoch_of, ids_of
from tests.support.processes import run, started, wait_until

pytestmark = pytest.mark.usefixtures("local_workers")
HERE = ingest.Pool(workers=0)
SCRIPT = """
import sys, time
sys.modules["ray"] = None  # importing it is now an error
import ingest
from ingest import transforms as T

print("started", flush=True)
stall = T.Map(lambda s, rng: time.sleep(600 * (s["index"] > 40)) or s)
recipe = ingest.Recipe([T.CenterCrop(8), stall])
loader = ingest.Loader(ingest.open(sys.argv[1]), recipe, batch_size=8, shuffle=False)
batches = iter(loader)
print(next(batches)["image"].shape, flush=True)
if sys.argv[2] != "exit":
    list(batches)
"""


def workers():
    return psutil.Process(launcher.server()._process.pid).children()


def with_step(step):
    """The recipe `SMALL`, which calls `step` with each sample's id."""
    call = T.Map(lambda sample, rng: (step(sample["index"]), sample)[1])
    return ingest.Recipe([*SMALL.steps[:-1], call, SMALL.steps[-1]])


@pytest.mark.parametrize("ending", ["exit", "kill", "ctrl-c"])
def test_a_script_without_a_guard_needs_no_ray_and_leaves_nothing(photos, tmp_path, ending):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    (temporary := tmp_path / "tmp").mkdir()
    settings = {"INGEST_EXECUTOR": "", "RAY_ADDRESS": "", "TMPDIR": str(temporary)}
    with started(sys.executable, script, photos, ending, **settings) as process:
        assert process.stdout.readline() + process.stdout.readline() == "started\n(8, 3, 8, 8)\n"
        if ending == "kill":
            process.kill()
        elif ending == "ctrl-c":
            os.killpg(process.pid, signal.SIGINT)
        # The pipes stay open for as long as any process that the script has started.
        stdout, stderr = process.communicate(timeout=30)
    assert not stdout and not [*temporary.iterdir()]
    assert stderr.count("Traceback") == stderr.count("KeyboardInterrupt") == (ending == "ctrl-c")


def test_ranks_divide_the_cores(photos):
    script = (
        "import sys, psutil, ingest\n"
        "source, recipe = ingest.open(sys.argv[1]), ingest.recipes.imagenet(size=8)\n"
        "list(loader := ingest.Loader(source, recipe, batch_size=8))\n"
        "print(len(psutil.Process().children()[0].children()))"
    )
    count = str(os.cpu_count())
    launched = {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": count}
    assert run(sys.executable, "-c", script, photos, **launched).stdout == "1\n"


def test_a_kept_block_is_never_overwritten_and_a_dropped_one_is_used_again():
    def fill(ticket):
        array = np.full(1 << 19, ticket["index"][0].as_py(), np.uint8)
        return pa.table({"built": blocks.column_of([array], blocks.ARRAYS), "copied": [array]})

    def values(block):
        built = blocks.ArrayReader(blocks.whole(block["built"])).take(range(1))
        return {*np.unique(built), *np.unique(block["copied"][0].values)}

    executor, kept = LocalExecutor(lambda _: Plan((Stage("Fill", fill, 1),), 2)), {}
    for number in range(60):
        block = executor.take(executor.submit(pa.table({"index": [number]})))
        if number % 20 == 0:
            kept[number] = block
    shared = [one for one in psutil.Process().memory_maps(False) if "memfd:ingest" in one.path]
    executor.close()
    assert all(values(block) == {number} for number, block in kept.items())
    assert 6 <= len(shared) <= 20


def test_a_paused_loader_uses_no_cpu_and_nothing_outlives_it(source):
    def counts():
        gc.collect()
        return threading.active_count(), psutil.Process().num_fds(), len(workers())

    def switches():
        return [process.num_ctx_switches() for process in workers()]

    def is_still():
        earlier = switches()
        time.sleep(0.2)
        return switches() == earlier

    before = counts()
    with ingest.Loader(source, ingest.recipes.imagenet(size=64), batch_size=10) as loader:
        for epoch in range(6):
            list(islice(loader, 3 if epoch % 2 else 99))
        wait_until(is_still, 20)
    for _ in range(3):
        next(iter(ingest.Loader(source, SMALL, batch_size=10)))  # dropped, never closed
    wait_until(lambda: all(now <= then for now, then in zip(counts(), before, strict=True)), 20)


@pytest.mark.parametrize("victim", ["a worker", "the server"])
def test_a_killed_process_changes_no_batch(source, victim):
    expected = ingest.Loader(source, SMALL, batch_size=50, pool=HERE)
    with ingest.Loader(source, SMALL, batch_size=50) as loader:
        assert epoch_of([loader]) == epoch_of([expected])
        worker = max(workers(), key=psutil.Process.create_time)
        (worker if victim == "a worker" else worker.parent()).kill()
        for _ in range(8):
            assert epoch_of([loader]) == epoch_of([expected])


@pytest.mark.parametrize("death", [lambda: ctypes.string_at(0), sys.exit], ids=["segfault", "exit"])
def test_a_deadly_sample_is_named_and_skipped(source, death):
    recipe = with_step(lambda sample: sample == 13 and death())
    with ingest.Loader(source, recipe, batch_size=10, max_errors=1, shuffle=False) as loader:
        assert ids_of(loader) == ids_of(loader) == [-1 if i == 13 else i for i in range(100)]
    assert [error.name for error in loader.errors] == [source.name(13)]
    assert "kills the worker" in loader.errors[0].reason


def test_a_cancelled_ticket_that_no_worker_has_begun_is_never_made(tmp_path):
    def note(ticket):
        (tmp_path / str(ticket["index"][0])).touch()
        while not (tmp_path / "go").exists():
            time.sleep(0.01)
        return ticket

    executor = LocalExecutor(lambda _: Plan((Stage("Note", note, 1, tasks=1),), 4))
    sent = [executor.submit(pa.table({"index": [number]})) for number in range(3)]
    executor.cancel(sent.pop(1))
    sent.append(executor.submit(pa.table({"index": [3]})))
    (tmp_path / "go").touch()
    assert [executor.take(one)["index"][0].as_py() for one in sent] == [0, 2, 3]
    executor.close()
    assert {path.name for path in tmp_path.iterdir()} == {"0", "2", "3", "go"}


def test_workers_see_the_ranks_present_folder_variables_and_modules(tmp_path, monkeypatch):
    launcher.server()
    (tmp_path / "only_here.py").write_text(
        "import os\nlook = lambda n: (os.getcwd(), os.getenv(n))"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SET_LATE", "yes")
    found = parallel.map_on_workers(lambda n: __import__("only_here").look(n), ["SET_LATE"])
    assert [*found] == [(str(tmp_path), "yes")]


def test_a_recipe_that_cannot_reach_the_workers_blames_no_sample(source):
    class Breaks:
        def __init__(self, *call):
            self.call = call

        def __reduce__(self):
            return self.call

    for thing, error, message in [
        (threading.Lock(), ingest.ConfigError, "cannot be sent"),
        (Breaks(__import__, ("nowhere",)), ingest.ClusterError, "No module named 'nowhere'"),
        (Breaks(os._exit, (1,)), ingest.ClusterError, "could not start"),
    ]:
        recipe = with_step(lambda sample, thing=thing: thing)
        with pytest.raises(error, match=message):
            list(ingest.Loader(source, recipe, batch_size=10, max_errors=100))


def test_pandas_is_imported_only_by_the_users_code_and_pyarrow_then_knows_it():
    def look(_):
        pa.array([1])
        was_imported = "pandas" in sys.modules
        import pandas

        return was_imported, pa.array(pandas.Series([1.0, np.nan])).null_count

    assert [*parallel.map_on_workers(look, [0])] == [(False, 1)]
