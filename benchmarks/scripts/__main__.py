"""Runs each script with torch's `DataLoader` and with ours, in turns and each in a new process.

    python -m benchmarks.scripts DATA [--work NAME …]

Memory is the peak of the processes' private pages and of the shared memory that they have open.
"""

import argparse
import gc
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from benchmarks.scripts import works
from benchmarks.support import reports, usage

WORKERS = 2
_MEMORY_SAMPLES = 30
TARGETS = {
    "folder": None,
    "captions": 2.5,
    "randaugment": 2,
    "dino": 1.6,
    "tars": 2,
    "detection": 1.3,
    "table": 1,
    "tokens": 1,
}
LOADERS = "torch", "ingest"


def measure(work: str, name: str, options: argparse.Namespace) -> list[float]:
    """Samples a second, milliseconds of CPU time for each, and megabytes."""
    if name == "ingest":
        from ingest import DataLoader
    else:
        from torch.utils.data import DataLoader
    with tempfile.TemporaryDirectory() as scratch:
        arguments = getattr(works, work)(options.data, Path(scratch))
        gc.unfreeze()
        batches = _rows(DataLoader(**arguments, num_workers=WORKERS))
        usage.take(batches, options.warm_up, WORKERS)
        speed, cost = usage.speed_and_cost(batches, options.seconds, WORKERS)
        with ThreadPoolExecutor(1) as watcher:
            peak = watcher.submit(lambda: max(_memory() for _ in range(_MEMORY_SAMPLES)))
            while not peak.done():
                next(batches)
    return [speed, cost, peak.result() / 1e6]


def _rows(loader: Any) -> Iterator[Any]:
    """Something of each batch that has its length. The batch lives on, as in a training step."""
    for batch in loader:
        yield batch["tokens"] if isinstance(batch, dict) else batch[1]


def _memory() -> int:
    private, shared = 0, {}
    for process in (psutil.Process().parent(), *usage.family()):
        folder = Path(f"/proc/{process.pid}")
        lines = (folder / "smaps_rollup").read_text().splitlines()
        private += sum(1024 * int(line.split()[1]) for line in lines if "Pss_Anon" in line)
        for descriptor in (folder / "fd").iterdir():
            with suppress(OSError):  # it has been closed since
                if str(descriptor.readlink()).startswith(("/dev/shm/", "/memfd:")):
                    file = descriptor.stat()
                    shared[file.st_dev, file.st_ino] = 512 * file.st_blocks
    return private + sum(shared.values())


def _in_own_process(work: str, name: str, options: argparse.Namespace) -> list[float]:
    gc.freeze()  # or the child's imports would make it copy this process's objects
    with ProcessPoolExecutor(1, get_context("fork")) as pool:
        return pool.submit(measure, work, name, options).result()


def compare(work: str, options: argparse.Namespace) -> list[str]:
    """A row of the table."""
    results: dict[str, list[list[float]]] = {name: [] for name in LOADERS}
    for _ in range(options.rounds):
        for name, rounds in results.items():
            rounds.append(_in_own_process(work, name, options))
    theirs, ours = ([*map(median, zip(*rounds, strict=True))] for rounds in results.values())
    ratio, least = ours[0] / theirs[0], TARGETS[work]
    verdict = f"{least}×: {'met' if ratio >= least else '**missed**'}" if least else ""
    pairs = zip(theirs, ours, ("{:,.0f}", "{:.3g}", "{:,.0f}"), strict=True)
    cells = [f"{form.format(before)} → {form.format(after)}" for before, after, form in pairs]
    return [work, *cells, f"{ratio:.2f}×", verdict]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds imagenet/ and coco/")
    parser.add_argument("--work", nargs="+", choices=TARGETS, default=[*TARGETS])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5, help="timed, in each round")
    parser.add_argument("--warm-up", type=float, default=2, help="seconds")
    options = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    heads = ["Script", "Samples/s", "CPU ms each", "Memory, MB", "Faster by", "Target"]
    print(reports.markdown(heads, []), flush=True)
    for work in options.work:
        print(f"| {' | '.join(compare(work, options))} |", flush=True)


if __name__ == "__main__":
    main()
