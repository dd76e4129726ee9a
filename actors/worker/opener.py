"""Opens the rows of an encoded block: each image's header, its followers and its partners."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa

from actors import blocks
from actors.blocks.failures import BadSample, RowFailure, Unreadable
from actors.codecs import Picture
from actors.kinds import Content, Settings
from actors.kinds.schema import Schema
from actors.operations import Canvas, Crop, Partner

_NO_CELL = blocks.Cell(np.empty(0))


class Opener:
    """Opens the rows of one media field."""

    def __init__(self, encoded: pa.Table, schema: Schema, media: str, settings: Settings) -> None:
        self._encoded, self._settings = encoded, settings
        self._kind = schema.media[media]
        self._followers = schema.followers_of(media)
        self._cell = blocks.cells_of(encoded, media)
        stored = (name for name, kind in self._followers.items() if kind.is_stored)
        self._cells = {name: blocks.cells_of(encoded, name) for name in stored}
        has_buckets = blocks.BUCKET in encoded.column_names
        self._buckets = encoded[blocks.BUCKET].to_pylist() if has_buckets else [None] * len(encoded)
        self._partners: Opener | None = None
        if blocks.PARTNERS in encoded.column_names:
            self._offsets, theirs = blocks.partners_of(encoded)
            self._partners = Opener(theirs, schema, media, settings)

    def __call__(self, row: int) -> tuple[Content, Canvas]:
        content, canvas = self._kind.open(self._cell(row), self._settings)
        canvas.bucket = self._buckets[row]
        self.add_followers(row, canvas)
        if self._partners:
            canvas.partners = [*map(self._partners.as_partner, range(*self._offsets[row:][:2]))]
        return content, canvas

    def add_followers(self, row: int, canvas: Canvas) -> None:
        for name, kind in self._followers.items():
            cell = self._cells[name](row) if kind.is_stored else _NO_CELL
            canvas.followers[name] = kind.open(cell, canvas, self._settings)

    def as_partner(self, row: int) -> Partner | None:
        """Opens a mosaic's partner. A bad one gives None, since it is reported at its own turn."""
        if failure := self._encoded[blocks.FAILURE][row].as_py():
            if failure["kind"] == BadSample.kind:
                return None
            raise _of_kind(failure["kind"])(f"a partner in its mosaic: {failure['reason']}")
        try:
            picture, canvas = self(row)
        except BadSample:
            return None
        assert isinstance(picture, Picture)
        return Partner(canvas, partial(_unless_bad, picture.decode))


def _of_kind(kind: str) -> type[RowFailure]:
    return next((one for one in RowFailure.__subclasses__() if one.kind == kind), Unreadable)


def _unless_bad(decode: Callable[[Crop], np.ndarray], crop: Crop) -> np.ndarray | None:
    try:
        return decode(crop)
    except BadSample:
        return None
