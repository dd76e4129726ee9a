"""Each executor from cold: its first batch, rate and memory, and a busy trainer's wait."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import islice

from benchmarks.support import reports, usage

STEP_SECONDS = 0.07
TARGETS = ["Target", "1.50", "", "", "550", "5.0", ""]


def measure(data: str, seconds: float) -> dict[str, float]:
    """By the column's head, which ends in the format of its values."""
    began = time.perf_counter()
    import ingest

    source, recipe = ingest.open(data), ingest.recipes.imagenet()
    with ingest.Loader(source, recipe, batch_size=64, steps_per_epoch=10**9) as loader:
        images = (batch["image"] for batch in loader)
        next(images)
        first = time.perf_counter() - began
        usage.take(images, seconds / 2, 2)
        rate, cost = usage.speed_and_cost(images, seconds, 2)
        memory = usage.memory()
        waited, step = busy_trainer(images, int(seconds / STEP_SECONDS))
        return {
            "s from `import ingest` to the first batch:.2f": first,
            "images/s:,.0f": rate,
            "CPU ms each:.2f": cost,
            "PSS of all processes, MiB:,.0f": max(memory, usage.memory()),
            "A busy trainer's wait, %:.1f": 100 * waited,
            "Its step, ms:.1f": 1000 * step,
        }


def busy_trainer(batches: Iterator[object], steps: int) -> tuple[float, float]:
    """Runs Python for a fixed CPU time on each batch. Returns its share of waiting and its step."""
    working = 0.0
    for number, _ in enumerate(islice(batches, steps + 5), -5):  # the first five warm up
        began, until = time.perf_counter(), time.thread_time() + STEP_SECONDS
        while time.thread_time() < until:
            sum(range(1000))
        if number < 0:
            started = time.perf_counter()
        else:
            working += time.perf_counter() - began
    elapsed = time.perf_counter() - started
    return 1 - working / elapsed, elapsed / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="class folders of JPEG files")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3, help="timed, in each round")
    parser.add_argument(
        "--executors", nargs="+", default=["local", "ray-data", "ray", "in-process"]
    )
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        print(json.dumps(measure(options.data, options.seconds)))
        return
    from benchmarks.support.datasets import linked  # only here, since it imports NumPy

    found: dict[str, list[dict[str, float]]] = {name: [] for name in options.executors}
    with linked(options.data, 20) as folder:
        command = [sys.executable, "-m", __spec__.name, folder, "--here"]
        command += ["--seconds", str(options.seconds)]
        for _ in range(options.rounds):
            for name, runs in found.items():
                environment = {**os.environ, "INGEST_EXECUTOR": name}
                runs.append(json.loads(subprocess.check_output(command, env=environment)))
    heads = {key: key.split(":") for key in runs[0]}
    rows = [
        [name, *(format(statistics.median(r[k] for r in runs), heads[k][1]) for k in heads)]
        for name, runs in found.items()
    ]
    print(reports.markdown(["Executor", *(head for head, _ in heads.values())], [*rows, TARGETS]))


if __name__ == "__main__":
    main()
