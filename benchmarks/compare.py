"""Runs ingest and its peers in turns, each in a fresh process, and prints medians and ratios."""

import argparse
import importlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from itertools import count
from tempfile import TemporaryDirectory

from benchmarks.peers import Epoch
from benchmarks.support import reports, usage
from benchmarks.support.datasets import large_photographs, linked
from benchmarks.support.reports import Rounds

_ON_LARGE_PHOTOGRAPHS = {
    "ours": ("ingest", "ours.build"),
    "dataloader": ("torch DataLoader", "dataloader.upright"),
}
# By work and name: the label, and the builder in benchmarks.peers. Ours come first.
LOADERS = {
    "imagenet": {
        "ours": ("ingest", "ours.build"),
        "pack": ("ingest, from a pack", "ours.build"),
        "tensorflow": ("ingest, into TensorFlow", "ours.tensorflow"),
        "tfdata": ("tf.data", "tfdata.build"),
        "grain": ("Grain", "grain.build"),
        "grain-processes": ("Grain, with processes", "grain.in_processes"),
        "spdl": ("SPDL", "spdl.build"),
        "dali": ("DALI on the CPU", "dali.build"),
        "dataloader": ("torch DataLoader", "dataloader.build"),
        "raydata": ("stock Ray Data", "raydata.build"),
    },
    "simclr": {
        "ours": ("ingest, into TensorFlow", "ours.simclr"),
        "tfdata": ("tf.data", "simclr.build"),
        "grain": ("Grain", "grain.simclr"),
        "spdl": ("SPDL", "spdl.simclr"),
    },
    "randaugment": {
        "ours": ("ingest", "ours.randaugment"),
        "timm": ("timm", "timm.build"),
    },
    "upright": _ON_LARGE_PHOTOGRAPHS,
    "rotated": _ON_LARGE_PHOTOGRAPHS,
}
# The works on 12-megapixel photographs, by their EXIF orientation. With larger batches, a slow
# loader would make too few in a round.
_ORIENTATIONS, _LARGE_BATCH = {"upright": 1, "rotated": 6}, 8
_PATIENCE = 300  # seconds, for a loader to start and stop


def measure(work: str, name: str, options: argparse.Namespace) -> list[float]:
    """Images a second, and milliseconds of CPU time for each, from one epoch into the next."""
    module, builder = LOADERS[work][name][1].split(".")
    build = getattr(importlib.import_module(f"benchmarks.peers.{module}"), builder)
    cores, size = len(os.sched_getaffinity(0)), options.size
    epoch = build(options.data, size, options.batch_size, cores)
    batches = (images for _ in count() for images, _ in epoch())
    first, channels = next(batches), 6 if work == "simclr" else 3
    assert sorted(first.shape) == sorted((options.batch_size, channels, size, size)), first.shape
    assert "float32" in str(first.dtype), first.dtype
    del first
    usage.take(batches, options.warm_up, cores)
    return usage.speed_and_cost(batches, options.seconds, cores)


def rate(epoch: Epoch, least_seconds: float, finish: Callable[[], None] | None = None) -> float:
    started, taken = time.perf_counter(), 0
    while not taken or time.perf_counter() - started < least_seconds:
        taken += sum(len(images) for images, _ in epoch())
    if finish:
        finish()
    return taken / (time.perf_counter() - started)


def _in_fresh_process(
    work: str, name: str, folder: str, options: argparse.Namespace
) -> list[float]:
    command = [sys.executable, "-m", __spec__.name, folder, "--measure", work, name]
    for option in ("size", "batch_size", "seconds", "warm_up"):
        command += [f"--{option.replace('_', '-')}", str(getattr(options, option))]
    limit = _PATIENCE + options.warm_up + options.seconds
    done = subprocess.run(command, capture_output=True, text=True, timeout=limit)
    if done.returncode:
        sys.exit(f"{name} failed:\n{done.stderr[-3000:]}")
    return next(json.loads(line) for line in done.stdout.splitlines() if line[:1] == "[")


def table(rates: dict[str, list[float]], digits: int = 0) -> str:
    """The ratios are about the first entry."""
    first, *_ = all_rounds = [Rounds(label, values) for label, values in rates.items()]
    rows = [
        [one.label, *one.cells(digits), "" if one is first else f"{first.rate / one.rate:.2f}×"]
        for one in all_rounds
    ]
    return reports.markdown(["Loader", "images/s", "Range", f"{first.label} is faster by"], rows)


def in_turns(epochs: dict[str, Epoch], rounds: int) -> str:
    """In one process. A loader works ahead during others' turns, so its first epoch is untimed."""
    rates: dict[str, list[float]] = {name: [] for name in epochs}
    for _ in range(rounds):
        for name, epoch in epochs.items():
            rate(epoch, 0)
            rates[name].append(rate(epoch, 4))
    return table(rates)


def compare(work: str, folder: str, options: argparse.Namespace) -> dict[str, Rounds]:
    """By the loader's name."""
    results = {name: Rounds(label) for name, (label, _) in LOADERS[work].items()}
    results = {name: rounds for name, rounds in results.items() if name in options.only}
    with TemporaryDirectory() as pack:
        if "pack" in results:
            command = [sys.executable, "-m", "jobs", "pack", folder, pack]
            subprocess.run(command, check=True, stdout=sys.stderr)
        for turn in range(1, options.rounds + 1):
            for name, rounds in results.items():
                speed, cost = _in_fresh_process(
                    work, name, pack if name == "pack" else folder, options
                )
                rounds.rates.append(speed)
                rounds.costs.append(cost)
                progress = f"{rounds.label} {speed:,.0f}, {cost:.2f} ms of CPU each"
                print(f"{work}, round {turn}: {progress}", file=sys.stderr)
    return results


def _compare_on_large(work: str, options: argparse.Namespace) -> dict[str, Rounds]:
    options = argparse.Namespace(**vars(options) | {"batch_size": _LARGE_BATCH})
    with large_photographs(options.data, _ORIENTATIONS[work]) as few, linked(few, 400) as many:
        return compare(work, many, options)


def main() -> None:
    names = list(dict.fromkeys(name for loaders in LOADERS.values() for name in loaders))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="class folders of JPEG files")
    parser.add_argument("--work", nargs="+", choices=LOADERS, default=[*LOADERS])
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--links", type=int, default=20, help="how often each file appears")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5, help="timed, in each round")
    parser.add_argument("--warm-up", type=float, default=4, help="seconds after the first batch")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--chart", metavar="FILE", help="draw the first work, as .svg or .png")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(measure(*options.measure, options))
        return
    results: dict[str, dict[str, Rounds]] = {}
    with linked(options.data, options.links) as folder:
        for work in options.work:
            is_large = work in _ORIENTATIONS
            found = _compare_on_large(work, options) if is_large else compare(work, folder, options)
            if not found:
                continue
            print(f"{work}:\n{reports.loaders(found)}\n", flush=True)
            if options.chart and not results:
                reports.chart([*found.values()], options.chart)
            results[work] = found
    print(reports.targets(results))


if __name__ == "__main__":
    main()
