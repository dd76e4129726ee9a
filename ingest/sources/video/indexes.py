"""Indexes all videos of a catalog: once, in parallel, and kept in the index cache."""

import io
from collections.abc import Callable
from functools import lru_cache, partial, reduce

import numpy as np
import pyarrow as pa
from crc32c import crc32c

from actors import blocks
from actors.blocks.failures import BadSample
from actors.codecs.video import VideoIndex, make_index
from actors.codecs.video.index import VERSION
from actors.kinds.schema import IMAGE
from ingest.sources.catalog import Catalog, MediaSpans
from ingest.sources.request import version_of
from ingest.sources.scan import survey
from ingest.storage import RangeFile, Span, Storage, reading
from ingest.storage.cache import key_of
from ingest.storage.spans import PART_BYTES

_QUESTION, _TITLE = f"video index {VERSION}", "indexing videos"
_MANY_VIDEOS, _MANY_BYTES = 256, 1 << 30
_BUFFER_BYTES = 1 << 16
_ROW = pa.schema(
    {
        "packets": pa.large_binary(),
        "height": pa.int32(),
        "width": pa.int32(),
        blocks.FAILURE: blocks.failure_column([]).type,
    }
)
"""A video's serialised index and its upright sides, or else why it is bad."""


def of_spans(catalog: Catalog, media: MediaSpans) -> tuple[pa.Table, np.ndarray]:
    """Returns a row for each distinct video, and each sample's row. Videos are read in parts."""
    numbers: dict[Span, int] = {}
    rows = np.array([numbers.setdefault(span, len(numbers)) for span in media.spans], np.int64)
    storage = media.storage
    spans = [*numbers]
    cache = catalog.setup.index_cache

    def make() -> pa.Table:
        sums = (
            {} if media.checksums is None else dict(zip(media.spans, media.checksums, strict=True))
        )
        is_large = len(spans) > _MANY_VIDEOS or sum(span.length for span in spans) > _MANY_BYTES
        tables = cache.parallel_map(
            partial(_of_span, storage),
            [(span, sums.get(span)) for span in spans],
            title=_TITLE,
            large=is_large,
            name=lambda item: storage.uri(item[0].file.path),
            killed=lambda _, failure: _failed(failure),
        )
        return pa.concat_tables([_ROW.empty_table(), *tables]).combine_chunks()

    files, places = [span.file for span in spans], [span[1:] for span in spans]
    return cache.remembered(key_of(_QUESTION, version_of(storage, files), places), make), rows


def of_whole_files(catalog: Catalog) -> tuple[pa.Table, np.ndarray]:
    """Works like `of_spans`, for a catalog that can only give each video's bytes whole."""
    table = survey(catalog, _TITLE, _QUESTION, _of_block) if len(catalog) else _ROW.empty_table()
    return table.combine_chunks(), np.arange(len(catalog))


def _of_block(block: pa.Table) -> pa.Table:
    files = (cell.as_py() or b"" for cell in block[IMAGE])
    return pa.concat_tables(
        _failed(failure) if failure else _row(partial(make_index, io.BytesIO(data), len(data)))
        for data, failure in zip(files, block[blocks.FAILURE].to_pylist(), strict=True)
    )


def _of_span(storage: Storage, item: tuple[Span, int | None]) -> pa.Table:
    span, checksum = item
    size = _BUFFER_BYTES if storage.is_local else PART_BYTES

    @lru_cache(3)
    def part(start: int) -> memoryview:
        return storage.fetch(span.file, span.offset + start, min(size, span.length - start))

    def fetch(offset: int, length: int) -> memoryview:
        starts = range(offset - offset % size, offset + length, size)
        pieces = (part(at)[max(0, offset - at) : offset + length - at] for at in starts)
        return memoryview(b"".join(pieces))

    def make() -> VideoIndex:
        parts = map(part, range(0, span.length, size))
        # A clip's range cannot be checked, so the whole video is checked here.
        if checksum is not None and reduce(lambda s, data: crc32c(data, s), parts, 0) != checksum:
            raise BadSample("it does not match its checksum")
        file = io.BufferedReader(RangeFile(fetch, span.length), _BUFFER_BYTES)
        return make_index(file, span.length)

    with reading(storage.uri(span.file.path)):
        return _row(make)


def _row(make: Callable[[], VideoIndex]) -> pa.Table:
    try:
        index = make()
    except BadSample as failure:
        return _failed(blocks.describe(failure))
    return pa.table([[value] for value in (index.serialised(), *index.sides, None)], schema=_ROW)


def _failed(failure: blocks.Failure) -> pa.Table:
    return pa.table([[b""], [0], [0], [failure]], schema=_ROW)
