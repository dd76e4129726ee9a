"""The source and the recipe with which a `Loader` runs a dataset as it is written."""

import copy
import pickle
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from actors import blocks, kinds
from actors.schema import IMAGE, Schema, decoded_block
from actors.worker import Worker
from ingest.batches.assembly import RawBatch, Rows
from ingest.dataloader import packing
from ingest.dataloader.calling import ENTRY, Caller, UsersCode
from ingest.dataloader.sampling import SamplerOrder, Sampling
from ingest.recipes import Recipe
from ingest.recipes.bound import BoundRecipe
from ingest.sources import known_datasets
from ingest.sources.catalog import Catalog, Load, Reader, load_now
from ingest.sources.shipping import Shipment

_SCHEMA = Schema({IMAGE: kinds.Vector()})


class Calls(Catalog):
    def __init__(
        self, code: UsersCode, sampling: Sampling, order: SamplerOrder | None, in_process: bool
    ) -> None:
        self.code, self._sampling, self.schema = code, sampling, _SCHEMA
        self.shipment = Shipment(code)
        self._example: Any = None
        self._lookup = order if order and not order.gives_indices else None
        self._length = order.samples if order else len(code.dataset)
        self._made: list[Any] | None = [] if in_process else None

    def __len__(self) -> int:
        return self._length

    def name(self, i: int) -> str:
        dataset = self.code.dataset
        if self._lookup:
            return f"{type(dataset).__name__}[{self._lookup.entry(i)!r:.80}]"
        inner, ids = known_datasets.without_subsets(dataset)
        listed = getattr(inner, "samples", None)
        has_files = hasattr(inner, "class_to_idx") and isinstance(listed, list)
        file = f" ({listed[i if ids is None else ids[i]][0]})" if has_files and listed else ""
        return f"{type(dataset).__name__}[{i}]{file}"

    def locate(self, ids: np.ndarray, load: Load = load_now) -> pa.Table:
        if self._lookup:
            return pa.table({ENTRY: [pickle.dumps(self._lookup.entry(i)) for i in ids.tolist()]})
        return pa.table({"__item": ids})

    def reader(self) -> Reader:
        size, gives_batches = self._sampling.batch_size, self._sampling.gives_batches
        return Caller(self.shipment, size, self._length, gives_batches, self._made)

    def identify(self) -> Iterable[bytes | memoryview]:
        dataset = self.code.dataset
        return [f"{type(dataset).__name__} {len(dataset)}".encode()]

    def version(self) -> str:
        return self.shipment.packed.digest

    def finish(self, raw: RawBatch) -> Any:
        if self._made is None:
            return packing.read(raw.fields[IMAGE][0])
        if not raw.keys.size:
            return self._made.pop()
        # The example, which is made once and stands in again and again.
        self._example = self._made.pop() if self._made else self._example
        return copy.deepcopy(self._example)


class AsWritten(Recipe):
    def bind(self, schema: Schema, classes: int = 0, max_boxes: int | None = None) -> BoundRecipe:
        return _Bound(schema, kinds.Settings(self.train), (), ())


@dataclass(frozen=True)
class _Bound(BoundRecipe):
    def worker(self, backend: str = "cpu", device: str = "cpu", optional: bool = False) -> Worker:
        return _Done(self.schema, self.draw, self.settings)

    def assemble(
        self, rows: Rows, size: int, name_of: Callable[[int], str], example: Callable[[], RawBatch]
    ) -> RawBatch:
        block, span = rows
        column = block.columns[IMAGE]
        assert isinstance(column, blocks.ArrayReader)
        held = next((row for row in span if column.layouts[row][0]), None)
        if held is None:  # torch's batches cannot mark a filler, so a sample is repeated
            return example()
        index = block.ids[rows.good()] if rows.good() else block.ids[:0]
        return RawBatch({IMAGE: column.take(range(held, held + 1))}, _SCHEMA, index, block.keys[:0])


class _Done(Worker):
    def __call__(self, block: pa.Table) -> pa.Table:
        return decoded_block({name: block[name] for name in block.column_names}, _SCHEMA)
