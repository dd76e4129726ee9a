"""Our loader's stages on one machine that has no Ray: forked processes stand in for its tasks,
and shared memory for its object store. The rest is the loader's own code."""

import mmap
import multiprocessing
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from typing import Any

import cv2
import numpy as np
import pyarrow as pa
import torch

import ingest
from ingest.batches import handover
from ingest.batches.assembly import Block, Rows, assemble
from ingest.batches.torch import TorchLibrary
from ingest.order.stream import Stream
from ingest.runtime.executor import CALLS_PER_ACTOR
from ingest.runtime.tickets import Maker, TicketWriter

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
    make = Maker.of(source.catalog, bound.worker(backend, "cpu" if is_host else device))
    tickets = TicketWriter(source.catalog, Stream(len(source), 0, shuffle=True))
    receive: Callable[[pa.Table], Block] = partial(handover.decode_for_trainer, make.decode)
    if is_host:
        receive = partial(handover.send_to_trainer, device)
    rooms = [mmap.mmap(-1, _ROOM_BYTES) for _ in range(2 * cores + 2)]
    _inherited.update(make=make if is_host else make.prepare, rooms=rooms)
    # Before this process has touched the GPU.
    tasks = multiprocessing.get_context("fork").Pool(cores, cv2.setNumThreads, (0,))
    finish = bound.finisher(TorchLibrary(torch.device(device)))
    threads = ThreadPoolExecutor(CALLS_PER_ACTOR)

    def received(room: int, task: Any) -> Block:
        return receive(pa.ipc.open_stream(memoryview(rooms[room])[: task.get()]).read_all())

    reading: deque[Any] = deque()
    decoding: deque[Any] = deque()
    for step in count():
        room, positions = step % len(rooms), step * batch_size + np.arange(batch_size)
        reading.append((room, tasks.apply_async(_task, (tickets(positions), room))))
        if len(reading) + len(decoding) == len(rooms):
            while reading and len(decoding) < CALLS_PER_ACTOR + 2:
                decoding.append(threads.submit(received, *reading.popleft()))
            rows = Rows(decoding.popleft().result(), range(batch_size))
            assert not rows.block.failures, rows.block.failures
            yield finish(assemble(rows, batch_size, source.name))["image"]
