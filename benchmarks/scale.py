"""What grows with the dataset and with the number of ranks, with decoding made trivial."""

import argparse
import threading
import time
from contextlib import ExitStack
from functools import partial

import numpy as np
import psutil
import pyarrow as pa

import ingest
from actors import blocks
from ingest.runtime.ray import cluster
from ingest.sources.catalog import Reader
from ingest.sources.labels.classes import Labels
from ingest.sources.open import arguments_of
from ingest.sources.options import request_from
from ingest.sources.readers.files import FileCatalog
from ingest.sources.readers.row_by_row import encoded_block

NAME_BYTES = 30


class Synthetic(FileCatalog):
    """A real listing of names, for each of which a task answers with a black image."""

    def __init__(self, samples: int, side: int) -> None:
        names = np.full(samples * NAME_BYTES, ord("n"), np.uint8)
        offsets = np.arange(samples + 1) * NAME_BYTES
        paths = pa.Array.from_buffers(
            pa.large_binary(), samples, [None, pa.py_buffer(offsets), pa.py_buffer(names)]
        )
        labels = Labels(np.ones(samples, np.int32), ["a", "b"])
        super().__init__(request_from(arguments_of("/"))[0], "/", pa.table({"path": paths}), labels)
        self._image = np.zeros((side, side, 3), np.uint8)

    def reader(self) -> Reader:
        return partial(black, self._image)


def black(image: np.ndarray, ticket: pa.Table) -> pa.Table:
    images = blocks.column_of([image] * len(ticket), blocks.ARRAYS)
    return encoded_block(ticket, {"image": images}, [None] * len(ticket), time.perf_counter())


def loader_of(catalog: Synthetic, **options: int) -> ingest.Loader:
    recipe = ingest.Recipe([], layout="channels_last")
    return ingest.Loader(ingest.Source(catalog), recipe, batch_size=64, **options)


def ray_processes(title: str) -> list[psutil.Process]:
    children = psutil.Process().children(recursive=True)
    return [p for p in children if p.status() != "zombie" and title in " ".join(p.cmdline()[:1])]


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def listing_size(samples: int) -> None:
    with loader_of(Synthetic(1000, 8)) as warm:
        for _ in range(30):
            list(warm)
    before = psutil.Process().memory_info().rss
    source = Synthetic(samples, 8)
    with loader_of(source) as loader:
        started = time.perf_counter()
        batches = iter(loader)
        next(batches)
        first = time.perf_counter() - started
        for _ in range(500):
            next(batches)
        loader.state_dict()
        per_sample = (psutil.Process().memory_info().rss - before) / samples - NAME_BYTES
        workers = ray_processes("ray::ReadAndDecode") + ray_processes("ray::IDLE")
        worker = max(process.memory_full_info().uss for process in workers) / 2**20
    print(
        f"| {samples:,} ids | first batch {first:.2f} s | "
        f"rank: {per_sample:.0f} bytes per sample besides its name | worker: {worker:.0f} MiB |"
    )


def one_rank(side: int, images_per_second: float | None) -> None:
    with loader_of(Synthetic(1_300_000, side), steps_per_epoch=10**9) as loader:
        batches = iter(loader)
        for _ in range(200):
            next(batches)
        (executor,) = (t for t in threading.enumerate() if "StreamingExecutor" in t.name)
        clock = time.pthread_getcpuclockid(executor.ident)
        started, used, steps = time.perf_counter(), time.clock_gettime(clock), 0
        while (elapsed := time.perf_counter() - started) < 10:
            if images_per_second:
                time.sleep(max(0, steps * 64 / images_per_second - elapsed))
            next(batches)
            steps += 1
        share = (time.clock_gettime(clock) - used) / elapsed
    print(f"| {side}×{side} | {steps / elapsed:,.0f} batches/s | execution thread: {share:.1%} |")


def many_ranks(count: int) -> None:
    source = Synthetic(1_300_000, 8)
    with ExitStack() as stack:
        loaders = [loader_of(source, rank=rank, world_size=count) for rank in range(count)]
        streams = [iter(stack.enter_context(loader)) for loader in loaders]
        for stream in streams:
            next(stream)
        shared = {n: ray_processes(n) for n in ("_StatsActor", "_AutoscalingCoord", "gcs_server")}
        started, used = time.perf_counter(), {n: cpu_seconds(p) for n, p in shared.items()}
        while (elapsed := time.perf_counter() - started) < 15:
            time.sleep(0.1)
            for stream in streams:
                next(stream)
        loads = (f"{n} {(cpu_seconds(p) - used[n]) / elapsed:.1%}" for n, p in shared.items())
        print(f"| {count} executions | {' | '.join(loads)} |")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    cluster.connect()
    for samples in (1_300_000, 13_000_000):
        listing_size(samples)
    for side, pace in ((8, None), (224, None), (224, 3000)):
        one_rank(side, pace)
    for count in (1, 8, 32):
        many_ranks(count)


if __name__ == "__main__":
    main()
