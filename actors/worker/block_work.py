"""The state of one block while its rows are decoded."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from actors import blocks
from actors.blocks.failures import RowFailure
from actors.blocks.fields import PlainFields
from actors.kinds import Image, Settings
from actors.kinds.schema import Schema
from actors.operations import Canvas, Draw
from actors.process import heartbeat, memory
from actors.worker import pieces
from actors.worker.opener import Opener
from actors.worker.sample import Images, OpenSample

T = TypeVar("T")


class BlockWork:
    """What the media fields of a block share: the keys, the failures and the memory budget."""

    def __init__(self, encoded: pa.Table, schema: Schema, draw: Draw, settings: Settings) -> None:
        self._started = time.perf_counter()
        self._encoded, self._schema = encoded, schema
        self.settings, self.rows = settings, range(len(encoded))
        self._failures = encoded[blocks.FAILURE].to_pylist()
        self._budget = memory.block_budget()
        self.media = [
            FieldWork(encoded, schema, name, draw, settings, self._failures)
            for name in schema.media
        ]
        self.why_no_core: str | None = None
        """Why there is no compiled core, or "" if there is. It is None if no back end wanted it."""

    def begin(self, row: int) -> None:
        """Postpones the row if the block is full. Call it before any field opens the row."""
        if not self._budget.admits_row():
            self._failures[row] = pieces.LATER

    def block(self) -> pa.Table:
        """Returns the decoded block."""
        columns = {name: column for field in self.media for name, column in field.columns().items()}
        columns |= self.media[0].plain.columns(self._failures)
        columns[blocks.KEY] = self._encoded[blocks.KEY]
        columns[blocks.FAILURE] = blocks.failure_column(self._failures)
        if self.why_no_core is not None and isinstance(self._schema.lead, Image):
            columns[blocks.WHY_NO_CORE] = pa.repeat(self.why_no_core, len(self.rows))
        seconds = time.perf_counter() - self._started
        return pa.table(columns | blocks.timings(self._encoded, seconds))


class FieldWork:
    """Makes one media field of a block, with its views and its followers.

    Every media field draws from the sample's key, so fields of one size get the same operations.
    """

    def __init__(
        self,
        encoded: pa.Table,
        schema: Schema,
        name: str,
        draw: Draw,
        settings: Settings,
        failures: list[blocks.Failure | None],
    ) -> None:
        self.name, self._schema, self._draw, self._failures = name, schema, draw, failures
        self._keys = encoded[blocks.KEY].to_pylist()
        self._opener = Opener(encoded, schema, name, settings)
        self.plain = PlainFields(encoded, (*schema.media, *schema.followers))
        """The values that a user's function sees. Only the first field's changes are kept."""
        self._derived = {n for n, kind in schema.followers.items() if not kind.is_stored}
        self._followers = {n: k for n, k in schema.followers.items() if schema.owner(n) == name}
        self._canvases: dict[int, Canvas] = {}
        self._arrays = {name: blocks.ArrayWriter(len(encoded))}
        self._written = 0
        self._beat = heartbeat.current()
        self._budget = memory.block_budget()

    def open(self, row: int) -> OpenSample | None:
        """Reads the row's header and draws its operations. A row that has failed gives None."""
        sample = self.attempt(row, self._open, row)
        if sample and not sample.pause:  # the core makes many rows before any is written
            self._budget.drawn += 3 * math.prod(sample.canvas.sides)
        return sample

    def attempt(self, row: int, step: Callable[..., T], *arguments: Any) -> T | None:
        """Runs one step for the row, unless the row has failed. A failure is recorded."""
        if self._failures[row] is None:
            try:
                return self._beat.run(self._keys[row], heartbeat.DECODING, step, *arguments)
            except RowFailure as failure:
                self._failures[row] = self._schema.failure_of(self.name, blocks.describe(failure))
        return None

    def column_of(self, view: str) -> str:
        return self._schema.view_name(self.name, view)

    def rooms(self, view: str, shapes: list[tuple[int, ...]]) -> list[np.ndarray]:
        """Reserves memory for the next rows' uint8 images, so that `write` copies nothing."""
        return self._writer(self.column_of(view)).rooms(shapes)

    def write(self, images: Images | None) -> None:
        """Appends the next row. It has no images if it failed, or if a device makes them."""
        arrays = {self.column_of(view): image for view, image in (images or {}).items()}
        canvas = self._canvases.pop(self._written, None)
        if canvas and self._followers:
            arrays |= self.attempt(self._written, self._packed, canvas) or {}
        for name in self._arrays | arrays:
            self._writer(name).append(arrays.get(name))
        self._written += 1
        self._budget.written += sum(array.nbytes for array in arrays.values())

    def failed_rows(self) -> list[int]:
        return [row for row, failure in enumerate(self._failures) if failure]

    def room_for_all(self, shape: tuple[int, ...]) -> np.ndarray:
        """Reserves memory for a uint8 image of this shape in every row."""
        rows = len(self._keys)
        return self._arrays[self.name].room((rows, *shape), np.dtype(np.uint8), rows=rows)

    def write_many(self, images: np.ndarray) -> None:
        """Appends rows that have no views and no followers."""
        self._arrays[self.name].extend(images)
        self._written += len(images)
        self._budget.written += images.nbytes

    def columns(self) -> dict[str, pa.Array]:
        return {name: writer.finish() for name, writer in self._arrays.items()}

    def _packed(self, canvas: Canvas) -> dict[str, np.ndarray]:
        return {name: kind.packed(canvas.followers[name]) for name, kind in self._followers.items()}

    def _writer(self, column: str) -> blocks.ArrayWriter:
        if column not in self._arrays:
            self._arrays[column] = writer = blocks.ArrayWriter(len(self._keys))
            for _ in range(self._written):
                writer.append(None)
        return self._arrays[column]

    def _open(self, row: int) -> OpenSample:
        sample = self._drawn(row, partial(self.plain.of, row))
        self._canvases[row] = sample.canvas
        return sample

    def _drawn(self, row: int, fields: Callable[[], dict[str, Any]]) -> OpenSample:
        content, canvas = self._opener(row)
        kind = self._schema.media[self.name]
        drawn = self._draw(self._keys[row], canvas)
        reopen = partial(self._drawn, row)
        return OpenSample(kind, content, canvas, drawn, fields, self._derived, reopen)
