"""One dataset, opened once for each of its columns of images, as one catalog."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actors import blocks, kinds
from actors.kinds.schema import IMAGE, Schema
from actors.operations import Draw
from ingest.errors import ConfigError, SourceError
from ingest.sources.catalog import Catalog, Chunk, Load, Reader, load_now
from ingest.sources.wrappers.selection import Selection


class Joined(Selection):
    def __init__(self, first: Catalog, further: Mapping[str, Catalog]) -> None:
        super().__init__(first, np.arange(len(first)))
        self._further = dict(further)
        self._parts = [first, *further.values()]
        for name, part in further.items():
            if name in first.schema or name in ("index", "mask"):
                raise ConfigError(f"batches use the name {name!r}; in image=, it must come first")
            if len(part) != len(first) or len(part.chunks) != len(first.chunks):
                raise SourceError(f"{len(part)} samples have {name!r}, of {len(first)}")
        together = zip(*(part.chunks for part in self._parts), strict=True)
        self.chunks = [Chunk(sum(c.size for c in t), partial(_load_all, t)) for t in together]

    @cached_property
    def schema(self) -> Schema:
        return Schema({**self._parent.schema, **dict.fromkeys(self._further, kinds.Image())})

    def locate(self, ids: np.ndarray, load: Load = load_now) -> pa.Table:
        loaded: dict[int, Any] = {}

        def load_own(part: int, chunk: Chunk) -> Any:
            number = self._numbers[chunk]
            if number not in loaded:
                loaded[number] = load(self.chunks[number])
            return loaded[number][part]

        ticket, *more = (p.locate(ids, partial(load_own, n)) for n, p in enumerate(self._parts))
        for name, own in zip(self._further, more, strict=True):
            ticket = ticket.append_column(f"__of {name}", own.to_struct_array())
        return ticket

    def reader(self) -> Reader:
        further = {name: part.reader() for name, part in self._further.items()}
        return _JoinedReader(self._parent.reader(), further)

    def reader_for(self, draw: Draw) -> Reader:
        return self.reader()

    @cached_property
    def _numbers(self) -> dict[Chunk, int]:
        return {chunk: at for part in self._parts for at, chunk in enumerate(part.chunks)}


def _load_all(chunks: Sequence[Chunk]) -> list[Any]:
    return [chunk.load() for chunk in chunks]


@dataclass(frozen=True)
class _JoinedReader:
    first: Reader
    further: Mapping[str, Reader]

    def __call__(self, ticket: pa.Table) -> pa.Table:
        block = self.first(ticket.drop_columns([f"__of {name}" for name in self.further]))
        for name, read in self.further.items():
            own = pa.RecordBatch.from_struct_array(blocks.whole(ticket[f"__of {name}"]))
            other = read(pa.table(own))
            failures = pc.coalesce(block[blocks.FAILURE], other[blocks.FAILURE])
            block = block.drop_columns(blocks.FAILURE).append_column(blocks.FAILURE, failures)
            block = block.append_column(name, other[IMAGE])
        return block
