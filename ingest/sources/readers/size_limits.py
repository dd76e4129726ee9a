"""How far a file may grow in memory. Each reader asks before it unpacks."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actors.blocks.failures import BadSample

_FREE_BYTES, _MOST_GAIN = 256 << 20, 100
_FREE_VALUES = 1 << 22


def check_bytes(unpacked: int, stored: int) -> None:
    if unpacked > _FREE_BYTES + _MOST_GAIN * stored:
        raise BadSample(
            f"{stored:,} of its bytes unpack to {unpacked:,} or more, over the limit of "
            f"{_MOST_GAIN} times as many and {_FREE_BYTES >> 20} MiB. Store it uncompressed"
        )


def check_values(count: int, stored: int) -> None:
    """Refuses too many values. Runs of equal ones take no room in a file, but some in memory."""
    if count > _FREE_VALUES + stored:
        raise BadSample(
            f"its {stored:,} bytes hold {count:,} values, over the limit of one for each byte "
            f"and {_FREE_VALUES:,}"
        )


def plain_bytes(column: pa.Array) -> int:
    """Estimates the bytes that a column takes once no two rows share a value."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        if pa.types.is_primitive(kind.value_type):
            return 8 * len(column)
        lengths = pc.binary_length(column.dictionary).take(column.indices)
        return int(pc.sum(lengths).as_py() or 0) + 8 * len(column)
    if kind in (pa.binary_view(), pa.string_view()) and len(column):
        views = np.frombuffer(column.buffers()[1], "<u4", 4 * len(column), 16 * column.offset)
        return int(views[::4].sum(dtype=np.int64))
    if pa.types.is_struct(kind):
        return sum(map(plain_bytes, column.flatten()))
    if pa.types.is_map(kind):
        return plain_bytes(column.cast(pa.list_(column.values.type)))
    if pa.types.is_run_end_encoded(kind):
        return len(column) * plain_bytes(column.values)
    if pa.types.is_list_view(kind) or pa.types.is_large_list_view(kind):
        return len(column) * plain_bytes(column.values)
    if hasattr(kind, "value_field"):
        return plain_bytes(column.flatten()) + 8 * len(column)
    return max(int(column.nbytes), len(column))
