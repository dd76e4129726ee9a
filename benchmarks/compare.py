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
from tempfile import TemporaryDirectory

from actors.media import regions
from benchmarks.datasets import linked
from benchmarks.peers import Epoch

LOADERS = {
    "ours": "ingest",
    "regions": "ingest, with TurboJPEG 3",
    "pack": "ingest, from a pack",
    "dataloader": "torch DataLoader",
    "dali": "DALI on the CPU",
    "tfdata": "tf.data",
    "raydata": "stock Ray Data",
    "spdl": "SPDL",
    "grain": "Grain",
    "bound": "decoding alone",
}
_LEAST_SECONDS = 8


def measure(name: str, folder: str, size: int, batch_size: int) -> float:
    """Images per second over whole epochs, after one that warms up and is checked."""
    if name != "regions":
        os.environ[regions.VARIABLE] = ""
    is_ours = LOADERS[name].startswith("ingest")
    module = importlib.import_module(f"benchmarks.peers.{'ours' if is_ours else name}")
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


def table(rates: dict[str, list[float]], digits: int = 0) -> str:
    """The first entry is the one that the ratios are about."""
    first = next(iter(rates))
    lines = [f"| Loader | images/s | Range | {first} is faster by |", "|---|---|---|---|"]
    for name, values in rates.items():
        median = statistics.median(values)
        ratio = "" if name == first else f"{statistics.median(rates[first]) / median:.2f}×"
        middle, least, most = (f"{v:,.{digits}f}" for v in (median, min(values), max(values)))
        lines.append(f"| {name} | {middle} | {least} to {most} | {ratio} |")
    return "\n".join(lines)


def chart(rates: dict[str, list[float]], path: str) -> None:
    from matplotlib.figure import Figure

    names = sorted(rates, key=lambda name: statistics.median(rates[name]))
    medians = [statistics.median(rates[name]) for name in names]
    ends = [
        [abs(end(rates[n]) - m) for n, m in zip(names, medians, strict=True)] for end in (min, max)
    ]
    axes = Figure((7, 3.2), layout="constrained").subplots()
    colours = ["#1f6fb2" if name.startswith("ingest") else "#b8bec4" for name in names]
    bars = axes.barh(names, medians, xerr=ends, color=colours, error_kw={"lw": 0.8})
    axes.bar_label(bars, [f"{median:,.0f}" for median in medians], padding=4)
    axes.set_xlabel("images a second: median and range")
    axes.spines[["top", "right"]].set_visible(False)
    axes.figure.savefig(path, dpi=110)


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
    parser.add_argument("--chart", metavar="FILE", help="also draw the result")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print([measure(options.measure, options.data, options.size, options.batch_size)])
        return
    if "regions" in options.only and not regions.library():
        options.only.remove("regions")
    rates: dict[str, list[float]] = {LOADERS[name]: [] for name in options.only}
    with linked(options.data, options.links) as folder, TemporaryDirectory() as pack:
        if "pack" in options.only:
            subprocess.run([sys.executable, "-m", "jobs", "pack", folder, pack], check=True)
        for turn in range(options.rounds):
            for name in options.only:
                place = pack if name == "pack" else folder
                rate = _in_fresh_process(name, place, options.size, options.batch_size)
                rates[LOADERS[name]].append(rate)
                print(f"round {turn + 1}: {LOADERS[name]} {rate:,.0f}", file=sys.stderr)
    print(table(rates))
    if options.chart:
        chart(rates, options.chart)


if __name__ == "__main__":
    main()
