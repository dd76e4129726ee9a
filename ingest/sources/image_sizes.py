"""Every sample's upright height and width, without decoding any."""

from contextlib import suppress
from functools import partial

import numpy as np
import pyarrow as pa

from actors import blocks
from actors.blocks.failures import BadSample
from actors.kinds import Image, Settings
from actors.kinds.schema import Schema
from ingest.order.permutation import permute
from ingest.sources.catalog import Catalog
from ingest.sources.scan import survey
from ingest.sources.wrappers.mix import Mix
from ingest.sources.wrappers.selection import Selection

_TRIED_SAMPLES, _TRIED_CHUNKS = 512, 4


def image_sizes(catalog: Catalog, settings: Settings) -> np.ndarray:
    """Returns a row of height and width for each sample, with zeros for a bad one."""
    if isinstance(catalog, Mix):
        return np.concatenate([image_sizes(part, settings) for part in catalog._parts])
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
    schema, opening = catalog.schema, Settings(exif=settings.exif, as_stored=settings.as_stored)
    question = f"sizes 1 {schema.lead_name} {opening.exif} {opening.as_stored}"
    found = survey(catalog, "reading sizes", question, partial(_sizes_in, schema, opening))
    return np.column_stack([found["height"], found["width"]])


def _sizes_in(schema: Schema, settings: Settings, block: pa.Table) -> pa.Table:
    cell, sizes = blocks.cells_of(block, schema.lead_name), np.zeros((2, len(block)), np.int32)
    for row in np.flatnonzero(block[blocks.FAILURE].is_null()).tolist():
        with suppress(BadSample):  # it is reported at its own step
            sizes[:, row] = schema.lead.open(cell(row), settings)[1].sides[-2:]
    return pa.table({"height": sizes[0], "width": sizes[1]})
