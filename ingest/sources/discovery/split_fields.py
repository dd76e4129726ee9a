"""Splits that are a field of each record, in MDS, TFRecord, ArrayRecord and WebDataset."""

from collections.abc import Callable
from dataclasses import replace

import pyarrow as pa

from ingest.sources.catalog import Catalog
from ingest.sources.discovery import split_columns
from ingest.sources.discovery.shard_lists import split_of
from ingest.sources.request import Request
from ingest.sources.scan import class_ids
from ingest.sources.wrappers.selection import Selection

Open = Callable[[Request], Catalog]
"""Opens all records of some shards."""


def open_split(request: Request, where: str, open_records: Open) -> Catalog:
    """Returns the records of the split that was asked for."""
    whole = open_records(replace(request, split=None))
    splits = splits_of_records(request, where, open_records, whole)
    rows, ignored = split_columns.chosen_rows(request, splits, where, whole.name)
    whole.ignored = {**whole.ignored, **ignored}
    return whole if rows is None else Selection(whole, rows)


def splits_of_records(
    request: Request, where: str, open_records: Open, whole: Catalog | None = None
) -> list[str]:
    """Returns each record's split, or nothing if they have none or `where` names their split.

    It takes a pass over the records, so only fields with a telling name are read.
    """
    if split_of(where):
        return []
    request = replace(request, split=None)
    if whole is None:
        whole = open_records(request)
    fields = {name.rpartition(".")[2]: name for name in whole.field_names}
    for name in split_columns.columns_among(fields, likely=False):
        if fields[name] not in (request.label or ()):
            as_label = replace(request, label=(fields[name],), columns=(), classes=None, tags=None)
            records = open_records(as_label)
            if (ids := class_ids(records)) is not None and len(ids) == len(whole):
                return split_columns.splits_in(name, pa.array(ids, mask=ids < 0), records.classes)
    return []
