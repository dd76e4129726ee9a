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
from actors.backends.plans.results import Piece
from actors.backends.torch.device import Device
from actors.kinds import Leading
from actors.worker import Worker
from ingest.batches.assembly import Block

_per_thread = threading.local()


class DeviceArrays:
    """A block's column of images or volumes."""

    def __init__(self, pieces: Sequence[Piece], rows: int) -> None:
        self._tensors = [piece.arrays for piece in pieces]
        self._pieces, self._places = np.full((2, rows), -1)
        for number, piece in enumerate(pieces):
            self._pieces[piece.rows], self._places[piece.rows] = number, range(len(piece.rows))
        types = (np.dtype(str(tensor.dtype).removeprefix("torch.")) for tensor in self._tensors)
        layouts = [([*t.shape[1:]], kind.str) for t, kind in zip(self._tensors, types, strict=True)]
        self.layouts: list[blocks.Layout] = [layouts[number] for number in self._pieces.tolist()]

    def take(self, rows: Sequence[int]) -> torch.Tensor:
        """A new tensor, made on the caller's stream."""
        pieces, places = self._pieces[rows], self._places[rows]
        breaks = np.flatnonzero((np.diff(pieces) != 0) | (np.diff(places) != 1)) + 1
        spans = zip([0, *breaks], [*breaks, len(rows)], strict=True)
        parts = [self._tensors[pieces[a]].narrow(0, places[a], b - a) for a, b in spans]
        for part in parts:
            if part.is_cuda:  # or torch would reuse its memory while this stream still reads it
                part.record_stream(torch.cuda.current_stream(part.device))
        return torch.cat(parts)


def decode_for_trainer(worker: Worker, block: pa.Table) -> Block:
    """What the back end makes stays on its device."""
    decoded, kept = worker.decode(block, keep_on_device=True)
    opened = Block(decoded)
    for name, pieces in kept.items():
        opened.columns[name] = DeviceArrays(pieces, len(decoded))
        opened.size += sum(piece.arrays.nbytes for piece in pieces)
    return opened


def send_to_trainer(name_of_device: str, decoded: pa.Table) -> Block:
    """Spares the trainer's thread the copy into pinned memory, and its stream the upload."""
    block, devices = Block(decoded), vars(_per_thread)
    device = devices[name_of_device] = devices.get(name_of_device) or Device(name_of_device)
    runs = [*block.uniform_runs()]
    with device.current(), suppress(torch.OutOfMemoryError):  # then each batch is sent by itself
        for name, column in block.columns.items():
            if isinstance(block.kinds[name], Leading) and runs:
                assert isinstance(column, blocks.ArrayReader)
                pieces = [Piece(np.array(run), device.send(column.take(run))) for run in runs]
                block.columns[name] = DeviceArrays(pieces, len(decoded))
    device.wait()
    return block
