"""Each executor from cold: the seconds until the first batch, and the rate after that."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time


def measure(data: str, steps: int) -> dict[str, float]:
    began = time.perf_counter()
    import ingest

    source, recipe = ingest.open(data), ingest.recipes.imagenet()
    built = time.perf_counter()
    with ingest.Loader(source, recipe, batch_size=64, steps_per_epoch=steps) as loader:
        batches = iter(loader)
        next(batches)
        first = time.perf_counter()
        for _ in batches:  # warms up
            pass
        warm = time.perf_counter()
        samples = sum(len(batch["index"]) for batch in loader)
        return {
            "s from the loader to its first batch": first - built,
            "s from import ingest": first - began,
            "images/s": samples / (time.perf_counter() - warm),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="class folders of JPEG files")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--executors", nargs="+", default=["ray-data", "ray", "in-process"])
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        print(json.dumps(measure(options.data, options.steps)))
        return
    command = [sys.executable, "-m", "benchmarks.starting", *sys.argv[1:], "--here"]
    found: dict[str, list[dict[str, float]]] = {name: [] for name in options.executors}
    for _ in range(options.rounds):
        for name, runs in found.items():
            environment = {**os.environ, "INGEST_EXECUTOR": name}
            runs.append(json.loads(subprocess.check_output(command, env=environment)))
    for name, runs in found.items():
        medians = (f"{statistics.median(r[key] for r in runs):.2f} {key}" for key in runs[0])
        print(f"{name}: {', '.join(medians)}")


if __name__ == "__main__":
    main()
