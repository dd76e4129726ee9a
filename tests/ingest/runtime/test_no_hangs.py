import gc
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from unittest import mock

import psutil
import pytest
import ray
from ray._private import internal_api

import ingest
from ingest import transforms as T
from ingest.runtime.ray import tasks
from tests.support.helpers import SMALL, SMALL_EVAL, epoch_of, ids_of, ranks
from tests.support.processes import wait_until

pytestmark = pytest.mark.usefixtures("shared_ray", "ray_executor")


@ray.remote
class Holder:
    def ready(self):
        return True


def hold(cpus):
    holder = Holder.options(num_cpus=cpus).remote()
    ray.get(holder.ready.remote(), timeout=120)
    return holder


@pytest.fixture(autouse=True)
def cpus_come_back(shared_ray):
    yield
    gc.collect()
    wait_until(lambda: ray.available_resources().get("CPU") == 2)


def is_idle(loader):
    return all(task.handle.done() for task in loader.stepper._prefetcher.tasks)


def store():
    state = internal_api.get_state_from_address(ray.get_runtime_context().gcs_address)
    return internal_api.get_memory_info_reply(state).store_stats


def test_no_rank_holds_up_another(source):
    healthy_done = threading.Event()

    def raises(loader):
        for _ in zip(range(3), loader, strict=False):
            pass
        raise RuntimeError("a trainer's bug")

    def slow(loader):
        # Slower than ten times: it takes its second step only when the healthy rank is through.
        return [healthy_done.wait(120) for _ in loader]

    def healthy(loader):
        steps = [len(list(loader)) for _ in range(12)]
        healthy_done.set()
        return steps

    roles = [
        raises,
        lambda it: list(islice(it, 2)),
        lambda it: None,
        lambda it: next(iter(it)),
        slow,
        healthy,
    ]
    recipe = ingest.recipes.imagenet()
    with ranks(6, source, recipe, batch_size=3) as loaders, ThreadPoolExecutor(6) as threads:
        futures = [
            threads.submit(role, loader) for role, loader in zip(roles, loaders, strict=True)
        ]
        assert futures[5].result() == [5] * 12 and futures[4].result() == [True] * 5
        assert isinstance(futures[0].exception(), RuntimeError)
    assert store().spilled_objects_total == 0


def test_a_paused_loader_decodes_a_bounded_amount_and_frees_its_cpus(source, tmp_path):
    def count(sample, rng):
        with open(tmp_path / "calls", "a") as file:
            file.write(".")
        return sample

    with ingest.Loader(
        source, ingest.Recipe([T.Resize((8, 8)), T.Map(count)]), batch_size=10
    ) as loader:
        batches = iter(loader)
        next(batches)
        wait_until(lambda: is_idle(loader) and ray.available_resources().get("CPU") == 2)
        decoded = (tmp_path / "calls").stat().st_size
        time.sleep(2.5)
        assert (tmp_path / "calls").stat().st_size == decoded <= 6 * 100
        assert len(list(batches)) == 9


def test_validation_on_rank_0_alone_in_the_middle_of_training(source):
    with (
        ranks(2, source, SMALL, batch_size=10) as loaders,
        ranks(1, source, SMALL_EVAL, batch_size=16) as (validation,),
    ):
        counts = [ids_of(validation) == list(range(100)) for _ in zip(*loaders, strict=True)]
    assert counts == [True] * 5


def test_a_killed_decode_worker_changes_nothing(source, tmp_path):
    def die_once(sample, rng):
        if sample["index"] == 50 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return sample

    recipe = ingest.Recipe([*SMALL.steps[:-1], T.Map(die_once), SMALL.steps[-1]])
    with (
        ranks(1, source, recipe, batch_size=5) as hit,
        ranks(1, source, SMALL, batch_size=5) as calm,
    ):
        assert epoch_of(hit) == epoch_of(calm)
    assert (tmp_path / "killed").exists()


def test_a_recipe_that_cannot_reach_the_workers(source, tmp_path, monkeypatch):
    lock = threading.Lock()
    with pytest.raises(ingest.ConfigError, match="cannot be sent"):
        list(ingest.Loader(source, ingest.Recipe([T.Map(lambda s, rng: lock and s)]), batch_size=1))
    (tmp_path / "only_here.py").write_text("def keep(sample, rng): return sample")
    monkeypatch.syspath_prepend(tmp_path)
    import only_here

    with pytest.raises(ingest.ClusterError, match=r"only_here.*every node"):
        list(ingest.Loader(source, ingest.Recipe([T.Map(only_here.keep)]), batch_size=1))


def test_actors_holding_every_cpu_are_an_immediate_error(source):
    holder = hold(2)
    with pytest.raises(ingest.ClusterError, match=r"has 2 CPUs.* hold 2, which leaves 0"):
        next(iter(ingest.Loader(source, SMALL, batch_size=10)))
    ray.kill(holder)


@pytest.mark.slow
def test_the_pool_fits_what_trainers_leave_even_if_they_come_later(source):
    with ranks(1, source, SMALL, batch_size=10) as loaders:
        reference = [epoch_of(loaders) for _ in range(12)]
        loaders[0].set_epoch(0)
        first = epoch_of(loaders)
        group = ray.util.placement_group([{"CPU": 1.7}])
        assert group.wait(60)
        try:
            assert [first] + [epoch_of(loaders) for _ in range(11)] == reference
            last = hold(0.3)
            with pytest.raises(ingest.ClusterError, match="leaves 0"):
                for _ in range(20):
                    epoch_of(loaders)
            ray.kill(last)
        finally:
            ray.util.remove_placement_group(group)


def test_ranks_that_are_ray_tasks_lend_their_cpus(source):
    @ray.remote(num_cpus=1)
    def rank(number):
        with ingest.Loader(source, SMALL_EVAL, batch_size=10, rank=number, world_size=2) as loader:
            return ids_of(loader)

    results = ray.get([rank.remote(0), rank.remote(1)], timeout=200)
    assert results == [list(range(0, 100, 2)), list(range(1, 100, 2))]


def test_nothing_grows_over_30_epochs_or_with_each_new_loader(source):
    def counts(loader):
        wait_until(lambda: is_idle(loader))
        gc.collect()
        return {
            "threads": threading.active_count(),
            "actors": len(ray._private.state.actors(actor_state_name="ALIVE")),
            "processes": len(psutil.Process().children(recursive=True)),
            "objects": len(
                ray._private.worker.global_worker.core_worker.get_all_reference_counts()
            ),
        }

    def use(loader, epochs):
        for epoch in range(epochs):
            list(islice(loader, 3 if epoch % 3 == 1 else 99))

    with ingest.Loader(source, SMALL, batch_size=10) as loader:
        use(loader, 6)
        for _ in loader:  # the first slow step starts the thread that finishes batches ahead
            time.sleep(0.02)
        before = counts(loader)
        use(loader, 30)
        for _ in range(5):
            next(iter(ingest.Loader(source, SMALL, batch_size=10)))  # dropped, never closed

        def grown():
            return {
                name: (before[name], n) for name, n in counts(loader).items() if n > before[name]
            }

        with suppress(AssertionError):  # a private Ray keeps a spare worker for 60 s
            wait_until(lambda: not grown(), 90)
        assert not grown()


def test_closing_cancels_no_task_that_may_be_ending(source, shared_ray, monkeypatch):
    monkeypatch.setattr(tasks, "GRACE_SECONDS", 120)
    with mock.patch.object(ray, "cancel") as cancel:
        for _ in range(5):
            with ingest.Loader(source, SMALL, batch_size=10) as loader:
                next(iter(loader))
    assert not cancel.called
    wait_until(lambda: ray.available_resources().get("CPU") == 2, 30)
