"""Our loader's stages on one machine that has no Ray: forked processes stand in for its tasks,
and shared memory for its object store. The rest is the loader's own code."""

import mmap
import multiprocessing
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import cv2
import numpy as np
import pyarrow as pa
import torch

import ingest
from ingest.frameworks.torch import transfer
from ingest.frameworks.torch.arrays import TorchLibrary
from ingest.order.stream import Stream
from ingest.pipeline.block import Block, Rows
from ingest.pipeline.pipeline import Pipeline
from ingest.pipeline.tickets import TicketWriter
from ingest.runtime.executor import CALLS_PER_ACTOR

_ROOM_BYTES = 1 << 29  # only the pages that are written take memory
_inherited: dict[str, Any] = {}


def _task(ticket: pa.Table, room: int) -> int:
    block = _inherited["make"](ticket)
    sink = pa.FixedSizeBufferWriter(pa.py_buffer(_inherited["rooms"][room]))
    with pa.ipc.new_stream(sink, block.schema) as writer:
        writer.write_table(block)
    return sink.tell()


def batches(
    folder: str, recipe: ingest.Recipe, batch_size: int, cores: int, backend: str, device: str
) -> Iterator[Any]:
    """Images on the device, for ever. A batch back end runs as with `placement="trainer"`."""
    source, is_host = ingest.open(folder), backend == "cpu"
    bound = recipe.bind(source.catalog.schema, len(source.classes or ()))
    pipeline, write = Pipeline.of(source.catalog, bound), TicketWriter(source.catalog)
    pipeline = replace(pipeline, backend=backend, device="cpu" if is_host else device)
    stream = Stream(len(source), 0, shuffle=True)
    receive: Callable[[pa.Table], Block] = partial(transfer.decode_for_trainer, pipeline)
    if is_host:
        receive = partial(transfer.send_to_trainer, pipeline, device)
    rooms = [mmap.mmap(-1, _ROOM_BYTES) for _ in range(2 * cores + 2)]
    _inherited.update(make=pipeline.make if is_host else pipeline.plan, rooms=rooms)
    # Before this process has touched the GPU.
    tasks = multiprocessing.get_context("fork").Pool(cores, cv2.setNumThreads, (0,))
    finish = pipeline.finisher(TorchLibrary(torch.device(device)))
    threads = ThreadPoolExecutor(CALLS_PER_ACTOR)

    def received(room: int, task: Any) -> Block:
        return receive(pa.ipc.open_stream(memoryview(rooms[room])[: task.get()]).read_all())

    reading: deque[Any] = deque()
    decoding: deque[Any] = deque()
    for step in count():
        room, positions = step % len(rooms), step * batch_size + np.arange(batch_size)
        reading.append((room, tasks.apply_async(_task, (write(*stream.at(positions)), room))))
        if len(reading) + len(decoding) == len(rooms):
            while reading and len(decoding) < CALLS_PER_ACTOR + 2:
                decoding.append(threads.submit(received, *reading.popleft()))
            rows = Rows(decoding.popleft().result(), range(batch_size))
            assert not rows.block.failures, rows.block.failures
            yield finish(pipeline.collate(rows, batch_size, source.name))["image"]
