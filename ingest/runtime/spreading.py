"""Runs a function over many shards or folders: on Ray if the work is large, else in threads."""

import pickle
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
from tqdm import tqdm

from ingest.errors import IngestError

_THREADS = 16
_ITEMS_PER_TASK = 8


def spread(
    function: Callable[[Any], pa.Table], items: Sequence[Any], *, title: str, large: bool
) -> list[pa.Table]:
    """The results in order. Of several errors, that of the earliest item is raised."""
    results = _on_ray(function, items) if large else _in_threads(function, items)
    return list(tqdm(results, title, len(items), leave=False, disable=None, delay=1))


def _in_threads(function: Callable[[Any], pa.Table], items: Sequence[Any]) -> Iterator[pa.Table]:
    with ThreadPoolExecutor(_THREADS, "ingest-index") as threads:
        yield from threads.map(function, items)


def _on_ray(function: Callable[[Any], pa.Table], items: Sequence[Any]) -> Iterator[pa.Table]:
    from ingest.runtime import cluster
    from ingest.runtime.pipeline import Order, Pipeline
    from ingest.runtime.plan import task_plan

    with ExitStack() as stack:
        stack.enter_context(cluster.borrowed())
        pipeline = stack.enter_context(closing(Pipeline(partial(task_plan, _Task(function)))))
        most = pipeline.plan.open_tickets
        step = max(1, min(_ITEMS_PER_TASK, len(items) // most))
        waiting = deque(items[start : start + step] for start in range(0, len(items), step))
        orders: deque[Order] = deque()
        while waiting or orders:
            while waiting and len(orders) < most:
                orders.append(pipeline.submit(_pack(waiting.popleft())))
            results = _unpack(pipeline.collect(orders.popleft()))
            if isinstance(results, IngestError):
                raise results
            yield from results


@dataclass(frozen=True)
class _Task:
    function: Callable[[Any], pa.Table]

    def __call__(self, ticket: pa.Table) -> pa.Table:
        try:
            return _pack(list(_in_threads(self.function, _unpack(ticket))))
        except IngestError as error:  # as a value, so that Ray does not wrap it
            return _pack(error)


def _pack(value: object) -> pa.Table:
    return pa.table({"pickled": pa.array([pickle.dumps(value)], pa.large_binary())})


def _unpack(table: pa.Table) -> Any:
    return pickle.loads(table["pickled"][0].as_buffer())
