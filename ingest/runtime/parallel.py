"""Runs a function over many shards or folders: on workers if the work is large, else in threads."""

import math
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa
from tqdm import tqdm

from actors import blocks
from actors.process import heartbeat
from ingest.errors import IngestError, error_for
from ingest.runtime import executors, ranks
from ingest.runtime.resources import task_plan
from ingest.runtime.supervisor import Supervisor

T = TypeVar("T")
_THREADS = 16
_ITEMS_PER_TASK = 8
_PICKLED = "pickled"


def _name(item: Any) -> str:
    return str(getattr(item, "path", item))


def parallel_map(
    function: Callable[[Any], pa.Table],
    items: Sequence[Any],
    *,
    title: str,
    large: bool,
    decodes: bool = False,
    name: Callable[[Any], str] = _name,
    killed: Callable[[Any, blocks.Failure], pa.Table] | None = None,
) -> list[pa.Table]:
    """Returns the results in order. Of several errors, that of the earliest item is raised."""
    if large:
        together = 1 if decodes else _ITEMS_PER_TASK
        results = map_on_workers(function, items, together=together, name=name, killed=killed)
    else:
        results = _in_threads(function, items, ranks.cores() if decodes else _THREADS)
    return list(tqdm(results, title, len(items), leave=False, disable=None, delay=1))


def _in_threads(
    function: Callable[[Any], T], items: Sequence[Any], most: int = _THREADS
) -> Iterator[T]:
    with ThreadPoolExecutor(min(most, _THREADS), "ingest-index") as threads:
        yield from threads.map(function, items)


def map_on_workers(
    function: Callable[[Any], T],
    items: Sequence[Any],
    *,
    together: int = 1,
    memory: int = 0,
    name: Callable[[Any], str] = _name,
    killed: Callable[[Any, blocks.Failure], T] | None = None,
) -> Iterator[T]:
    """Maps a function over the items on workers, and returns the results in order.

    A task takes up to `together` items, and reserves `memory` bytes. An item that kills its worker
    is a `SampleError`, unless `killed` gives a result for it.
    """
    if not len(items):
        return
    with ExitStack() as stack:
        if executors.uses_ray():
            from ingest.runtime.ray import cluster

            stack.enter_context(cluster.borrowed())
        planner = partial(task_plan, _Task(function), memory)
        supervisor = Supervisor(
            planner, lambda at: name(items[at]), tolerated=math.inf if killed else 0
        )
        stack.callback(supervisor.close)
        step = max(1, min(together, len(items) // supervisor.executor.plan.open_tickets))
        spans = (range(len(items))[at : at + step] for at in range(0, len(items), step))
        tickets = (
            pa.table({"index": span, blocks.KEY: span, _PICKLED: _pack(items[at] for at in span)})
            for span in spans
        )
        for block, culprits, ticket in supervisor.in_order(tickets):
            for row in range(len(ticket)):
                if row in culprits:
                    at, failure = culprits[row]
                    if not killed:
                        raise error_for(failure, name(items[at]))
                    yield killed(items[at], failure)
                elif isinstance(result := _unpack(block, row), IngestError):
                    raise result
                else:
                    yield result


@dataclass(frozen=True)
class _Task:
    function: Callable[[Any], Any]

    def __call__(self, ticket: pa.Table) -> pa.Table:
        beat = heartbeat.current()
        keys = ticket[blocks.KEY].to_pylist()

        def work(row: int) -> object:
            try:
                item = _unpack(ticket, row)
                return beat.run(keys[row], "its task", heartbeat.apart, self.function, item)
            except IngestError as error:  # as a value, so that Ray does not wrap it
                return error

        # Each new thread gets another of glibc's arenas, and each arena keeps the pixels it freed.
        results = [work(0)] if len(ticket) == 1 else _in_threads(work, range(len(ticket)))
        return pa.table({_PICKLED: _pack(results)})


def _pack(values: Iterable[object]) -> pa.Array:
    return pa.array([*map(pickle.dumps, values)], pa.large_binary())


def _unpack(table: pa.Table, row: int) -> Any:
    return pickle.loads(table[_PICKLED][row].as_buffer())
