"""The table that img2dataset writes beside each tar."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actors import blocks
from ingest.errors import SourceError
from ingest.sources.formats.tables.table_files import ParquetFormat
from ingest.sources.labels.sizes import sizes_in
from ingest.sources.request import IndexCache
from ingest.storage import File, Storage

_COLUMNS = "key", "height", "width"


def stated_sizes(
    storage: Storage, cache: IndexCache, tars: Sequence[File], keys: pa.Array
) -> np.ndarray | None:
    """Returns the size of each key's image, or None if the tars have no such tables."""
    try:
        tables = storage.files(tar.path.removesuffix(".tar") + ".parquet" for tar in tars)
        listed = cache.index(storage, tables, _scan, "img2dataset", light=True)
    except SourceError:
        return None
    if len(listed["key"].unique()) < len(listed):
        return None
    rows = listed.take(pc.index_in(keys, blocks.whole(listed["key"]).cast(keys.type)))
    return sizes_in(rows["height"], rows["width"])


def _scan(storage: Storage, file: File) -> pa.Table:
    parquet = ParquetFormat()
    if not {*_COLUMNS} <= {*parquet.schema(storage, file).names}:
        raise SourceError(f"{storage.uri(file.path)} lists no sizes")
    table = parquet.scan(storage, file, _COLUMNS, _COLUMNS)[1]
    return table.set_column(0, "key", table["key"].cast(pa.large_string()))
