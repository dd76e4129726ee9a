"""Loads from an S3 server on three nodes while workers die, nodes go and the store fails.

Every sample must equal that of an undisturbed loader, and memory and open files must stay flat.
The last line is the verdict.
"""

import argparse
import gc
import hashlib
import itertools
import json
import logging
import os
import random
import statistics
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from unittest import mock

import psutil
import ray
import tenacity
from ray.cluster_utils import Cluster

import ingest
from ingest.runtime import executors
from ingest.runtime.ray import internals, tasks
from tests.support.buckets import serving
from tests.support.helpers import dealt, write_photos
from tests.support.processes import wait_until
from tests.support.unreliable import Proxy

RECIPE = ingest.recipes.imagenet(size=96)
# How far each figure may rise from the run's first third to its last: a factor, and an amount.
FLAT = {
    "trainer_mb": (1.1, 30),
    "trainer_files": (1, 20),
    "trainer_threads": (1, 15),
    "largest_worker_mb": (1.2, 50),
    "most_worker_files": (1, 20),
}
# A killed node refuses its health checks at once. A living one may be slow on a busy machine.
PATIENT = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 1000,
    "health_check_timeout_ms": 120_000,
    "health_check_failure_threshold": 3,
    "worker_register_timeout_seconds": 300,
}
STORE = {"object_store_memory": 200 << 20}


class Job:
    """Some ranks in lockstep, beside an undisturbed loader that reads the disk without Ray."""

    def __init__(self, source, on_disk, seed):
        self._source, self._options = source, {"seed": seed, "steps_per_epoch": 25}
        calm = ingest.Loader(
            on_disk, RECIPE, batch_size=10, pool=ingest.Pool(workers=0), **self._options
        )
        self._expected = samples_of([calm])
        self.digest, self.expected_digest = hashlib.sha256(), hashlib.sha256()
        self.loaders, self.samples = [], 0
        self.resume(ranks=1, batch_size=8)

    def resume(self, ranks, batch_size):
        state = self.loaders and json.dumps(self.loaders[-1].state_dict())
        self.close()
        options = {"batch_size": batch_size, "world_size": ranks, **self._options}
        self.loaders = [
            ingest.Loader(self._source, RECIPE, rank=r, **options) for r in range(ranks)
        ]
        for loader in self.loaders if state else ():
            loader.load_state_dict(json.loads(state))
        self._steps = steps_of(self.loaders)

    def advance(self, steps):
        for step in itertools.islice(self._steps, steps):
            for (sample, pixels), expected in zip(dealt(step), self._expected, strict=False):
                self.digest.update(b"%d " % sample + pixels)
                self.expected_digest.update(b"%d " % expected[0] + expected[1])
                assert (sample, pixels) == expected, f"the stream differs at {self.samples}"
                self.samples += 1

    def close(self):
        for loader in self.loaders:
            loader.close()


def steps_of(loaders):
    while True:
        yield from zip(*loaders, strict=True)


def samples_of(loaders):
    return (sample for step in steps_of(loaders) for sample in dealt(step))


class Soak:
    def __init__(self, stack, seed, steps):
        self._chance, self._steps, self.faults = random.Random(seed), steps, Counter()
        photos = write_photos(Path(stack.enter_context(tempfile.TemporaryDirectory())), 300)
        bucket = stack.enter_context(serving())
        location = bucket.upload(photos, "photos")
        self.proxy = stack.enter_context(closing(Proxy(bucket.port)))
        environment = {**bucket.environment, "AWS_ENDPOINT_URL": self.proxy.url}
        stack.enter_context(mock.patch.dict(os.environ, environment))
        stack.enter_context(internals.on_loopback_alone({"RAY_USAGE_STATS_ENABLED": "0"}))
        # Ray would report each death at length.
        stack.enter_context(mock.patch("ray._private.worker.print_to_stdstream"))
        head = {"num_cpus": 0, "include_dashboard": False, "_system_config": PATIENT, **STORE}
        self._cluster = Cluster(initialize_head=True, head_node_args=head)
        stack.callback(self._cluster.shutdown)
        # Exit hooks would keep each lost node's files open here. Nodes end with the head anyway.
        self._cluster._shutdown_at_exit = False
        ray.init(self._cluster.address, logging_level=logging.ERROR, log_to_driver=False)
        stack.callback(ray.shutdown)
        self._nodes = [self._add_node() for _ in range(2)]
        sources = ingest.open(location), ingest.open(photos)
        # The second is never resumed, so that a leak in one loader has time to show.
        self.jobs = [stack.enter_context(closing(Job(*sources, seed + n))) for n in range(2)]

    def round(self):
        """Each fault once, in an order drawn from the seed."""
        faults = [self.kill_a_worker, self.lose_a_node, self.fail_the_store, self.resume]
        for fault in self._chance.sample(faults, len(faults)):
            fault()
            self.faults[fault.__name__] += 1
            self.advance()

    def advance(self):
        self.jobs[0].advance(self._chance.randint(self._steps, 2 * self._steps))
        self.jobs[1].advance(self._steps // 2)
        self.proxy.heads.clear()

    def kill_a_worker(self):
        share = self._chance.random()
        while not (busy := self._processes("ray::ReadAndDecode")):
            self.jobs[0].advance(1)
        with suppress(psutil.NoSuchProcess):
            busy[int(share * len(busy))].kill()

    def lose_a_node(self):
        lost = self._nodes.pop(self._chance.randrange(len(self._nodes)))
        self._cluster.remove_node(lost, allow_graceful=False)
        self.advance()
        self._nodes.append(self._add_node())

    def fail_the_store(self):
        self.proxy.refuse, self.proxy.cut = (self._chance.uniform(0.05, 0.2) for _ in range(2))
        before = self.proxy.seen["refused"]
        while self.proxy.seen["refused"] < before + 10:
            self.jobs[0].advance(1)
        self.proxy.refuse = self.proxy.cut = 0

    def resume(self):
        others = sorted({1, 2, 3, 4} - {len(self.jobs[0].loaders)})
        os.environ[executors.VARIABLE] = self._chance.choice(["ray-data", "ray"])
        self.jobs[0].resume(self._chance.choice(others), self._chance.choice([3, 4, 8]))

    def measure(self):
        """At rest, with only the lasting loader open, so that all rounds can be compared."""
        self.jobs[0].resume(len(self.jobs[0].loaders), self.jobs[0].loaders[0].batch_size)
        requests = None
        while requests != (requests := self.proxy.seen["requests"]):  # prefetching holds sockets
            time.sleep(2)
        found = []
        for _ in range(int(tasks.GRACE_SECONDS) + 2):  # for which a closed loader keeps a thread
            time.sleep(1)
            gc.collect()
            found.append(self._figures())
        return {name: min(one[name] for one in found) for name in FLAT}

    # Ray gives a node 30 seconds to start.
    @tenacity.retry(stop=tenacity.stop_after_attempt(3), reraise=True)
    def _add_node(self):
        node = self._cluster.add_node(wait=False, num_cpus=1, **STORE)
        wait_until(lambda: node.node_id in {n["NodeID"] for n in ray.nodes() if n["Alive"]})
        return node

    def _figures(self):
        trainer, workers = psutil.Process(), [(0, 0)]
        for process in self._processes("ray::IDLE") + self._processes("ray::ReadAndDecode"):
            with suppress(psutil.Error):
                workers.append((own_megabytes(process), process.num_fds()))
        return {
            "trainer_mb": own_megabytes(trainer),
            "trainer_files": trainer.num_fds(),
            "trainer_threads": trainer.num_threads(),
            "largest_worker_mb": max(megabytes for megabytes, _ in workers),
            "most_worker_files": max(files for _, files in workers),
        }

    def _processes(self, title):
        found = []
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                found += [process] * " ".join(process.cmdline()).startswith(title)
        return found


def own_megabytes(process):
    """Without the object store's shared pages, of which a process touches ever more."""
    memory = process.memory_info()
    return (memory.rss - memory.shared) >> 20


def soak(seconds, seed=0, steps=40):
    """Whole rounds of faults, and two at least."""
    with ExitStack() as stack:
        run, figures = Soak(stack, seed, steps), []
        started = time.monotonic()
        run.advance()
        while len(figures) < 2 or time.monotonic() - started < seconds:
            run.round()
            figures.append(run.measure())
            samples = sum(job.samples for job in run.jobs)
            print(
                f"{time.monotonic() - started:5.0f} s {samples:,} samples {figures[-1]}", flush=True
            )
    third, trends = max(1, len(figures) // 3), {}
    for name, (factor, amount) in FLAT.items():
        early, late = (
            statistics.median(one[name] for one in part)
            for part in (figures[:third], figures[-third:])
        )
        trends[name] = {"early": early, "late": late, "allowed": round(factor * early + amount)}
    return {
        "seconds": round(time.monotonic() - started),
        **trends,
        "grew": [name for name, trend in trends.items() if trend["late"] > trend["allowed"]],
        "samples": samples,
        "digests": [job.digest.hexdigest()[:16] for job in run.jobs],
        "undisturbed": [job.expected_digest.hexdigest()[:16] for job in run.jobs],
        "faults": dict(run.faults),
        "store": {name: run.proxy.seen[name] for name in ("requests", "refused", "cut")},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1800)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=40, help="the fewest between two faults")
    try:
        result = soak(**vars(parser.parse_args()))
    except Exception as error:
        traceback.print_exc()
        sys.exit(f"FAILED: {error}")
    for name, value in result.items():
        print(f"{name:20}{value}", flush=True)
    if result["grew"]:
        sys.exit(f"FAILED: the streams are equal, but {' and '.join(result['grew'])} grew")
    print("PASSED: the streams are equal, and memory and open files stayed flat")


if __name__ == "__main__":
    main()
