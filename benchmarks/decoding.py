"""The CPU time to decode one training crop of a JPEG, with the compiled core and without."""

import argparse
import os
import shutil
import statistics
import sys
import time
from pathlib import Path

import numpy as np

from actors.codecs import open_picture
from actors.codecs.transcode import rewrite
from actors.core import library
from actors.operations import Crop
from benchmarks.peers import list_files
from benchmarks.peers.threads import random_window
from benchmarks.support.datasets import linked

WAYS = {"AVX-512": 512, "AVX2": 256, "Portable C": 0, "Without the core": None}
"""With the widest vectors that each may use, if the processor has them."""


def milliseconds(files: list[bytes], seed: int) -> float:
    rng, seconds = np.random.default_rng(seed), 0.0
    for file in files:
        picture = open_picture(file, exif=True)
        rows, columns = random_window(picture.height, picture.width, rng)
        crop = Crop(rows.start, columns.start, rows.stop - rows.start, columns.stop - columns.start)
        started = time.thread_time()
        picture.decode(crop)
        seconds += time.thread_time() - started
    return 1000 * seconds / len(files)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="class folders of JPEG files")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    if not (core := library.load()):
        sys.exit(f"There is no core: {library.why_not()}")
    with linked(options.data, 1) as folder:
        files = [Path(path).read_bytes() for path in list_files(folder)[0]]
    tiled = [rewrite(file, None, shutil.which("jpegtran"), None)[0] for file in files]
    times: dict[str, list[list[float]]] = {way: [] for way in WAYS}
    for seed in range(options.rounds):
        for way, bits in WAYS.items():
            core.cpu_limit_vectors(bits or 0)
            os.environ[library.VARIABLE] = "0" if bits is None else "1"
            times[way].append([milliseconds(some, seed) for some in (files, tiled)])
    print("| ms for each crop | Files | From a pack |\n|---|---|---|")
    for way, rounds in times.items():
        plain, packed = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {way} | {plain:.2f} | {packed:.2f} |")


if __name__ == "__main__":
    main()
