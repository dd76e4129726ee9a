"""Some of another catalog's samples, in any order."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from actors.kinds.schema import Schema
from actors.operations import Draw
from ingest.sources.catalog import Catalog, Load, MediaSpans, Reader, load_now


class Selection(Catalog):
    def __init__(self, parent: Catalog, ids: Sequence[int] | np.ndarray) -> None:
        self._parent, self._ids = parent, np.array(ids, np.int64)
        self.classes, self.ignored = parent.classes, parent.ignored
        self.has_gathered_classes = parent.has_gathered_classes
        self.setup, self.waits, self.chunks = parent.setup, parent.waits, parent.chunks
        self.holds_videos = parent.holds_videos
        self.segments = None if parent.segments is None else parent.segments[self._ids]

    def __len__(self) -> int:
        return len(self._ids)

    @cached_property
    def schema(self) -> Schema:
        return self._parent.schema

    def name(self, i: int) -> str:
        return self._parent.name(int(self._ids[i]))

    def locate(self, ids: np.ndarray, load: Load = load_now) -> pa.Table:
        return self._parent.locate(self._ids[ids], load)

    def reader(self) -> Reader:
        return self._parent.reader()

    def reader_for(self, draw: Draw) -> Reader:
        return self._parent.reader_for(draw)

    def identify(self) -> Iterable[bytes | memoryview]:
        return self._parent.fingerprint.encode(), self._ids.data

    def version(self) -> str:
        return self._parent.version() + self.fingerprint

    def files(self) -> Iterable[str]:
        return self._parent.files()

    def without_images(self) -> Catalog:
        return Selection(self._parent.without_images(), self._ids)

    def media_spans(self, ids: np.ndarray) -> MediaSpans | None:
        return self._parent.media_spans(self._ids[ids])

    def listed_labels(self) -> np.ndarray | None:
        labels = self._parent.listed_labels()
        return None if labels is None else labels[self._ids]

    def listed_sizes(self) -> np.ndarray | None:
        sizes = self._parent.listed_sizes()
        return None if sizes is None else sizes[self._ids]

    def chunk_of(self, ids: np.ndarray) -> np.ndarray:
        return self._parent.chunk_of(self._ids[ids])
