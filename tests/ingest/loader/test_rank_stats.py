"""One view of all ranks: as a flat dict, and as Ray's metrics."""

import json
import os
import re
import sys
import time
from urllib.request import Request, urlopen

import pytest

import ingest
from ingest import transforms as T
from tests.support.helpers import SMALL
from tests.support.processes import BIN, run, wait_until
from tests.support.unreliable import free_port

PROGRAM = """
import json, sys, torch.distributed, ingest

torch.distributed.init_process_group("gloo")
loader = ingest.Loader(ingest.open(sys.argv[1]), ingest.recipes.imagenet(size=16), batch_size=5)
list(loader)
figures = ingest.all_ranks(loader)
with open(f"{sys.argv[2]}/{torch.distributed.get_rank()}.json", "w") as file:
    json.dump([figures, loader.stats()], file)
torch.distributed.destroy_process_group()
"""


def two_ranks(source):
    """Rank 0 has a slow trainer. Rank 1 has a slow transform, and a bad sample."""

    def dawdle(sample, rng):
        time.sleep(0.02)
        return sample

    options = {"batch_size": 5, "world_size": 2, "shuffle": False, "max_errors": 1}
    slow = ingest.Recipe([T.Resize((8, 8)), T.Map(dawdle)])
    loaders = [ingest.Loader(source, r, rank=n, **options) for n, r in enumerate([SMALL, slow])]
    for loader, seconds in zip(loaders, (0.3, 0), strict=True):
        for _ in loader:
            time.sleep(seconds)
    return loaders


@pytest.fixture
def damaged(photos, tmp_path):
    (tmp_path / "bad.jpg").write_bytes(b"<html>")
    paths = sorted(photos.rglob("*.jpg"))
    return ingest.open([paths[0], tmp_path / "bad.jpg", *paths[2:]])


def test_the_flat_dict_names_the_slow_rank(damaged):
    stats = [loader.stats() for loader in two_ranks(damaged)]
    figures = ingest.all_ranks(stats[::-1])
    assert {type(value) for value in figures.values()} == {int, float}
    assert figures["ingest/slowest_rank"] == 1 and figures["ingest/max_wait_share"] > 0.5
    assert [figures[f"ingest/rank{rank}/skipped"] for rank in (0, 1)] == [0, 1]
    assert figures["ingest/rank1/bottleneck_decoding"] == figures["ingest/skipped"] == 1
    assert 0 < figures["ingest/rank0/images_per_second"] < 5 / 0.3
    assert "Rank 1 waits longest. The bottleneck is decoding" in str(figures)


def test_what_cannot_be_gathered_is_refused(source):
    one = ingest.Loader(source, SMALL, batch_size=5, rank=0, world_size=2)
    for given, message in (one, "not initialised"), ([one.stats()] * 2, "twice"), (3, "a list"):
        with pytest.raises(ingest.ConfigError, match=message):
            ingest.all_ranks(given)


@pytest.mark.slow
def test_it_gathers_under_torchrun(photos, tmp_path):
    launch = BIN / "torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--no-python"
    port = f"--master-port={free_port()}"
    run(*launch, port, sys.executable, "-c", PROGRAM, photos, tmp_path)
    found = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]
    for rank, (figures, own) in enumerate(found):
        assert figures == found[0][0]
        assert figures[f"ingest/rank{rank}/images_per_second"] == own["recent_images_per_second"]


@pytest.mark.slow
def test_ray_exports_each_ranks_figures(damaged, no_ray):
    import ray
    from ray._raylet import AuthenticationTokenLoader

    from ingest.runtime.ray import internals

    with internals.on_loopback_alone({"PYTHONPATH": os.pathsep.join(sys.path)}):
        port = free_port()
        ray.init("local", num_cpus=2, include_dashboard=False, _metrics_export_port=port)
    login = AuthenticationTokenLoader.instance().get_token_for_http_header()
    loaders = two_ranks(damaged)

    def by_rank(name, more=""):
        page = urlopen(Request(f"http://127.0.0.1:{port}/metrics", headers=login)).read().decode()
        lines = re.findall(rf'^ray_ingest_{name}\{{.*rank="(\d)"{more}.*\}} (.*)', page, re.M)
        return {int(rank): float(value) for rank, value in lines}

    wait_until(lambda: by_rank("samples") == {0: 50, 1: 49}, 60)
    assert by_rank("skipped") == {0: 0, 1: 1}
    assert by_rank("recent_wait_share").keys() == {0, 1}
    assert by_rank("bottleneck", '.*stage="decoding"').keys() == {0, 1}
    for loader in loaders:
        loader.close()
