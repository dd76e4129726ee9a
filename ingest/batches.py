"""From the rows of a decoded block to a batch, with fillers where rows are missing or bad."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from actors import blocks
from actors.failures import BadRecipe, BadSample
from ingest.errors import ConfigError, IngestError, SampleError, SourceError

FILLER_CLASS = -100


class Arrays(Protocol):
    """A column of arrays, on the host or on a device."""

    layouts: list[blocks.Layout]

    def take(self, rows: Sequence[int]) -> Any: ...


class Block:
    """A decoded block, opened for reading."""

    def __init__(self, table: pa.Table) -> None:
        failures = blocks.whole(table[blocks.FAILURE])
        failed = np.flatnonzero(failures.is_valid()).tolist()
        self.failures: dict[int, blocks.Failure] = {row: failures[row].as_py() for row in failed}
        self.ids = table["index"].to_numpy()
        self.size: int = table.nbytes
        self.seconds = float(table[blocks.SECONDS].to_numpy().sum())
        self.read_seconds = float(table[blocks.READ_SECONDS].to_numpy().sum())
        self.keys = table[blocks.KEY].to_numpy()
        self.columns: dict[str, Arrays | np.ndarray | list[Any]] = {
            name: blocks.values_of(blocks.whole(table[name]))
            for name in table.column_names
            if name != "index" and name not in blocks.BOOKKEEPING
        }

    def uniform_runs(self) -> Iterator[range]:
        """The good rows, in stretches that can be stacked."""
        arrays = [c for c in self.columns.values() if not isinstance(c, np.ndarray | list)]

        def layout(row: int) -> object:
            return None if row in self.failures else [array.layouts[row] for array in arrays]

        for shared, group in itertools.groupby(range(len(self.ids)), layout):
            rows = list(group)
            if shared is not None:
                yield range(rows[0], rows[-1] + 1)


class Rows(NamedTuple):
    block: Block
    span: range

    def good(self) -> Sequence[int]:
        failures = self.block.failures
        return [row for row in self.span if row not in failures] if failures else self.span


@dataclass
class RawBatch:
    """Before normalisation. `image` is B,H,W,C: a view of its block, or a device tensor."""

    image: Any
    fields: dict[str, Any]
    blank_from: int
    """Rows of `image` from here on must become zeros, after normalisation."""

    def host_image(self) -> np.ndarray:
        return self.image if isinstance(self.image, np.ndarray) else self.image.cpu().numpy()


def error_for(failure: blocks.Failure, name: str, remedy: str = "") -> IngestError:
    if failure["kind"] == BadSample.kind:
        return SampleError(name, failure["reason"], remedy)
    if failure["kind"] == BadRecipe.kind:
        return ConfigError(f"{name}: {failure['reason']}")
    return SourceError(
        f"cannot read {name}: {failure['reason']}. "
        "The data must stay in place, and be visible at the same path on every node"
    )


def assemble(rows: Rows, size: int, name_of: Callable[[int], str]) -> RawBatch:
    """A batch of `size` rows, from rows of which at least one is good."""
    block, span = rows
    good = rows.good()
    index = np.full(size, -1, np.int64)
    index[np.array(good, np.int64) - span.start] = block.ids[good]
    whole = len(good) == len(span)
    copies = span if whole else [good[0] if row in block.failures else row for row in span]
    padded = copies if size == len(span) else [*copies, *[good[0]] * (size - len(span))]
    image = _take(block, "image", padded, name_of)
    others = (name for name in block.columns if name != "image")
    fields = {name: _pad(_take(block, name, copies, name_of), size, name) for name in others}
    fields[blocks.KEY] = block.keys[padded]
    return RawBatch(image, {**fields, "index": index, "mask": index >= 0}, len(span))


def blank(example: RawBatch, size: int) -> RawBatch:
    """Nothing but filler rows, in the example's shapes."""
    fields = {name: _pad(values[:0], size, name) for name, values in example.fields.items()}
    fields["index"][:] = -1
    return RawBatch(_pad(example.host_image()[:0], size, "image"), fields, 0)


def _take(block: Block, name: str, rows: Sequence[int], name_of: Callable[[int], str]) -> Any:
    column = block.columns[name]
    if isinstance(column, np.ndarray):
        return column[rows]
    if isinstance(column, list):
        return [column[row] for row in rows]
    if name == blocks.LABEL_MAP:  # as large as the images, but 8-bit and 16-bit files may meet
        alike = len({column.layouts[row][1] for row in rows}) == 1
        return column.take(rows if alike else list(rows))
    _check_layouts(name, column, rows, lambda row: name_of(int(block.ids[row])))
    taken = column.take(rows)
    # Images are converted later, but other arrays reach the user as they are.
    return taken if name == "image" or name.startswith(blocks.VIEW) else np.array(taken)


def _check_layouts(
    field: str, column: Arrays, rows: Sequence[int], name_of: Callable[[int], str]
) -> None:
    def describe(row: int) -> str:
        shape, dtype = column.layouts[row]
        return f"{np.dtype(dtype)} {tuple(shape)} for {name_of(row)}"

    first = column.layouts[rows[0]]
    for row in rows:
        if column.layouts[row] != first:
            raise ConfigError(
                f"unequal shapes or types in one batch: {field!r} is {describe(rows[0])}, but "
                f"{describe(row)}. Let the recipe resize or crop to one size, or use batch_size=1"
            )


def _pad(values: Any, size: int, name: str) -> Any:
    missing = size - len(values)
    if not missing:
        return values
    if isinstance(values, list):
        return values + [""] * missing
    is_class_id = name == "label" and values.ndim == 1 and values.dtype.kind == "i"
    filler = np.full((missing, *values.shape[1:]), FILLER_CLASS if is_class_id else 0, values.dtype)
    return np.concatenate([values, filler])
