"""A ticket tells a worker which samples to make: where they lie, and their augmentation keys."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from actors import blocks
from ingest.pipeline import partners
from ingest.pipeline.bound import ChoosePartners
from ingest.sources.catalog import Catalog, Load, Reader, load_now

_IS_CHECKED = "__is_checked"
_REQUIRED_ROWS = b"required_rows"


@dataclass(frozen=True)
class TicketWriter:
    """Writes tickets.

    It stays with the listing, so that a worker's memory does not depend on the dataset.
    """

    catalog: Catalog
    choose_partners: ChoosePartners | None = None

    def __call__(self, ids: np.ndarray, keys: np.ndarray, load: Load = load_now) -> pa.Table:
        ticket = self.catalog.locate(ids, load)
        if self.choose_partners:
            column = partners.locate(self.catalog, self.choose_partners, ids, keys, load)
            ticket = ticket.append_column(blocks.PARTNERS, column)
        return ticket.append_column("index", [ids]).append_column(blocks.KEY, [keys])


def in_buckets(buckets: Sequence[int | None], rows: Sequence[int], ticket: pa.Table) -> pa.Table:
    """Names the bucket of each step, which has so many rows. Without buckets, it does nothing."""
    if None in buckets:
        return ticket
    return ticket.append_column(blocks.BUCKET, [np.repeat(np.array(buckets, np.uint8), rows)])


@dataclass(frozen=True)
class BucketReader:
    """Carries each row's bucket from the ticket into the encoded block."""

    reader: Reader

    def __call__(self, ticket: pa.Table) -> pa.Table:
        if blocks.BUCKET not in ticket.column_names:
            return self.reader(ticket)
        encoded = self.reader(ticket.drop_columns(blocks.BUCKET))
        return encoded.append_column(blocks.BUCKET, ticket[blocks.BUCKET])


def requiring(rows: int, ticket: pa.Table) -> pa.Table:
    """Lets the worker postpone the rows after the first `rows`, if the block grows too large."""
    return ticket.replace_schema_metadata({_REQUIRED_ROWS: str(rows)})


def required_rows(ticket: pa.Table) -> float:
    return float((ticket.schema.metadata or {}).get(_REQUIRED_ROWS, "inf"))


class CheckedSamples:
    """The samples that a batch back end has delivered, whose JPEGs need no second check.

    A bad sample never joins them, so it is found again in each epoch.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._bits: np.ndarray | None = None

    def add(self, ids: np.ndarray) -> None:
        if self._bits is None:
            self._bits = np.zeros(self._count // 8 + 1, np.uint8)
        np.bitwise_or.at(self._bits, ids // 8, (1 << ids % 8).astype(np.uint8))

    def marked_in(self, ticket: pa.Table) -> pa.Table:
        if self._bits is None:
            return ticket
        ids = ticket["index"].to_numpy()
        return ticket.append_column(_IS_CHECKED, [self._bits[ids // 8] >> ids % 8 & 1])


def checked_rows(ticket: pa.Table) -> set[int]:
    marks = ticket[_IS_CHECKED] if _IS_CHECKED in ticket.column_names else []
    return {*np.flatnonzero(marks).tolist()}
