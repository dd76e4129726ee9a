"""Reads the other samples of a mosaic along with each sample."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from actors import blocks
from actors.operations import Draw
from ingest.sources.catalog import Catalog, Load, Reader, load_now
from ingest.sources.wrappers.selection import Selection

Choose = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""From keys to which of them have partners, and for those a random integer for each partner."""


def with_partners(
    catalog: Catalog, choose: Choose | None, source: Catalog | None = None
) -> Catalog:
    """`source` is the catalog as it was opened, if this one keeps its samples in memory."""
    return _Partnered(catalog, choose, source or catalog) if choose else catalog


def read_partners(
    catalog: Catalog, i: int, choose: Choose, encoded: pa.Table, keys: np.ndarray
) -> pa.Table:
    """Adds them to the block of sample `i`, here and now."""
    partnered = with_partners(catalog, choose)
    read = partnered.reader()(partnered.locate_for(np.array([i]), keys))
    return encoded.append_column(blocks.PARTNERS, read[blocks.PARTNERS])


class _Partnered(Selection):
    def __init__(self, parent: Catalog, choose: Choose, source: Catalog) -> None:
        super().__init__(parent, np.arange(len(parent)))
        self._choose, self._source = choose, source
        self.order, self.chunk_bytes = parent.order, parent.chunk_bytes

    @property
    def is_staged(self) -> bool:
        return self._parent.is_staged

    def locate_for(self, ids: np.ndarray, keys: np.ndarray, load: Load = load_now) -> pa.Table:
        has_partners, numbers = self._choose(keys)
        partners = self._among_neighbours(ids[has_partners], numbers).ravel()
        theirs = self.locate(partners, load).append_column("index", [partners])
        offsets = np.append(0, has_partners.cumsum()) * numbers.shape[1]
        return self.locate(ids, load).append_column(blocks.PARTNERS, _nested(offsets, theirs))

    def reader(self) -> Reader:
        return _PartnerReader(self._parent.reader())

    def reader_for(self, draw: Draw) -> Reader:
        return self.reader()

    def _among_neighbours(self, ids: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """From a sample's own chunk, if it has one: another would be read whole for one image."""
        if not self._source.chunks:
            return numbers % len(self)
        members, chunks = self._by_chunk
        own = self._source.chunk_of(ids)[:, None]
        start, stop = np.searchsorted(chunks, own), np.searchsorted(chunks, own, "right")
        return np.asarray(members[start + numbers % (stop - start)])

    @cached_property
    def _by_chunk(self) -> tuple[np.ndarray, np.ndarray]:
        chunks = self._source.chunk_of(np.arange(len(self)))
        return (members := np.argsort(chunks, kind="stable")), chunks[members]


def _nested(offsets: np.ndarray, rows: pa.Table) -> pa.Array:
    columns = [*map(blocks.whole, rows.columns)]
    return pa.LargeListArray.from_arrays(
        offsets, pa.StructArray.from_arrays(columns, rows.column_names)
    )


@dataclass(frozen=True)
class _PartnerReader:
    read: Reader

    def __call__(self, ticket: pa.Table) -> pa.Table:
        if blocks.PARTNERS not in ticket.column_names:
            return self.read(ticket)
        offsets, theirs = blocks.partners_of(ticket)
        own = self.read(ticket.drop_columns(blocks.PARTNERS))
        return own.append_column(blocks.PARTNERS, _nested(offsets, self.read(theirs)))
