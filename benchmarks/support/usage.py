"""What a loader makes and uses, over all its processes. Peers' runs must not import ingest."""

import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import psutil


def family() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def memory() -> float:
    """In MiB: the proportional set size of this process and all that it has started."""
    return sum(process.memory_full_info().pss for process in family()) / 2**20


def take(batches: Iterator[Any], seconds: float, cores: int) -> int:
    """A batch for each core at a time, as workers that make whole batches finish together."""
    started, images = time.perf_counter(), 0
    while not images or time.perf_counter() - started < seconds:
        images += sum(map(len, islice(batches, cores)))
    return images


def speed_and_cost(batches: Iterator[Any], seconds: float, cores: int) -> list[float]:
    """Images a second, and milliseconds of CPU time for each."""
    started, used = time.perf_counter(), _cpu_seconds()
    images = take(batches, seconds, cores)
    return [images / (time.perf_counter() - started), 1000 * (_cpu_seconds() - used) / images]


def _cpu_seconds() -> float:
    total = 0.0
    for process in family():
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total
