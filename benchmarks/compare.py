"""Runs ingest and its peers in turns, each in a fresh process, and prints medians and ratios."""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

from benchmarks.datasets import linked
from benchmarks.peers import Epoch

LOADERS = {
    "ours": "ingest",
    "dataloader": "torch DataLoader",
    "dali": "DALI on the CPU",
    "tfdata": "tf.data",
    "raydata": "stock Ray Data",
}
_LEAST_SECONDS = 10


def measure(name: str, folder: str, size: int, batch_size: int) -> float:
    """Images per second over whole epochs, after one that warms up and is checked."""
    module = importlib.import_module(f"benchmarks.peers.{name}")
    epoch = module.build(folder, size, batch_size, len(os.sched_getaffinity(0)))
    for images, _ in epoch():
        assert images.shape == (batch_size, 3, size, size), images.shape
        assert str(images.dtype) == "torch.float32", images.dtype
    return rate(epoch, _LEAST_SECONDS)


def rate(epoch: Epoch, least_seconds: float, finish: Callable[[], None] | None = None) -> float:
    started, count = time.perf_counter(), 0
    while not count or time.perf_counter() - started < least_seconds:
        count += sum(len(images) for images, _ in epoch())
    if finish:
        finish()
    return count / (time.perf_counter() - started)


def _in_fresh_process(name: str, folder: str, size: int, batch_size: int) -> float:
    command = [sys.executable, "-m", __spec__.name, folder, "--measure", name]
    command += ["--size", str(size), "--batch-size", str(batch_size)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    if done.returncode:
        sys.exit(f"{name} failed:\n{done.stderr[-3000:]}")
    return next(json.loads(line) for line in done.stdout.splitlines() if line[:1] == "[")[0]


def table(rates: dict[str, list[float]]) -> str:
    """The first entry is the one that the ratios are about."""
    first = next(iter(rates))
    lines = [f"| Loader | images/s | Range | {first} is faster by |", "|---|---|---|---|"]
    for name, values in rates.items():
        median = statistics.median(values)
        ratio = "" if name == first else f"{statistics.median(rates[first]) / median:.2f}×"
        lines.append(
            f"| {name} | {median:,.0f} | {min(values):,.0f} to {max(values):,.0f} | {ratio} |"
        )
    return "\n".join(lines)


def in_turns(epochs: dict[str, Epoch], rounds: int) -> str:
    """In one process. A loader works ahead during others' turns, so its first epoch is untimed."""
    rates: dict[str, list[float]] = {name: [] for name in epochs}
    for _ in range(rounds):
        for name, epoch in epochs.items():
            rate(epoch, 0)
            rates[name].append(rate(epoch, 4))
    return table(rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="class folders of JPEG files")
    parser.add_argument("--links", type=int, default=20, help="how often each file appears")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--only", nargs="+", choices=LOADERS, default=list(LOADERS))
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print([measure(options.measure, options.data, options.size, options.batch_size)])
        return
    rates: dict[str, list[float]] = {LOADERS[name]: [] for name in options.only}
    with linked(options.data, options.links) as folder:
        for turn in range(options.rounds):
            for name in options.only:
                rate = _in_fresh_process(name, folder, options.size, options.batch_size)
                rates[LOADERS[name]].append(rate)
                print(f"round {turn + 1}: {LOADERS[name]} {rate:,.0f}", file=sys.stderr)
    print(table(rates))


if __name__ == "__main__":
    main()
