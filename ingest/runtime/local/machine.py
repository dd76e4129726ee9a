"""This process's share of the machine."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from ingest.runtime import ranks
from ingest.runtime.capacity import Capacity

_MOST_CORES = 64
_BLOCKS_SHARE = 0.3
"""The part of the memory that stands in for Ray's object store."""


def survey(scratch: str) -> Capacity:
    memory = _memory() // ranks.local_processes()
    blocks = int(memory * _BLOCKS_SHARE)
    total = Counter(
        CPU=min(ranks.cores(), _MOST_CORES), memory=memory - blocks, object_store_memory=blocks
    )
    return Capacity({"": total}, {"": Counter()}, Counter(), False, None, scratch)


def _memory() -> int:
    """Returns the machine's memory, or the container's limit if that is less."""
    limits = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # there is no such limit
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return int(min(limits))
