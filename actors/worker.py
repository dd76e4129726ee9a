"""Turns an encoded Arrow block into a decoded one, on any back end."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from actors import blocks
from actors.backends import cpu
from actors.backends.batching import Batcher
from actors.backends.program import Program, compile_program
from actors.failures import BackendBroken, BadSample, RowFailure
from actors.fields import Fields
from actors.images import Jpeg, Picture, open_picture
from actors.images.pillow import decode_label_map
from actors.label_maps import LabelMap
from actors.operations import Canvas, Draw, Operation
from actors.samples import Sample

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

    def __call__(self, encoded: pa.Table) -> pa.Table:
        return self._decode(encoded, keep_on_device=False)[0]

    def decode_on_device(self, encoded: pa.Table) -> tuple[pa.Table, DeviceRows]:
        """Images that the device has finished stay there, and are missing from the block."""
        return self._decode(encoded, keep_on_device=True)

    def _decode(self, encoded: pa.Table, keep_on_device: bool) -> tuple[pa.Table, DeviceRows]:
        batcher = self._batcher()
        work = _BlockWork(encoded)
        keys = encoded[blocks.KEY].to_pylist()

        def open_sample(row: int) -> Sample:
            picture = open_picture(work.file(row), exif=self.exif)
            pixels = work.label_map(row, picture, self.exif)
            labels = None if pixels is None else LabelMap(pixels, self.label_fill)
            sample = Sample(picture, self.draw, keys[row], labels)
            work.canvases[row] = sample.canvas
            return sample

        images = blocks.ArrayWriter(len(encoded))
        kept: DeviceRows = []
        if batcher is None:  # row by row, so that only one full-size image exists at a time
            for row in range(len(encoded)):
                sample = work.attempt(row, open_sample, row)
                images.append(work.attempt(row, work.render, sample, row))
        else:
            on_host, kept = _decode_in_batches(work, open_sample, batcher, keep_on_device)
            for row in range(len(encoded)):
                images.append(on_host.get(row))
        return work.block(images), kept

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


@dataclass
class _BlockWork:
    encoded: pa.Table
    started: float = field(default_factory=time.perf_counter)

    def __post_init__(self) -> None:
        self._files = blocks.BytesReader(blocks.whole(self.encoded["image"]))
        self._failures = self.encoded[blocks.FAILURE].to_pylist()
        self._maps = None
        if blocks.has_label_maps(self.encoded.schema):
            self._maps = blocks.BytesReader(blocks.whole(self.encoded["label"]))
        self._fields = Fields(self.encoded, ["image", "label"] if self._maps else ["image"])
        self.canvases: dict[int, Canvas] = {}

    def file(self, row: int) -> bytearray:
        return bytearray(self._files.span(row, row + 1).data)

    def label_map(self, row: int, picture: Picture, exif: bool) -> np.ndarray | None:
        if self._maps is None:
            return None
        name = "its label map"
        if blocks.MAP_NAME in self.encoded.column_names:
            name += f" {self.encoded[blocks.MAP_NAME][row]}"
        try:
            pixels = decode_label_map(bytearray(self._maps.span(row, row + 1).data), exif=exif)
        except BadSample as failure:
            raise BadSample(f"{name}: {failure}") from None
        if pixels.shape != (picture.height, picture.width):
            raise BadSample(
                f"it is {picture.width}×{picture.height} pixels, "
                f"but {name} is {pixels.shape[1]}×{pixels.shape[0]}"
            )
        return pixels

    def attempt(self, row: int, step: Callable[..., Any], *arguments: Any) -> Any:
        """The step's result, or None if the row fails now or has failed before."""
        if self._failures[row] is None:
            try:
                return step(*arguments)
            except RowFailure as failure:
                self._failures[row] = blocks.describe(failure)
        return None

    def render(self, sample: Sample, row: int) -> np.ndarray:
        return self.finish(sample, row, cpu.render(sample.picture, sample.operations), ())

    def finish(
        self, sample: Sample, row: int, image: np.ndarray, pending: Sequence[Operation]
    ) -> np.ndarray:
        return sample.finish(image, pending, lambda: self._fields.of(row))

    def block(self, images: blocks.ArrayWriter) -> pa.Table:
        rows = len(self.encoded)
        columns = {"image": images.finish(), **self._fields.columns(self._failures)}
        if self._maps:
            maps = blocks.ArrayWriter(rows)
            for row, failure in enumerate(self._failures):
                labels = None if failure else self.canvases.pop(row).labels
                maps.append(labels.array() if labels else None)
            columns[blocks.LABEL_MAP] = maps.finish()
        seconds = np.full(rows, (time.perf_counter() - self.started) / max(rows, 1))
        if blocks.SECONDS in self.encoded.column_names:
            seconds += self.encoded[blocks.SECONDS].to_numpy()
        failures = blocks.failure_column(self._failures)
        return pa.table({**columns, blocks.FAILURE: failures, blocks.SECONDS: seconds})


def _decode_in_batches(
    work: _BlockWork, open_sample: Callable[[int], Sample], batcher: Batcher, keep_on_device: bool
) -> tuple[dict[int, np.ndarray | None], DeviceRows]:
    on_host: dict[int, np.ndarray | None] = {}
    programs: dict[int, Program] = {}
    waiting: dict[int, tuple[Sample, Sequence[Operation]]] = {}
    antialiases = batcher.backend.antialiases
    for row in range(len(work.encoded)):
        if (sample := work.attempt(row, open_sample, row)) is None:
            continue
        jpeg, compiled = sample.picture, None
        if isinstance(jpeg, Jpeg) and jpeg.is_plain:
            compiled = compile_program(jpeg, sample.operations, antialiases=antialiases)
        if compiled:
            programs[row], waiting[row] = compiled[0], (sample, compiled[1])
        else:  # a copy, or a crop would keep the full-size image alive
            image = work.attempt(row, work.render, sample, row)
            on_host[row] = None if image is None else image.copy()
    kept: DeviceRows = []
    for rows, batch in batcher.run(programs):
        tails = [waiting.pop(row) for row in rows]
        if keep_on_device and not any(sample.function or pending for sample, pending in tails):
            kept.append((rows, batch))
            continue
        for row, (sample, pending), image in zip(
            rows, tails, batcher.backend.to_host(batch), strict=True
        ):
            on_host[row] = work.attempt(row, work.finish, sample, row, image, pending)
    for row, (sample, _) in waiting.items():  # refused; the host decodes it or says why not
        on_host[row] = work.attempt(row, work.render, sample, row)
    return on_host, kept
