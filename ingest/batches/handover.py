"""Hands images that were decoded on the trainer's device to its batches, without the host."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch

from actors import blocks
from actors.worker import Worker
from ingest.batches.assembly import Block


class DeviceImages:
    """A block's image column, row by row on the device."""

    def __init__(self, rows: list[torch.Tensor | None], layouts: list[blocks.Layout]) -> None:
        self._rows = rows
        self.layouts = layouts

    def take(self, rows: Sequence[int]) -> torch.Tensor:
        """A new tensor, made on the caller's stream."""
        images = [image for row in rows if (image := self._rows[row]) is not None]
        if images[0].is_cuda:
            # torch must not reuse the decode stream's memory while this stream still reads it.
            stream = torch.cuda.current_stream(images[0].device)
            for image in images:
                image.record_stream(stream)
        return torch.stack(images)


def decode_for_trainer(worker: Worker, encoded: pa.Table) -> Block:
    """Runs in a decode thread. All work on the device is finished when it returns."""
    table, kept = worker.decode(encoded, keep_on_device=True)
    block = Block(table)
    on_host = block.columns["image"]
    if not kept:
        return block
    assert isinstance(on_host, blocks.ArrayReader)
    device = torch.device(worker.device)
    stream = torch.cuda.Stream(device) if device.type == "cuda" else None
    images: list[torch.Tensor | None] = [None] * len(table)
    layouts = list(on_host.layouts)
    with torch.cuda.stream(stream):
        for rows, batch in kept:
            # DALI would reuse its memory without knowing of torch's streams, hence the copy.
            tensor = batch if isinstance(batch, torch.Tensor) else torch.from_dlpack(batch).clone()
            block.size += tensor.numel()
            for row, image in zip(rows, tensor, strict=True):
                images[row], layouts[row] = image, (list(image.shape), np.dtype(np.uint8).str)
        for row, image_on_device in enumerate(images):
            if image_on_device is None and row not in block.failures:
                images[row] = torch.from_numpy(on_host.take([row])[0]).to(device)
    if stream:
        stream.synchronize()
    block.columns["image"] = DeviceImages(images, layouts)
    return block
