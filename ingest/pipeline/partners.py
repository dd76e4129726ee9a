"""Locates and reads the other samples of a mosaic, along with each sample."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from actors import blocks
from ingest.pipeline.bound import ChoosePartners
from ingest.sources.catalog import Catalog, Load, Reader


def locate(
    catalog: Catalog, choose: ChoosePartners, ids: np.ndarray, keys: np.ndarray, load: Load
) -> pa.Array:
    """Returns a ticket's column that locates each sample's partners."""
    has_partners, numbers = choose(keys)
    partners = catalog.neighbours(ids[has_partners], numbers).ravel()
    located = catalog.locate(partners, load).append_column("index", [partners])
    return _nested(np.append(0, has_partners.cumsum()) * numbers.shape[1], located)


def read(reader: Reader, ticket: pa.Table) -> pa.Array:
    """Returns an encoded block's column with the partners that the ticket locates."""
    offsets, located = blocks.partners_of(ticket)
    return _nested(offsets, reader(located))


@dataclass(frozen=True)
class PartnerReader:
    reader: Reader

    def __call__(self, ticket: pa.Table) -> pa.Table:
        own = self.reader(ticket.drop_columns(blocks.PARTNERS))
        return own.append_column(blocks.PARTNERS, read(self.reader, ticket))


def _nested(offsets: np.ndarray, rows: pa.Table) -> pa.Array:
    columns = [*map(blocks.whole, rows.columns)]
    return pa.LargeListArray.from_arrays(
        offsets, pa.StructArray.from_arrays(columns, rows.column_names)
    )
