"""`recipes.video()` beside torchcodec with torchvision under a DataLoader.

    python -m benchmarks.video FOLDER

FOLDER holds videos at any depth. torchcodec needs FFmpeg's shared libraries, and the release that
fits the installed torch:

    apt-get install ffmpeg && pip install --no-deps torchcodec
"""

import argparse
import os
import tempfile
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import av
import pyarrow as pa

import ingest
from benchmarks.peers import clips
from benchmarks.support import reports, usage
from benchmarks.support.reports import Rounds
from ingest import tools

BATCH_SIZE, EPOCH, CORES = 4, 100_000, len(os.sched_getaffinity(0))
WARM_UP_BATCHES = 8 * CORES
PARTS = "together", "pack", "files", "memory"


def loader_of(source: ingest.Source) -> ingest.Loader:
    repeated = source.select([*range(len(source))] * (EPOCH // len(source)))
    return ingest.Loader(repeated, ingest.recipes.video(), batch_size=BATCH_SIZE)


def measure(batches: Iterable[Any], rounds: Rounds, seconds: float) -> None:
    batches = iter(batches)
    sum(1 for _ in islice(batches, WARM_UP_BATCHES))
    rate, cost = usage.speed_and_cost(batches, seconds, CORES)
    rounds.rates.append(rate)
    rounds.costs.append(cost)


def compare(source: ingest.Source, paths: list[Path], options: argparse.Namespace) -> list[Rounds]:
    """Runs ingest on the source and torchcodec on the files, in turns."""
    ours, theirs = Rounds("ingest"), Rounds("torchcodec")
    peer = clips.build(paths, EPOCH, BATCH_SIZE, CORES)
    for _ in range(options.rounds):
        with loader_of(source) as loader:
            measure(loader.torch("cpu", map=lambda batch: batch["video"]), ours, options.seconds)
        measure(peer, theirs, options.seconds)
    return [ours, theirs]


def row(name: str, ours: Rounds, theirs: Rounds, target: float | None) -> list[str]:
    ratio = ours.rate / theirs.rate
    verdict = f"{target:g}×: {'met' if ratio >= target else '**missed**'}" if target else ""
    rates = [
        f"{one.rate:.1f} ({min(one.rates):.1f} to {max(one.rates):.1f})" for one in (ours, theirs)
    ]
    costs = f"{median(ours.costs):.0f} and {median(theirs.costs):.0f}"
    return [name, *rates, costs, f"{ratio:.2f}×", verdict]


def is_like_kinetics(path: Path) -> bool:
    """Whether it is H.264 with B-frames, of at least nine seconds."""
    with av.open(path) as container:
        codec = container.streams.video[0].codec_context
        is_long = len(container.streams.video) == 1 and container.duration >= 9 * av.time_base
        return codec.name == "h264" and codec.has_b_frames and is_long


def pack_rows(paths: list[Path], original: Rounds, options: argparse.Namespace) -> list[list[str]]:
    with tempfile.TemporaryDirectory(prefix="ingest-bench-") as scratch:
        (folder := Path(scratch, "videos")).mkdir()
        for number, path in enumerate(paths):
            (folder / f"{number}{path.suffix}").symlink_to(path.resolve())
        result = tools.pack(str(folder), pack := f"{scratch}/pack", reencode=True)
        size = result["bytes"] / sum(path.stat().st_size for path in paths)
        print(f"The pack has {size:.2f} times the size, at {result['psnr']['mean']:.1f} dB.\n")
        files = []
        for shard in sorted(Path(pack).glob("*.arrow")):  # torchcodec gets its videos as files
            for video in pa.ipc.open_file(shard).read_all()["video"].to_pylist():
                files.append(Path(scratch, f"{len(files)}.mp4"))
                files[-1].write_bytes(video)
        ours, theirs = compare(ingest.open(pack), files, options)
    return [
        row("Their pack, against the files", ours, original, 4),
        row("Their pack, for both", ours, theirs, None),
    ]


def memory_table(paths: list[Path], count: int) -> str:
    rows = []
    with loader_of(ingest.open(paths)) as loader:
        batches = iter(loader)
        for part in range(1, 11):
            sum(1 for _ in islice(batches, count // 10 // BATCH_SIZE))
            rows.append([f"{part * count // 10:,}", f"{usage.memory():,.0f}"])
    return reports.markdown(["Clips", "PSS of all processes in MiB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--files", default="*", help="a pattern for the names in the part `files`")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4, help="timed, in each round")
    parser.add_argument("--clips", type=int, default=10_000, help="for the part `memory`")
    options, rows = parser.parse_args(), []
    source = ingest.open(options.folder, media="videos", label=False)
    paths = [Path(source.name(i)) for i in range(len(source))]
    usual = [*filter(is_like_kinetics, paths)]
    if {"together", "pack"} & {*options.parts}:
        ours, theirs = compare(ingest.open(usual), usual, options)
        rows.append(row(f"H.264 with B-frames, {len(usual)} files", ours, theirs, 1.4))
        rows += pack_rows(usual, theirs, options) if "pack" in options.parts else []
    for path in paths if "files" in options.parts else ():
        if path.match(options.files):
            rows.append(row(path.name, *compare(ingest.open([path]), [path], options), 1))
    if rows:
        heads = ["Videos", "ingest, clips/s", "torchcodec", "CPU ms each", "Faster by", "Target"]
        print(reports.markdown(heads, rows), flush=True)
    if "memory" in options.parts:
        print("\n" + memory_table(paths, options.clips))


if __name__ == "__main__":
    main()
