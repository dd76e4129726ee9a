"""What a loader costs besides pixels: its executor's share of the CPU time, and memory."""

import argparse
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import psutil
import pyarrow as pa

import ingest
from actors import blocks
from benchmarks.support.datasets import linked
from benchmarks.support.usage import family, memory
from ingest.loader import stepper


def peak_memory(batches: Iterable[object]) -> float:
    """In MiB: the memory of all processes, taken every half second."""
    peak = looked = 0.0
    for _ in batches:
        if time.monotonic() - looked > 0.5:
            with suppress(psutil.Error):
                peak = max(peak, memory())
            looked = time.monotonic()
    return peak


def cpu_by_process() -> Counter[str]:
    used = Counter[str]()
    for process in family():
        with suppress(psutil.Error):
            used[process.name().replace("ray::IDLE", "ray::ReadAndDecode")] += sum(
                process.cpu_times()[:2]
            )
    return used


def executors_share(folder: str) -> None:
    """All CPU time that is not reading, decoding or normalising counts as the executor's."""

    class Timed(stepper.Pipeline):
        def make(self, ticket: pa.Table) -> pa.Table:
            started = time.thread_time()
            block = super().make(ticket)
            seconds = np.full(len(block), (time.thread_time() - started) / len(block))
            return block.drop_columns(blocks.SECONDS).append_column(blocks.SECONDS, [seconds])

    def finish(raw: object) -> object:
        started = time.thread_time()
        batch = finisher(raw)
        useful["normalising"] += time.thread_time() - started
        return batch

    stepper.Pipeline, useful = Timed, Counter[str]()
    recipe = ingest.recipes.imagenet()
    with ingest.Loader(ingest.open(folder), recipe, batch_size=64, steps_per_epoch=200) as loader:
        finisher = loader.stepper.pipeline.finisher()
        for _ in range(2):  # the first warms up
            useful.clear()
            before, earlier = cpu_by_process(), loader.stats()
            for _ in loader.stepper.iterate(finish):
                pass
        used, stats = cpu_by_process() - before, loader.stats()
    useful["workers"] = sum(stats[n] - earlier[n] for n in ("read_seconds", "decode_seconds"))
    print(f"The executor's share of the CPU time: {1 - useful.total() / used.total():.1%}")
    for name, seconds in (*useful.items(), *used.most_common(6)):
        print(f"  {name}: {seconds / 12.8:.3f} ms per image")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="class folders of JPEG files")
    data = parser.parse_args().data
    for links in (20, 200):
        with linked(data, links) as folder:
            source, recipe = ingest.open(folder), ingest.recipes.imagenet()
            with ingest.Loader(source, recipe, batch_size=64, steps_per_epoch=384) as loader:
                print(f"{len(source):,} images: peak PSS {peak_memory(loader):,.0f} MiB")
    with linked(data, 20) as folder:
        executors_share(folder)


if __name__ == "__main__":
    main()
