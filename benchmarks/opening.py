"""The time and peak memory of `ingest.open` on large listings, each in a process of its own."""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import ingest

CLASSES = 1000
CASES = ("classes", "flat", "list.csv", "list.jsonl")


def write(root: Path, files: int, rows: int) -> None:
    """Links to empty files, named as ImageNet's are."""
    (root / "flat").mkdir(parents=True)
    paths = []
    for label in range(CLASSES):
        (folder := root / f"classes/n{label:08}").mkdir(parents=True)
        names = [f"{folder.name}_{number}.JPEG" for number in range(files // CLASSES)]
        (first := folder / names[0]).touch()
        for name in names:
            os.link(first, root / "flat" / name)
            if name != first.name:
                os.link(first, folder / name)
        paths += [f"classes/{folder.name}/{name}" for name in names]
    with (root / "list.csv").open("w") as table, (root / "list.jsonl").open("w") as lines:
        print("path,label,caption", file=table)
        for number in range(rows):
            path = paths[number % len(paths)]
            row = {"path": path, "label": path.split("/")[1], "caption": f"photograph {number}"}
            print(*row.values(), sep=",", file=table)
            print(json.dumps(row), file=lines)


def measure(location: Path) -> str:
    started, used = time.perf_counter(), time.process_time()
    samples = len(ingest.open(location))
    seconds, cpu = time.perf_counter() - started, time.process_time() - used
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return f"| {location.name} | {samples:,} | {seconds:.1f} | {cpu:.1f} | {peak / 1e6:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=1_300_000)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--folder", type=Path, help="keeps the listings for the next run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = options.folder or Path(scratch)
        if not (root / CASES[-1]).exists():
            write(root, options.files, options.rows)
        print("| Listing | Samples | Seconds | CPU seconds | Peak MB |")
        for case in CASES:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                print(process.submit(measure, root / case).result(), flush=True)


if __name__ == "__main__":
    main()
