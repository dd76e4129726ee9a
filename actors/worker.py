"""Turns an encoded Arrow block into a decoded one, on any back end."""

import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from actors import blocks
from actors.array_work import transform_arrays
from actors.backends.batching import Batcher
from actors.backends.program import Program, compile_program
from actors.block_work import BlockWork
from actors.failures import BackendBroken
from actors.images import Jpeg
from actors.operations import Draw, Operation
from actors.samples import Images, Sample

_log = logging.getLogger("ingest")
_per_thread = threading.local()

DeviceRows = list[tuple[list[int], Any]]
"""Rows of a block, and the batch on the device that holds their images."""


@dataclass(frozen=True)
class Worker:
    """Several threads may call one worker: each gets a back end of its own."""

    draw: Draw
    exif: bool
    backend: str = "cpu"
    device: str = "cpu"
    optional: bool = False
    """Whether `cpu` stands in for a back end that cannot start, because nobody asked for it."""
    label_fill: int = 0
    reduced: bool = False
    """Whether `cpu` may decode a JPEG at a smaller scale."""

    def __call__(self, encoded: pa.Table) -> pa.Table:
        return self._decode(encoded, keep_on_device=False)[0]

    def decode_on_device(self, encoded: pa.Table) -> tuple[pa.Table, DeviceRows]:
        """Images that the device has finished stay there, and are missing from the block."""
        return self._decode(encoded, keep_on_device=True)

    def _decode(self, encoded: pa.Table, keep_on_device: bool) -> tuple[pa.Table, DeviceRows]:
        if encoded.schema.field("image").type == blocks.ARRAYS:
            return transform_arrays(encoded, self.draw), []
        batcher = self._batcher()
        work = BlockWork(encoded, self.draw, self.exif, self.label_fill)
        kept: DeviceRows = []
        if batcher is None:  # row by row, so that only one full-size image exists at a time
            for row in work.rows:
                work.write(work.render(row, work.open(row), self.reduced))
        else:
            on_host, kept = _decode_in_batches(work, batcher, keep_on_device)
            for row in work.rows:
                work.write(on_host.get(row))
        return work.block(), kept

    def _batcher(self) -> Batcher | None:
        if self.backend == "cpu":
            return None
        batchers: dict[object, Batcher | None] = vars(_per_thread).setdefault("batchers", {})
        key = self.backend, self.device, self.optional
        if key not in batchers:
            try:
                batchers[key] = Batcher(self.backend, self.device)
            except BackendBroken as error:
                if not self.optional:
                    raise
                _log.warning("decoding on the CPU instead, which is slow here: %s", error)
                batchers[key] = None
        return batchers[key]


def program_for(sample: Sample, antialiases: bool) -> tuple[Program, Sequence[Operation]] | None:
    """None if the host does better to make the whole sample."""
    jpeg = sample.picture
    if not isinstance(jpeg, Jpeg) or not jpeg.is_plain or sample.forks_at_once:
        return None
    return compile_program(jpeg, sample.operations, antialiases=antialiases)


def _decode_in_batches(
    work: BlockWork, batcher: Batcher, keep_on_device: bool
) -> tuple[dict[int, Images | None], DeviceRows]:
    on_host: dict[int, Images | None] = {}
    programs: dict[int, Program] = {}
    waiting: dict[int, tuple[Sample, Sequence[Operation]]] = {}
    for row in work.rows:
        if (sample := work.open(row)) is None:
            continue
        if compiled := program_for(sample, batcher.backend.antialiases):
            programs[row], waiting[row] = compiled[0], (sample, compiled[1])
        elif images := work.render(row, sample):
            # Copies, or a crop would keep the full-size image alive.
            on_host[row] = {name: image.copy() for name, image in images.items()}
    kept: DeviceRows = []
    for rows, batch in batcher.run(programs):
        tails = [waiting.pop(row) for row in rows]
        if keep_on_device and not any(sample.pause or pending for sample, pending in tails):
            kept.append((rows, batch))
            continue
        for row, (sample, pending), image in zip(
            rows, tails, batcher.backend.to_host(batch), strict=True
        ):
            on_host[row] = work.finish(row, sample, image, pending)
    for row, (sample, _) in waiting.items():  # refused; the host decodes it or says why not
        on_host[row] = work.render(row, sample)
    return on_host, kept
