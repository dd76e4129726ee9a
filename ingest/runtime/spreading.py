"""Runs a function over many shards or folders: on Ray if the work is large, else in threads."""

import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa
from tqdm import tqdm

from ingest.errors import IngestError
from ingest.runtime import executors
from ingest.runtime.executor import in_order
from ingest.runtime.plan import task_plan

T = TypeVar("T")
_THREADS = 16
_ITEMS_PER_TASK = 8


def spread(
    function: Callable[[Any], pa.Table],
    items: Sequence[Any],
    *,
    title: str,
    large: bool,
    decodes: bool = False,
) -> list[pa.Table]:
    """The results in order. Of several errors, that of the earliest item is raised."""
    if large:
        results = on_ray(function, items, together=1 if decodes else _ITEMS_PER_TASK)
    else:
        results = _in_threads(function, items, (os.cpu_count() or 1) if decodes else _THREADS)
    return list(tqdm(results, title, len(items), leave=False, disable=None, delay=1))


def _in_threads(
    function: Callable[[Any], T], items: Sequence[Any], most: int = _THREADS
) -> Iterator[T]:
    with ThreadPoolExecutor(min(most, _THREADS), "ingest-index") as threads:
        yield from threads.map(function, items)


def on_ray(
    function: Callable[[Any], T], items: Sequence[Any], *, together: int = 1, memory: int = 0
) -> Iterator[T]:
    """The results in order. A task takes up to `together` items, and reserves `memory` bytes."""
    if not len(items):
        return
    with ExitStack() as stack:
        if executors.chosen() != executors.IN_PROCESS:
            from ingest.runtime import cluster

            stack.enter_context(cluster.borrowed())
        planner = partial(task_plan, _Task(function), memory)
        executor = stack.enter_context(closing(executors.start(planner)))
        step = max(1, min(together, len(items) // executor.plan.open_tickets))
        tickets = (_pack(items[at : at + step]) for at in range(0, len(items), step))
        for results in map(_unpack, in_order(executor, tickets)):
            if isinstance(results, IngestError):
                raise results
            yield from results


@dataclass(frozen=True)
class _Task:
    function: Callable[[Any], Any]

    def __call__(self, ticket: pa.Table) -> pa.Table:
        try:
            return _pack(list(_in_threads(self.function, _unpack(ticket))))
        except IngestError as error:  # as a value, so that Ray does not wrap it
            return _pack(error)


def _pack(value: object) -> pa.Table:
    return pa.table({"pickled": pa.array([pickle.dumps(value)], pa.large_binary())})


def _unpack(table: pa.Table) -> Any:
    return pickle.loads(table["pickled"][0].as_buffer())
