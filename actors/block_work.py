"""The state of one block while a back end makes its rows."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from actors import blocks, memory, pieces, trails
from actors.failures import RowFailure
from actors.fields import Fields
from actors.kinds import Image, Kind, Settings
from actors.opening import Opener
from actors.operations import Canvas, Draw
from actors.samples import Images, Sample
from actors.schema import IMAGE, Schema, decoded_block, plain_kind

T = TypeVar("T")


class BlockWork:
    """Each step gives None for a row that fails, or has failed before."""

    def __init__(self, encoded: pa.Table, schema: Schema, draw: Draw, settings: Settings) -> None:
        self._started = time.perf_counter()
        self._encoded, self._schema, self._draw = encoded, schema, draw
        self.settings, self.rows = settings, range(len(encoded))
        self._keys = encoded[blocks.KEY].to_pylist()
        self._failures = encoded[blocks.FAILURE].to_pylist()
        self._opener = Opener(encoded, schema, settings)
        self._fields = Fields(encoded, (IMAGE, *schema.followers))
        self._derived = {name for name, kind in schema.followers.items() if not kind.is_stored}
        self._canvases: dict[int, Canvas] = {}
        self._arrays = {IMAGE: blocks.ArrayWriter(len(encoded))}
        self._written = 0
        self._trail, self._allowance = trails.current(), memory.allowance()
        self.why_no_core: str | None = None
        """Set by the back end that would use the compiled core."""

    def open(self, row: int) -> Sample | None:
        if not self._allowance.admits_row():
            self._failures[row] = pieces.LATER
        sample = self.attempt(row, self._open, row)
        if sample and not sample.pause:  # the core makes many rows before any is written
            self._allowance.drawn += 3 * math.prod(sample.canvas.sides)
        return sample

    def attempt(self, row: int, step: Callable[..., T], *arguments: Any) -> T | None:
        if self._failures[row] is None:
            try:
                return self._trail.run(self._keys[row], trails.DECODING, step, *arguments)
            except RowFailure as failure:
                self._failures[row] = blocks.describe(failure)
        return None

    def rooms(self, name: str, shapes: list[tuple[int, ...]]) -> list[np.ndarray]:
        """For the next rows' uint8 images of this name, so that `write` copies nothing."""
        if name not in self._arrays:
            self._arrays[name] = self._new_column()
        return self._arrays[name].rooms(shapes)

    def write(self, images: Images | None) -> None:
        """The next row's. It has none if it failed, or if they stay on a device."""
        arrays, canvas = dict(images or {}), self._canvases.pop(self._written, None)
        if canvas and not self._failures[self._written]:
            for name, kind in self._schema.followers.items():
                arrays[name] = kind.packed(canvas.followers[name])
        self._arrays |= {name: self._new_column() for name in arrays if name not in self._arrays}
        for name, writer in self._arrays.items():
            writer.append(arrays.get(name))
        self._written += 1
        self._allowance.written += sum(array.nbytes for array in arrays.values())

    def block(self) -> pa.Table:
        schema = self._schema
        columns = {name: writer.finish() for name, writer in self._arrays.items()}
        kinds: dict[str, Kind] = {name: schema.followers.get(name, schema.lead) for name in columns}
        for name, column in self._fields.columns(self._failures).items():
            plain = plain_kind(name, column)  # a user's function may have changed its type
            kinds[name] = schema[name] if isinstance(schema.get(name), type(plain)) else plain
            columns[name] = column
        columns[blocks.KEY] = self._encoded[blocks.KEY]
        columns[blocks.FAILURE] = blocks.failure_column(self._failures)
        if self.why_no_core is not None and isinstance(schema.lead, Image):
            columns[blocks.WHY_NO_CORE] = pa.repeat(self.why_no_core, len(self.rows))
        seconds = time.perf_counter() - self._started
        return decoded_block(columns | blocks.timings(self._encoded, seconds), kinds)

    def _new_column(self) -> blocks.ArrayWriter:
        writer = blocks.ArrayWriter(len(self.rows))
        for _ in range(self._written):
            writer.append(None)
        return writer

    def _open(self, row: int) -> Sample:
        lead = self._schema.lead
        content, canvas = self._opener(row)
        self._canvases[row] = canvas
        drawn = self._draw(self._keys[row], canvas)
        return Sample(lead, content, canvas, drawn, partial(self._fields.of, row), self._derived)
