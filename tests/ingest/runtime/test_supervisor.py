"""A sample that kills its worker, or never returns, is named and can be skipped."""

import ctypes
import os
import random
import re
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pyarrow as pa
import pytest
from fsspec.implementations.local import LocalFileSystem

import ingest
from actors import blocks
from actors.process import heartbeat
from actors.user_code.seeds import seeded
from ingest import transforms as T
from ingest.runtime import executors, in_process, watchdog
from ingest.runtime.executor import WorkerDied
from jobs import check, cli, features, pack
from tests.support.helpers import SMALL, epoch_of, ids_of
from tests.support.processes import wait_until

ACTORS = ingest.Pool("torch", device="cpu", placement="cluster", workers=1)
THREADS = ingest.Pool("torch", device="cpu", placement="trainer")


def with_fault(fault, *samples):
    def step(sample, rng):
        if sample["index"] in samples:
            fault()
        return sample

    return ingest.Recipe([*SMALL.steps[:-1], T.Map(step), SMALL.steps[-1]])


def segfault():
    ctypes.string_at(0)


def sigkill():
    os.kill(os.getpid(), signal.SIGKILL)


def calm(source, epochs=1, **options):
    loader = ingest.Loader(source, SMALL, pool=ingest.Pool(workers=0), **options)
    return [sample for _ in range(epochs) for sample in epoch_of([loader])]


def without(samples, culprits):
    return [sample for sample in samples if sample[0] not in culprits]


class Executor(in_process.InProcessExecutor):
    """Deaths without the cost of new processes. As in Ray Data, one takes all open blocks along."""

    works_ahead, deadly, most_rows, deaths = True, frozenset(), 10**6, 0

    def __init__(self, planner):
        super().__init__(planner)
        self.is_doomed = False

    def submit(self, ticket):
        self.is_doomed |= bool(self.deadly & {*ticket["index"].to_pylist()})
        self.is_doomed |= len(ticket) > self.most_rows
        return ticket

    def take(self, order):
        if self.is_doomed:
            Executor.deaths += 1
            raise WorkerDied("killed")
        return super().take(order)


@pytest.fixture
def mortal(monkeypatch):
    monkeypatch.setitem(executors.EXECUTORS, "mortal", f"{__name__}:Executor")
    monkeypatch.setenv(executors.VARIABLE, "mortal")
    monkeypatch.setattr(Executor, "deaths", 0)
    return lambda name, value: monkeypatch.setattr(Executor, name, value)


@pytest.mark.parametrize("seed", range(8))
def test_exactly_the_deadly_samples_are_skipped_or_raised_at_their_step(source, mortal, seed):
    rng = np.random.default_rng(seed)
    deadly = {*rng.choice(100, rng.integers(1, 5), replace=False).tolist()}
    options = {"batch_size": [1, 5, 20, 50][seed % 4], "seed": seed}
    expected = calm(source, 2, **options)
    mortal("deadly", deadly)
    loader = ingest.Loader(source, SMALL, max_errors=len(deadly), **options)
    assert epoch_of([loader]) + epoch_of([loader]) == without(expected, deadly)
    assert {error.name for error in loader.errors} == {*map(source.name, deadly)}

    loader = ingest.Loader(source, SMALL, max_errors=len(deadly) - 1, **options)
    at, last = [(at, sample) for at, (sample, _) in enumerate(expected[:100]) if sample in deadly][
        -1
    ]
    with pytest.raises(ingest.SampleError, match="kills the worker") as raised:
        list(loader)
    assert raised.value.name == source.name(last)
    assert loader.step in (at // options["batch_size"], 0 if at < 2 * options["batch_size"] else -1)


def test_the_search_ends_at_the_first_culprit_too_many(source, mortal):
    mortal("deadly", {*range(100)})
    with pytest.raises(ingest.SampleError) as raised:
        list(ingest.Loader(source, SMALL, batch_size=50, shuffle=False))
    assert raised.value.name == source.name(0) and Executor.deaths <= 4


def test_a_seek_past_culprits_loses_no_good_sample(source, mortal):
    mortal("deadly", {9, 10})
    loader = ingest.Loader(source, SMALL, batch_size=4, shuffle=False, max_errors=1)
    next(iter(loader))
    loader.set_epoch(0, step=3)
    assert ids_of(loader) == list(range(12, 100))


def test_no_sample_is_blamed_for_a_block_that_is_too_large(source, mortal):
    mortal("most_rows", 10)
    with pytest.raises(ingest.ClusterError, match="no single sample"):
        list(ingest.Loader(source, SMALL, batch_size=20, max_errors=100))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("death", "pool"),
    [(segfault, None), (sigkill, None), (segfault, ACTORS)],
    ids=["segfault", "sigkill", "segfault-in-an-actor"],
)
def test_a_deadly_sample_is_named_and_skipped(source, shared_ray, ray_executor, death, pool):
    recipe, options = with_fault(death, 13), {"batch_size": 10, "pool": pool}
    with ingest.Loader(source, recipe, max_errors=1, shuffle=False, **options) as loader:
        assert ids_of(loader) == ids_of(loader) == [-1 if i == 13 else i for i in range(100)]
    assert [error.name for error in loader.errors] == [source.name(13)]
    assert "kills the worker" in loader.errors[0].reason


class Deadly(LocalFileSystem):
    """Reading one file kills any process but the test's."""

    def __init__(self, death, spared):
        super().__init__()
        self.death, self.spared = death, spared

    def cat_file(self, path, *arguments, **options):
        if path.endswith("013.jpg") and os.getpid() != self.spared:
            self.death()
        return super().cat_file(path, *arguments, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "death"),
    [(check, segfault), (pack, sigkill), (features, segfault)],
    ids=["check", "pack", "features"],
)
def test_the_commands_name_it(
    photos, shared_ray, job, death, tmp_path, monkeypatch, capfd, request
):
    source = ingest.open(photos, filesystem=Deadly(death, os.getpid())).select(range(20, 36))
    for module in ("ingest.sources.open", "ingest.tools.checker.report"):
        monkeypatch.setattr(f"{module}.open_source", lambda *arguments, **options: source)
    monkeypatch.setattr("ingest.tools.checker.report.WORTH_A_CLUSTER", 0)
    more = [] if job is check else [str(tmp_path / "out")]
    if job is features:
        request.getfixturevalue("resnet18")
        more += ["--model", "timm/resnet18.a1_in1k", "--workers", "1", "--batch-size", "4"]
    assert cli.main([job.__name__.removeprefix("jobs."), str(photos), *more]) == 1
    said = "".join(capfd.readouterr())
    assert re.findall(r"(\d+\.jpg): it kills the worker", said) == ["013.jpg"], said


def stuck(folder, *, holds_gil=False):
    """Until `folder / "go"` exists. It leaves its process id in `folder / "pid"`."""

    def fault():
        (folder / "new").write_text(str(os.getpid()))
        (folder / "new").rename(folder / "pid")
        if holds_gil:
            re.match("(a+)+$", "a" * 99 + "!")
        while not (folder / "go").exists():
            time.sleep(0.05)

    return fault


def is_gone(pid_file):
    pid = int(pid_file.read_text())
    return pid == os.getpid() or not psutil.pid_exists(pid)


EVERYWHERE = [
    pytest.param("in-process", None, id="in-process"),
    pytest.param("local", None, id="local"),
    pytest.param("ray-data", None, id="ray-data-tasks", marks=pytest.mark.slow),
    pytest.param("ray", None, id="ray-tasks", marks=pytest.mark.slow),
    pytest.param("ray-data", ACTORS, id="ray-data-actors", marks=pytest.mark.slow),
    pytest.param("ray", THREADS, id="ray-threads", marks=pytest.mark.slow),
]


@pytest.mark.parametrize(("executor", "pool"), EVERYWHERE, indirect=["executor"])
def test_a_stall_is_named_and_close_ends_it(source, executor, pool, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(watchdog, "WARN_AFTER_SECONDS", 1.2)
    fault = stuck(tmp_path, holds_gil=executor != "in-process" and pool is not THREADS)
    options = {"batch_size": 10, "shuffle": False, "pool": pool}
    loader, earlier = ingest.Loader(source, with_fault(fault, 13), **options), threading.enumerate()
    with ThreadPoolExecutor(1) as trainer:
        epoch = trainer.submit(list, loader)
        try:
            wait_until(lambda: f"{source.name(13)} has been in Map for" in caplog.text)
        finally:
            loader.close()
        assert "was closed" in str(epoch.exception(60))
    wait_until(lambda: is_gone(tmp_path / "pid"))
    wait_until(lambda: all(t in earlier or "ingest" not in t.name for t in threading.enumerate()))


@pytest.mark.parametrize(("executor", "pool"), EVERYWHERE, indirect=["executor"])
def test_a_sample_that_never_returns_times_out(source, executor, pool, tmp_path):
    options = {"batch_size": 10, "shuffle": False, "pool": pool, "max_errors": 1}
    recipe = with_fault(stuck(tmp_path), 13)
    with ingest.Loader(source, recipe, sample_timeout=2, **options) as loader:
        assert ids_of(loader) == ids_of(loader) == [-1 if i == 13 else i for i in range(100)]
    (error,) = loader.errors
    assert str(error) == f"{source.name(13)}: Map took longer than the timeout of 2 s"
    wait_until(lambda: is_gone(tmp_path / "pid"))


@pytest.mark.parametrize("how", ["in Python", "in a native call"])
def test_a_stuck_map_holds_up_no_thread_that_comes_after(how):
    def block(owner, function):
        def calling():
            with seeded(7):
                return function()

        def work(table):
            return heartbeat.current().run(
                0, "", heartbeat.current().within, heartbeat.MAP, calling
            )

        table = pa.table({"index": [0], blocks.KEY: [0]})
        return threads.submit(heartbeat.WithHeartbeat(work, "Decode", owner, None, ""), table)

    def stick():
        began.set()
        while not go.wait(0.01 if how == "in Python" else None):
            pass

    began, go = threading.Event(), threading.Event()
    heartbeat.adopt(how)
    with ThreadPoolExecutor(3) as threads:
        try:
            guilty, _ = block(how, stick), began.wait()
            behind, of_another_loader = block(how, int), block("another", random.random)
            time.sleep(1.2)
            heartbeat.abandon(how)
            assert of_another_loader.result(20) == random.Random(7).random()
            assert isinstance(behind.exception(20), InterruptedError)
        finally:
            go.set()
    assert isinstance(guilty.exception(), InterruptedError)


def test_a_map_that_sleeps_for_ever_times_out_in_process(source):
    go, options = threading.Event(), {"batch_size": 10, "shuffle": False, "max_errors": 1}
    recipe, pool = with_fault(go.wait, 13), ingest.Pool(workers=0)
    with ingest.Loader(source, recipe, sample_timeout=2, pool=pool, **options) as loader:
        assert ids_of(loader) == [-1 if i == 13 else i for i in range(100)]
    go.set()


def test_waiting_for_another_threads_map_is_no_samples_fault():
    def block(sample, step):
        table = pa.table({"index": [sample], blocks.KEY: [sample]})
        work = lambda _: heartbeat.current().run(sample, heartbeat.MAP, step)  # noqa: E731
        return threads.submit(
            heartbeat.WithHeartbeat(work, "Decode", "two threads", 0.5, ""), table
        )

    def calling(function):
        with seeded(0):
            function()

    began, go = threading.Event(), threading.Event()
    heartbeat.adopt("two threads")
    with ThreadPoolExecutor(2) as threads:
        innocent = block(1, lambda: (began.wait(), calling(int)))
        guilty = block(2, lambda: calling(lambda: (began.set(), go.wait())))
        time.sleep(1)
        busy = [f.sample for f in heartbeat.in_this_process("two threads") if not f.is_block]
        go.set()
    heartbeat.abandon("two threads")
    assert busy == [2] and guilty.exception() and not innocent.exception()


def test_a_sample_that_returns_late_times_out_too(source):
    recipe = with_fault(lambda: time.sleep(0.3), 0)
    with pytest.raises(ingest.SampleError, match=r"longer than the timeout of 0\.2 s") as raised:
        list(ingest.Loader(source, recipe, batch_size=1, shuffle=False, sample_timeout=0.2))
    assert raised.value.name == source.name(0)


def test_a_disk_that_does_not_answer_is_no_bad_sample(photos, tmp_path):
    source = ingest.open(shutil.copytree(photos, tmp_path / "photos"))
    os.remove(path := source.name(3))
    os.mkfifo(path)
    options = {"batch_size": 10, "shuffle": False, "sample_timeout": 1, "max_errors": 9}
    with pytest.raises(ingest.SourceError, match=f"{path}: reading took longer than the timeout"):
        list(ingest.Loader(source, SMALL, **options))
    with open(path, "wb"):  # which lets the reader go
        os.remove(path)
