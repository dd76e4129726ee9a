"""The state of one block while it is decoded."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from actors import blocks
from actors.failures import BadSample, RowFailure
from actors.fields import Fields
from actors.images import Picture, open_picture
from actors.images.pillow import decode_label_map
from actors.label_maps import LabelMap
from actors.operations import Canvas, Draw, Operation
from actors.samples import Images, Sample


class BlockWork:
    """Each step gives None for a row that fails, or has failed before."""

    def __init__(self, encoded: pa.Table, draw: Draw, exif: bool, label_fill: int) -> None:
        self._started = time.perf_counter()
        self._encoded, self._draw, self._exif, self._label_fill = encoded, draw, exif, label_fill
        self.rows = range(len(encoded))
        self._keys = encoded[blocks.KEY].to_pylist()
        self._failures = encoded[blocks.FAILURE].to_pylist()
        self._files = blocks.BytesReader(blocks.whole(encoded["image"]))
        self._maps = None
        if blocks.has_label_maps(encoded.schema):
            self._maps = blocks.BytesReader(blocks.whole(encoded["label"]))
        self._fields = Fields(encoded, ["image", "label"] if self._maps else ["image"])
        self._canvases: dict[int, Canvas] = {}
        self._arrays = {"image": blocks.ArrayWriter(len(encoded))}
        self._written = 0

    def open(self, row: int) -> Sample | None:
        sample: Sample | None = self._attempt(row, self._open, row)
        return sample

    def render(self, row: int, sample: Sample | None, reduced: bool = False) -> Images | None:
        if sample is None:
            return None
        done: Images | None = self._attempt(
            row, sample.render, lambda: self._fields.of(row), reduced
        )
        return done

    def finish(
        self, row: int, sample: Sample, image: np.ndarray, pending: Sequence[Operation]
    ) -> Images | None:
        done: Images | None = self._attempt(
            row, sample.finish, image, pending, lambda: self._fields.of(row)
        )
        return done

    def write(self, images: Images | None) -> None:
        """The next row's. It has none if it failed, or if its image stays on a device."""
        arrays = {n if n == "image" else blocks.VIEW + n: a for n, a in (images or {}).items()}
        canvas = self._canvases.pop(self._written, None)
        if canvas and canvas.labels and not self._failures[self._written]:
            arrays[blocks.LABEL_MAP] = canvas.labels.array()
        self._arrays |= {name: self._new_column() for name in arrays if name not in self._arrays}
        for name, writer in self._arrays.items():
            writer.append(arrays.get(name))
        self._written += 1

    def block(self) -> pa.Table:
        columns = {name: writer.finish() for name, writer in self._arrays.items()}
        columns |= self._fields.columns(self._failures)
        seconds = time.perf_counter() - self._started
        return blocks.decoded(self._encoded, columns, self._failures, seconds)

    def _new_column(self) -> blocks.ArrayWriter:
        writer = blocks.ArrayWriter(len(self.rows))
        for _ in range(self._written):
            writer.append(None)
        return writer

    def _attempt(self, row: int, step: Callable[..., Any], *arguments: Any) -> Any:
        if self._failures[row] is None:
            try:
                return step(*arguments)
            except RowFailure as failure:
                self._failures[row] = blocks.describe(failure)
        return None

    def _open(self, row: int) -> Sample:
        picture = open_picture(bytearray(self._files.span(row, row + 1).data), exif=self._exif)
        if self._maps is None:
            return Sample(picture, self._draw, self._keys[row])
        labels = self._label_map(row, bytearray(self._maps.span(row, row + 1).data), picture)
        sample = Sample(picture, self._draw, self._keys[row], labels)
        self._canvases[row] = sample.canvas
        return sample

    def _label_map(self, row: int, data: bytearray, picture: Picture) -> LabelMap:
        name = "its label map"
        if blocks.MAP_NAME in self._encoded.column_names:
            name += f" {self._encoded[blocks.MAP_NAME][row]}"
        try:
            pixels = decode_label_map(data, exif=self._exif)
        except BadSample as failure:
            raise BadSample(f"{name}: {failure}") from None
        if pixels.shape != (picture.height, picture.width):
            raise BadSample(
                f"it is {picture.width}×{picture.height} pixels, "
                f"but {name} is {pixels.shape[1]}×{pixels.shape[0]}"
            )
        return LabelMap(pixels, self._label_fill)
