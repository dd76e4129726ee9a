"""Aspect-ratio buckets: loading beside a DataLoader, or with --planning, planning an epoch."""

import argparse
import json
import os
import subprocess
import sys
import time
import tracemalloc
from fractions import Fraction
from itertools import count, product
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.support import datasets, reports, usage

LOADERS = {"ours": "ingest", "dataloader": "Bucket sampler, Pillow and torchvision"}
LEAST_RATIO, MOST_SECONDS, MOST_MEGABYTES = 2.5, 5, 400


def ours(folder: str, shapes: list[tuple[int, int]], batch_size: int, workers: int) -> Any:
    import ingest

    source, recipe = ingest.open(folder, label=False, caption=True), ingest.recipes.text_to_image()
    return ingest.Loader(source, recipe, batch_size=batch_size, buckets=shapes).torch("cpu")


def measure(name: str, folder: str, shapes: str, options: argparse.Namespace) -> list[float]:
    """Returns images a second, and milliseconds of CPU time for each."""
    build, cores = ours, len(os.sched_getaffinity(0))
    if name != "ours":
        from benchmarks.peers.buckets import build
    epoch = build(folder, [*map(tuple, json.loads(shapes))], options.batch_size, cores)
    batches = (batch["image"] for _ in count() for batch in epoch)
    next(batches)
    usage.take(batches, options.warm_up, cores)
    return usage.speed_and_cost(batches, options.seconds, cores)


def time_loading(options: argparse.Namespace) -> None:
    import ingest

    shapes = json.dumps(ingest.buckets(options.side))
    results = {name: reports.Rounds(LOADERS[name]) for name in options.only}
    with datasets.linked(options.data, options.links) as folder:
        for path in [*Path(folder).glob("*/*")]:
            path.with_suffix(".txt").write_text(f"A photograph of a {path.parent.name}.\n")
        for _, name in product(range(options.rounds), results):
            command = [sys.executable, "-m", __spec__.name, *sys.argv[1:]]
            command += ["--measure", name, folder, shapes]
            done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
            rate, cost = json.loads(done.stdout.splitlines()[-1])
            results[name].rates.append(rate)
            results[name].costs.append(cost)
    print(reports.loaders(results))
    if len(results) == len(LOADERS):
        is_met = results["ours"].rate >= LEAST_RATIO * results["dataloader"].rate
        print(f"\nTarget: {LEAST_RATIO}×, {'met' if is_met else '**missed**'}")


def time_planning(samples: int) -> None:
    """From every sample's size to the ids of a rank's first step after a seek."""
    import ingest
    from ingest.order.blends import Mixture
    from ingest.order.bucket_batcher import BucketBatching
    from ingest.order.buckets import Queues, nearest
    from ingest.order.lanes import Lanes
    from ingest.order.state import Place
    from ingest.order.stream import Order, Permutations, Stream

    shapes, half = ingest.buckets(1024), samples // 2
    parts = [Permutations(half), Permutations(samples - half)]
    orders: dict[str, Order] = {
        "Files or plain shards": Permutations(samples),
        "A mix of two": Mixture(samples, parts, [Fraction(1, 3), Fraction(2, 3)]),
        "Row groups of 1,000": Lanes(samples, np.full(samples // 1000, 1000), None, 16, 2),
    }

    def plan(order: Order) -> None:
        sizes = np.random.default_rng(0).integers(256, 2048, (samples, 2), np.int32)
        stream = Stream(samples, 0, True, order)
        queues = Queues(stream, shapes, nearest(shapes, sizes), isinstance(order, Lanes))
        del sizes
        batcher = BucketBatching(stream, 32, None, "drop", None, queues).batcher(3, 8)
        place = batcher.seek(Place(0, 0, 0), 1, batcher.steps_in(1) // 2)
        batcher.samples([place])
        batcher.save(place, "")

    rows = []
    for name, order in orders.items():
        started, used = time.perf_counter(), time.process_time()
        plan(order)
        seconds, used = time.perf_counter() - started, time.process_time() - used
        tracemalloc.start()  # apart from the timing, which it would slow
        plan(order)
        peak = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        verdict = "met" if seconds < MOST_SECONDS and peak < MOST_MEGABYTES else "**missed**"
        rows.append([name, f"{seconds:.1f}", f"{used:.1f}", f"{peak:.0f}", verdict])
    target = f"Under {MOST_SECONDS} s and {MOST_MEGABYTES} MB"
    print(reports.markdown([f"{samples:,} samples", "Seconds", "Of CPU", "Peak MB", target], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="class folders of photographs")
    parser.add_argument("--planning", action="store_true", help="needs no data")
    parser.add_argument("--millions", type=int, default=10, help="of samples to plan")
    parser.add_argument("--only", nargs="+", choices=LOADERS, default=[*LOADERS])
    parser.add_argument("--side", type=int, default=512)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--links", type=int, default=20, help="how often each file is used")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5, help="timed, in each round")
    parser.add_argument("--warm-up", type=float, default=2, help="seconds after the first batch")
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(measure(*options.measure, options))
    elif options.planning:
        time_planning(options.millions * 1_000_000)
    elif options.data:
        time_loading(options)
    else:
        parser.error("give the data, or --planning")


if __name__ == "__main__":
    main()
