"""Every sample's upright height and width, without decoding any."""

from contextlib import suppress
from functools import partial

import numpy as np
import pyarrow as pa

from actors import blocks
from actors.blocks.failures import BadSample
from actors.codecs.jpeg import read_jpeg_header
from actors.kinds import Image, Settings
from actors.kinds.schema import Schema
from ingest.errors import SourceError
from ingest.order.permutation import permute
from ingest.sources.catalog import Catalog
from ingest.sources.scan import survey
from ingest.sources.wrappers.mix import Mix
from ingest.sources.wrappers.selection import Selection
from ingest.storage import Span, reading
from ingest.storage.cache import key_of

_TRIED_SAMPLES, _TRIED_CHUNKS = 512, 4
_HEAD_BYTES = 80 << 10  # enough for the largest EXIF segment
_PROBED_FILES, _FILES_AT_ONCE, _MANY_FILES = 16, 1024, 1 << 16
_TITLE = "reading sizes"


def image_sizes(catalog: Catalog, settings: Settings) -> np.ndarray:
    """Returns a row of height and width for each sample, with zeros for a bad one."""
    if isinstance(catalog, Mix):
        return np.concatenate([image_sizes(part, settings) for part in catalog.parts])
    listed = catalog.listed_sizes()
    if listed is not None and not isinstance(catalog.schema.lead, Image):
        return listed
    if listed is not None and len(catalog) > _TRIED_SAMPLES and (listed > 0).all():
        tried = _some_of(catalog)
        if _agree(listed[tried], _from_headers(Selection(catalog, tried), settings)):
            return listed
    return _from_headers(catalog, settings)


def _some_of(catalog: Catalog) -> np.ndarray:
    """Returns the same scattered samples on every rank. They lie in few chunks."""
    ids = np.arange(len(catalog))
    if catalog.chunks:
        chunks = catalog.chunk_of(ids)
        spread = chunks[np.linspace(0, len(ids) - 1, _TRIED_CHUNKS).astype(int)]
        ids = ids[np.isin(chunks, spread)]
    return np.sort(ids[permute(np.arange(min(len(ids), _TRIED_SAMPLES)), len(ids), 0)])


def _agree(listed: np.ndarray, found: np.ndarray) -> bool:
    """Whether the shapes are the same to a pixel, as they are after a resize by one factor.

    A column may describe an image before it was cropped, padded or turned upright.
    """
    listed, found = (sizes[found[:, 0] > 0].astype(np.int64) for sizes in (listed, found))
    skew = np.abs(listed[:, 0] * found[:, 1] - listed[:, 1] * found[:, 0])
    return len(found) > 0 and bool((skew < listed.max(axis=1)).all())


def _from_headers(catalog: Catalog, settings: Settings) -> np.ndarray:
    schema = catalog.schema
    opening = Settings(exif=settings.exif, as_stored=settings.as_stored)
    cache, ids = catalog.setup.index_cache, np.arange(len(catalog))

    def read() -> pa.Table:
        sizes = np.zeros((len(ids), 2), np.int32)
        heads = partial(_jpeg_sizes, catalog, opening)
        if _array(heads(ids[:_PROBED_FILES])).any():
            pieces = np.split(ids, range(_FILES_AT_ONCE, len(ids), _FILES_AT_ONCE))
            found = cache.parallel_map(heads, pieces, title=_TITLE, large=len(ids) > _MANY_FILES)
            sizes = _array(pa.concat_tables(found))
        if len(rest := np.flatnonzero(sizes[:, 0] == 0)):
            ask = partial(_sizes_in, schema, opening)
            sizes[rest] = _array(survey(Selection(catalog, rest), _TITLE, None, ask))
        return _table(sizes)

    question = "sizes 1", schema.lead_name, opening.exif, opening.as_stored, catalog.version()
    return _array(cache.remembered(key_of(*question), read))


def _jpeg_sizes(catalog: Catalog, settings: Settings, ids: np.ndarray) -> pa.Table:
    """Reads only the start of each file. Any that is no plain case of a JPEG gets zeros."""
    try:
        media = catalog.media_spans(ids)
    except SourceError:  # a missing file is reported where it is read whole
        media = None
    if media is None:
        return _table(np.zeros((len(ids), 2), np.int32))
    storage = media.storage

    def size(span: Span) -> tuple[int, int]:
        with reading(storage.uri(span.file.path)), suppress(BadSample):
            head = storage.fetch(span.file, span.offset, min(span.length, _HEAD_BYTES))
            if head[:3] == b"\xff\xd8\xff":
                jpeg = read_jpeg_header(b"".join([head, b"\xff\xd9"]), exif=settings.exif)
                return jpeg.height, jpeg.width
        return 0, 0

    return _table(np.array(storage.map(size, media.spans), np.int32).reshape(-1, 2))


def _sizes_in(schema: Schema, settings: Settings, block: pa.Table) -> pa.Table:
    cell = blocks.cells_of(block, schema.lead_name)
    sizes = np.zeros((len(block), 2), np.int32)
    for row in np.flatnonzero(block[blocks.FAILURE].is_null()).tolist():
        with suppress(BadSample):  # it is reported at its own step
            sizes[row] = schema.lead.open(cell(row), settings)[1].sides[-2:]
    return _table(sizes)


def _table(sizes: np.ndarray) -> pa.Table:
    return pa.table({"height": sizes[:, 0], "width": sizes[:, 1]})


def _array(sizes: pa.Table) -> np.ndarray:
    return np.column_stack([sizes["height"], sizes["width"]])
