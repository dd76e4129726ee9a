"""A catalog of video files, with their indexes. Of each video, only a clip's bytes are read."""

import copy
import os
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from actors import blocks, kinds
from actors.blocks.failures import BadSample, RowFailure
from actors.codecs.video import VideoIndex, byte_range
from actors.kinds.schema import IMAGE, Schema
from actors.kinds.video import CLIP, NOTES, VIDEO, canvas_of
from actors.operations import Draw, PickFrames
from actors.process import memory
from ingest import extras
from ingest.errors import ConfigError
from ingest.sources.catalog import WITHOUT_MEDIA, Catalog, Load, Reader, load_now
from ingest.sources.readers.row_by_row import read_rows
from ingest.sources.video import indexes
from ingest.sources.wrappers.selection import Selection
from ingest.storage import File, Span, Storage, check_length

_INDEXED, _PLACE, _SEGMENT = "__indexed", "__place", "__segment"
_PLACES = pa.struct(
    {"path": pa.binary(), **dict.fromkeys(("size", "stamp", "offset", "length"), pa.int64())}
)
_CACHED_WHOLE_BYTES = 32 << 20
"""A cache keeps a video of up to this size whole, since each epoch draws another range."""


class Videos(Selection):
    """Wraps a catalog that `holds_videos`. Its field `image` becomes `video`."""

    def __init__(self, files: Catalog) -> None:
        extras.require("video", "reading videos")
        if VIDEO in files.schema or files.schema.followers or len(files.schema.media) > 1:
            raise ConfigError("videos cannot have label maps, boxes, or a second field of pictures")
        super().__init__(files, np.arange(len(files)))
        self.field_names = files.field_names
        self._reads_videos, self._reads_whole_files = True, False
        self._storage = self._places = None
        if media := files.media_spans(self._ids):
            indexed, self._rows = indexes.of_spans(files, media)
            places = ((os.fsencode(f.path), f.size, f.stamp, *part) for f, *part in media.spans)
            self._storage = media.storage
            self._places = pa.array(places, _PLACES)
        else:
            indexed, self._rows = indexes.of_whole_files(files)
        self._indexed = blocks.whole(indexed.to_struct_array())
        if self.segments is None:
            self.fingerprint = files.fingerprint

    @cached_property
    def schema(self) -> Schema:
        others = {name: kind for name, kind in self._parent.schema.items() if name != IMAGE}
        return Schema({VIDEO: kinds.Video(), **others})

    def listed_sizes(self) -> np.ndarray:
        """Returns each video's upright height and width, or zeros if it is bad."""
        sides = [self._indexed.field(name).to_numpy() for name in ("height", "width")]
        return np.stack(sides, axis=1)[self._rows]

    def locate(self, ids: np.ndarray, load: Load = load_now) -> pa.Table:
        ticket = self._parent.locate(ids, load)
        ticket = ticket.append_column(_INDEXED, self._indexed.take(self._rows[ids]))
        if self.segments is not None:
            segments = pa.array(self.segments[ids].tolist(), NOTES.field("segment").type)
            ticket = ticket.append_column(_SEGMENT, segments)
        if self._places is not None:
            ticket = ticket.append_column(_PLACE, self._places.take(ids))
            ticket = ticket.append_column(WITHOUT_MEDIA, [np.ones(len(ids), bool)])
        return ticket

    def reader(self) -> Reader:
        if not self._reads_videos:
            return self._parent.reader()
        return _VideoReader(self._parent.reader(), self._storage, None, self._reads_whole_files)

    def reader_for(self, draw: Draw) -> Reader:
        return _VideoReader(self._parent.reader(), self._storage, draw)

    def identify(self) -> Iterable[bytes | memoryview]:
        yield self._parent.fingerprint.encode()
        yield b"" if self.segments is None else self.segments.astype("<f8").tobytes()

    def without_images(self) -> Catalog:
        light = copy.copy(self)
        light._reads_videos = False
        return light

    def with_whole_files(self) -> Catalog:
        """Returns the same samples, read with all of their files even if they are segments."""
        whole = copy.copy(self)
        whole._reads_whole_files = True
        return whole


@dataclass(frozen=True)
class _VideoReader:
    others: Reader
    """The reader of the other fields, and without a `storage` of the whole videos too."""
    storage: Storage | None
    draw: Draw | None
    reads_whole_files: bool = False

    def __call__(self, ticket: pa.Table) -> pa.Table:
        started, block = time.perf_counter(), self.others(ticket)
        own = {_INDEXED, _PLACE, _SEGMENT, CLIP, blocks.KEY} & {*ticket.column_names}
        rows, failures = ticket.select([*own]).to_pylist(), block[blocks.FAILURE].to_pylist()
        notes = [*map(_notes_of, rows)]
        ranges = dict[int, tuple[int, int]]()
        for at, row in enumerate(rows):
            failures[at] = failures[at] or row[_INDEXED][blocks.FAILURE]
            try:
                if not failures[at]:
                    ranges[at] = self._range(row, notes[at])
                    notes[at]["offset"] = ranges[at][0]
            except RowFailure as failure:
                failures[at] = blocks.describe(failure)
        if self.storage:
            if IMAGE in block.column_names:
                block = block.drop_columns([IMAGE])
            read = self._read(
                self.storage, ticket, {at: _span(rows[at], *ranges[at]) for at in ranges}
            )
            block = block.append_column(IMAGE, read[IMAGE])
            later = read[blocks.FAILURE].to_pylist()
            failures = [first or second for first, second in zip(failures, later, strict=True)]
        seconds = (time.perf_counter() - started) / max(len(ticket), 1)
        columns = {VIDEO if name == IMAGE else name: block[name] for name in block.column_names}
        columns[blocks.NOTES + VIDEO] = pa.array(notes, NOTES)
        columns[blocks.FAILURE] = blocks.failure_column(failures)
        return pa.table(columns | {blocks.SECONDS: np.full(len(ticket), seconds)})

    def _range(self, row: Mapping[str, Any], notes: Mapping[str, Any]) -> tuple[int, int]:
        """Returns the start and the end of the bytes to read of a video."""
        index = VideoIndex.parse(notes["index"])
        canvas = canvas_of(index, notes)
        assert canvas.timeline
        is_cached = self.storage and self.storage.cache and index.size <= _CACHED_WHOLE_BYTES
        if is_cached or self.reads_whole_files or not self.storage:
            return 0, index.size
        if self.draw and isinstance(first := next(self.draw(row[blocks.KEY], canvas)), PickFrames):
            return byte_range(index, first.numbers)
        frames = canvas.timeline.frames
        return byte_range(index, [frames[0], frames[-1]]) if notes["segment"] else (0, index.size)

    def _read(self, storage: Storage, ticket: pa.Table, spans: Mapping[int, Span]) -> pa.Table:
        ahead = storage.ahead(spans.values())

        def read(at: int) -> dict[str, Any]:
            if at not in spans:
                raise BadSample("it has failed before")
            file, offset, length = spans[at]
            check_length(length)
            memory.will_read(length)
            return {IMAGE: ahead.load(file, lambda fetch: fetch(offset, length))}

        return read_rows(ticket, read, {IMAGE: pa.large_binary()}, ahead)


def _notes_of(row: Mapping[str, Any]) -> dict[str, Any]:
    index, segment = row[_INDEXED]["packets"], row.get(_SEGMENT)
    return {"index": index, "offset": 0, "segment": segment, CLIP: row.get(CLIP, 0)}


def _span(row: Mapping[str, Any], start: int, end: int) -> Span:
    path, size, stamp, offset, _ = row[_PLACE].values()
    return Span(File(os.fsdecode(path), size, stamp), offset + start, end - start)
