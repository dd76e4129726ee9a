"""Marks the fields of a source that hold places in the image, but cannot follow it."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from actors import blocks
from actors.kinds import Image, Media
from actors.kinds.schema import IMAGE, LABEL
from ingest.errors import IngestError
from ingest.sources.catalog import Catalog
from ingest.sources.labels.geometry import is_geometry, is_x_of_a_point, with_unmovable
from ingest.sources.readers.items import TEXT
from ingest.sources.source import Source


def mark_unmovable(catalog: Catalog, label_names: Sequence[str]) -> None:
    """Notes in the schema which of the fields that no transform changes are geometry.

    `label_names` are the columns that the user chose for the label.
    """
    schema = catalog.schema
    if not isinstance(schema.lead, Image) or not len(catalog):
        return
    block, sample = catalog.read([]), dict[str, Any]()
    types = {
        name: block[name].type
        for name, kind in schema.items()
        if name not in schema.followers and not isinstance(kind, Media)
    }
    # Only nested values need a look at a sample, which may cost the reading of a whole shard.
    if any(kind.num_fields and not pa.types.is_fixed_size_list(kind) for kind in types.values()):
        with suppress(IngestError):  # the loader will name a bad sample
            sample = Source(catalog)[0]
    sides, found = np.shape(sample[IMAGE])[:2] if sample else (), []
    for name, kind in types.items():
        value = sample.get(name, 0 if blocks.is_numeric(kind) else "" if kind == TEXT else None)
        names = [name, *label_names] if name == LABEL else [name]
        is_point = any(is_x_of_a_point(one, [*types, *label_names]) for one in names)
        if is_point or any(is_geometry(one, value, sides) for one in names):
            found.append(name)
    catalog.schema = with_unmovable(schema, found)
