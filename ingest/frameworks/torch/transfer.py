"""Brings a block's images to the trainer's device ahead of time, in a thread and on a side stream.

All work on the device is finished when one of these functions returns.
"""

import threading
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import torch

from actors import blocks
from actors.backends.plans.results import DeviceRows
from actors.backends.torch.device import Device
from actors.kinds import Media
from ingest.pipeline.block import Block
from ingest.pipeline.pipeline import Pipeline

_per_thread = threading.local()


class DeviceArrays:
    def __init__(self, pieces: Sequence[DeviceRows], rows: int) -> None:
        self._tensors = [piece.arrays for piece in pieces]
        self._pieces, self._places = np.full((2, rows), -1)
        for number, piece in enumerate(pieces):
            self._pieces[piece.rows], self._places[piece.rows] = number, range(len(piece.rows))
        types = (np.dtype(str(tensor.dtype).removeprefix("torch.")) for tensor in self._tensors)
        layouts = [([*t.shape[1:]], kind.str) for t, kind in zip(self._tensors, types, strict=True)]
        self.layouts: list[blocks.ShapeAndType] = [
            layouts[number] for number in self._pieces.tolist()
        ]

    def take(self, rows: Sequence[int]) -> torch.Tensor:
        """Returns a new tensor, made on the caller's stream."""
        pieces, places = self._pieces[rows], self._places[rows]
        breaks = np.flatnonzero((np.diff(pieces) != 0) | (np.diff(places) != 1)) + 1
        spans = zip([0, *breaks], [*breaks, len(rows)], strict=True)
        parts = [self._tensors[pieces[a]].narrow(0, places[a], b - a) for a, b in spans]
        for part in parts:
            # Otherwise torch would reuse its memory while this stream still reads it.
            if part.is_cuda:
                part.record_stream(torch.cuda.current_stream(part.device))
        return torch.cat(parts)


def decode_for_trainer(pipeline: Pipeline, block: pa.Table) -> Block:
    """Decodes a block, and leaves what the back end makes on its device."""
    decoded, kept = pipeline.worker.decode(block, keep_on_device=True)
    opened = pipeline.open(decoded)
    for name, pieces in kept.items():
        opened.columns[name] = DeviceArrays(pieces, len(decoded))
        opened.size += sum(piece.arrays.nbytes for piece in pieces)
    return opened


def send_to_trainer(pipeline: Pipeline, name_of_device: str, decoded: pa.Table) -> Block:
    """Uploads a block's images, which spares the trainer's thread and stream the copies."""
    block, devices = pipeline.open(decoded), vars(_per_thread)
    device = devices[name_of_device] = devices.get(name_of_device) or Device(name_of_device)
    runs = [*block.uniform_runs()]
    with device.current(), suppress(torch.OutOfMemoryError):  # then each batch is sent by itself
        for name, column in block.columns.items():
            if isinstance(block.kinds[name], Media) and runs:
                assert isinstance(column, blocks.ArrayReader)
                pieces = [DeviceRows(np.array(run), device.send(column.take(run))) for run in runs]
                block.columns[name] = DeviceArrays(pieces, len(decoded))
    device.wait()
    return block
