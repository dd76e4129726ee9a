"""Sharded formats: peers, bytes read from object storage, and memory."""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import psutil

import ingest
from benchmarks.compare import in_turns
from benchmarks.peers import Epoch, shards
from benchmarks.s3 import served
from benchmarks.support.datasets import linked
from tests.support import writers

SIZE, BATCH = 224, 64
# Shards and budget are a twentieth of the usual 64 MiB and 4 GiB, like the data's size.
SHARD_BYTES = 3 << 20
SHUFFLE_MEMORY = 64 * SHARD_BYTES
FORMATS = ("files", "mds", "mds-zstd", "tar", "parquet")


def write(files: str, root: Path) -> None:
    shutil.copytree(files, root / "files")
    samples = writers.samples_of(ingest.open(files))
    random.Random(0).shuffle(samples)
    rows = [{"image": data, "label": label} for data, label in samples]
    options = {"size_limit": SHARD_BYTES, "hashes": ["xxh64"]}
    columns = {"image": "bytes", "label": "int"}
    writers.write_mds(root / "mds", rows, columns, **options)
    writers.write_mds(root / "mds-zstd", rows, columns, compression="zstd:1", **options)
    writers.write_tars(root / "tar", samples, 25)
    writers.write_parquet(root / "parquet", samples, 18)


def loader(location: str, **options: int) -> ingest.Loader:
    source = ingest.open(location, shuffle_memory=SHUFFLE_MEMORY)
    options = {"batch_size": BATCH, **options}
    return ingest.Loader(source, ingest.recipes.imagenet(size=SIZE), **options)


def ours(stack: ExitStack, location: str) -> Epoch:
    made = stack.enter_context(loader(location))
    view = made.torch("cpu", map=lambda batch: (batch["image"], batch["label"]))
    return lambda: view


def peers(root: Path, rounds: int) -> None:
    cores = len(os.sched_getaffinity(0))
    for format, name, build in (
        ("mds", "StreamingDataset", shards.streaming),
        ("tar", "webdataset", shards.tars),
    ):
        with ExitStack() as stack:
            theirs = build(str(root / format), SIZE, BATCH, cores)
            next(iter(theirs()))  # its workers fork before Ray's threads exist
            print(in_turns({"ingest": ours(stack, str(root / format)), name: theirs}, rounds))


def bytes_read(root: Path, counts: Any) -> None:
    for format in FORMATS[1:]:
        stored = sum(path.stat().st_size for path in (root / format).iterdir())
        for count in (1, 8):
            with ExitStack() as stack:
                options = {"batch_size": BATCH // count, "world_size": count}
                ranks = [
                    stack.enter_context(loader(f"s3://data/{format}", rank=rank, **options))
                    for rank in range(count)
                ]
                seen = [counts[1] for _ in range(4) if _run_epoch(ranks)]
            print(
                f"{format} on {count}: {(seen[-1] - seen[0]) / 3 / stored:.2f}× the data an epoch"
            )


def _run_epoch(ranks: list[ingest.Loader]) -> int:
    return sum(1 for _ in zip(*ranks, strict=True))


def memory(root: Path) -> None:
    for times in (1, 10):
        folder = root / f"times{times}"
        folder.mkdir()
        entries = []
        for copy in range(times):
            (folder / str(copy)).symlink_to(root / "mds-zstd")
            for entry in json.loads((root / "mds-zstd/index.json").read_text())["shards"]:
                entry["zip_data"]["basename"] = f"{copy}/{entry['zip_data']['basename']}"
                entries.append(entry)
        (folder / "index.json").write_text(json.dumps({"version": 2, "shards": entries}))
        command = [sys.executable, "-m", __spec__.name, folder, "--peak-memory"]
        print(
            f"{times}× the data: {subprocess.check_output(command, text=True, timeout=600)}", end=""
        )


def peak_memory(folder: str) -> str:
    this, sizes = psutil.Process(), []
    with loader(folder, steps_per_epoch=300) as batches:
        for step, _ in enumerate(batches):
            if step % 10 == 0:
                processes = [this, *this.children(recursive=True)]
                sizes.append(sum(process.memory_full_info().pss for process in processes) / 2**20)
    return f"PSS of all processes, median {statistics.median(sizes):.0f}, peak {max(sizes):.0f} MiB"


def main() -> None:
    parts = ["peers", "bytes", "memory"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="class folders of JPEG files")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--peak-memory", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peak_memory:
        print(peak_memory(options.data))
        return
    with linked(options.data, 20) as files, tempfile.TemporaryDirectory() as folder:
        write(files, root := Path(folder))
        if "memory" in options.only:
            memory(root)
        if "peers" in options.only:
            peers(root, options.rounds)
        if "bytes" in options.only:
            with served(folder, 0, sorted(os.sched_getaffinity(0))) as counts:
                bytes_read(root, counts)


if __name__ == "__main__":
    main()
