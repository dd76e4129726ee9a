"""What `check` learns of a video by decoding all its frames. A long one is read in stretches."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from actors import blocks
from actors.codecs.video import Clip
from actors.kinds import Settings, Video
from actors.kinds.video import VIDEO, frames_of
from actors.operations import Canvas, Draw, Operation, PickFrames
from actors.operations.timeline import MICROSECONDS
from ingest.errors import error_for
from ingest.sources.catalog import Catalog, Load, Reader, load_now
from ingest.sources.wrappers.selection import Selection

_STRETCH = 1024


def _stretch(start: int, key: int, canvas: Canvas) -> Iterator[Operation]:
    assert canvas.timeline
    yield PickFrames([*canvas.timeline.frames[start : start + _STRETCH]])


class Stretches(Selection):
    """The same videos, of which only the first stretch is read."""

    def __init__(self, videos: Catalog) -> None:
        super().__init__(videos, np.arange(len(videos)))

    def locate(self, ids: np.ndarray, load: Load = load_now) -> pa.Table:
        return self._parent.locate(ids, load).append_column(blocks.KEY, [ids])

    def reader(self) -> Reader:
        return self._parent.reader_for(partial(_stretch, 0))

    def again(self, row: pa.Table, draw: Draw, key: int = 0) -> pa.Table:
        """Returns the row with the bytes that this draw needs, and without a key."""
        cell = blocks.cells_of(row, VIDEO)(0)
        ids = row["index"].to_numpy()
        content, _ = Video().open(cell, Settings())
        if not isinstance(content, Clip) or len(content.data) == content.video.size:
            return row.drop_columns(blocks.KEY)
        ticket = self._parent.locate(ids).append_column("index", [ids])
        keys = pa.array([key], pa.uint64())
        row = self._parent.reader_for(draw)(ticket.append_column(blocks.KEY, keys))
        if failure := row[blocks.FAILURE][0].as_py():
            raise error_for(failure, self.name(int(ids[0])))
        return row.drop_columns(blocks.KEY)

    def describe(self, row: pa.Table) -> dict[str, Any]:
        """Returns the findings on the video of a block's one row. It raises `BadSample`."""
        content, canvas = Video().open(blocks.cells_of(row, VIDEO)(0), Settings())
        assert canvas.timeline and canvas.timeline.times and isinstance(content, Clip)
        frames, times = canvas.timeline.frames, canvas.timeline.times
        digest = xxhash.xxh3_128(str(canvas.sides).encode())
        stream = content.video.stream
        for start in range(0, len(frames), _STRETCH):
            part = self.again(row, partial(_stretch, start)) if start else row
            content, _ = Video().open(blocks.cells_of(part, VIDEO)(0), Settings())
            for frame in frames_of(content, frames[start : start + _STRETCH]):
                digest.update(np.ascontiguousarray(frame).data)
        seconds = (times[frames[-1]] - times[frames[0]]) / MICROSECONDS
        return {
            "format": stream.format,
            "mode": f"{(len(frames) - 1) / seconds:.0f} fps" if seconds else "one frame",
            "size": "x".join(map(str, canvas.sides[::-1])),
            "digest": digest.digest(),
        }
