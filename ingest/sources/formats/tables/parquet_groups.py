"""Reads a row group of a Parquet file in bounded memory, however often its values repeat."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from actors.blocks.failures import BadSample
from ingest.sources.readers import size_limits

# pyarrow cannot put over 2 GB of a nested column into one batch.
_BATCH_BYTES = 64 << 20
_MOST_BATCH_BYTES = 128 << 20
_FREE_BYTES = 1 << 18
_BATCH_COST = 256


def columns_in(group: pq.RowGroupMetaData, names: Sequence[str]) -> dict[int, Any]:
    """Returns the stored columns that make up these, by their numbers."""
    leads = tuple(f"{name}." for name in names)
    stored = enumerate(map(group.column, range(group.num_columns)))
    return {n: column for n, column in stored if f"{column.path_in_schema}.".startswith(leads)}


def read_group(
    open_file: Callable[..., pq.ParquetFile], number: int, names: Sequence[str]
) -> list[pa.RecordBatch]:
    """Reads a row group. Where rows share large values, text and bytes come as dictionaries."""
    file = open_file()
    group = file.metadata.row_group(number)
    used, rows = columns_in(group, names), group.num_rows
    size = sum(column.total_uncompressed_size for column in used.values())
    fixed = sum(
        column.num_values * file.schema.column(n).length
        for n, column in used.items()
        if column.physical_type == "FIXED_LEN_BYTE_ARRAY"
    )
    size_limits.check_bytes(size + fixed, sum(c.total_compressed_size for c in used.values()))
    texts = {n: column for n, column in used.items() if column.physical_type == "BYTE_ARRAY"}
    step = min(1024, rows * _BATCH_BYTES // max(1, size))
    step = max(1, min(step, _MOST_BATCH_BYTES // max(1, sum(map(_longest, texts.values())))))
    in_lists = sum((column.num_values - rows) * _longest(column) for column in texts.values())
    has_deltas = any(e.startswith("DELTA") for c in texts.values() for e in c.encodings)
    is_slow = rows // step > 256 + (size >> 14)
    if (in_lists <= _MOST_BATCH_BYTES and not is_slow) or (has_deltas and in_lists <= 1 << 30):
        batches = []
        left = _FREE_BYTES + 2 * size + fixed + 32 * sum(c.num_values for c in used.values())
        if has_deltas:  # those cannot be read as a dictionary
            left += _MOST_BATCH_BYTES
        for batch in file.iter_batches(step, [number], names, use_threads=False):
            if (left := left - batch.nbytes - _BATCH_COST) < 0:
                break
            batches.append(batch)
        else:
            return batches
        del batches
    if not has_deltas:
        with suppress(pa.ArrowNotImplementedError, pa.ArrowCapacityError):
            table = open_file(read_dictionary=[*texts]).read_row_group(number, names, False)
            return [*table.to_batches()]
    raise BadSample(
        f"the values in row group {number} may swell past the limit of twice their stated size. "
        "Write it again with smaller row groups, or in plain encoding"
    )


def _longest(column: Any) -> int:
    """Bounds the length of a shared value by the unpacked size of the dictionary's page."""
    if "DELTA_BYTE_ARRAY" in column.encodings:
        return int(column.total_uncompressed_size)
    if not any(encoding.endswith("DICTIONARY") for encoding in column.encodings):
        return 0
    gain = max(0, column.total_uncompressed_size - column.total_compressed_size)
    page = column.data_page_offset - (column.dictionary_page_offset or 0)
    return int(min(column.total_uncompressed_size, page + gain))
