"""WebDataset shards as timm publishes them, with an `_info.json` that lists those of each split."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ingest.errors import SourceError
from ingest.sources.catalog import Catalog
from ingest.sources.discovery.location import Location
from ingest.sources.discovery.readings import Evidence, Format, Reading
from ingest.sources.discovery.shard_lists import within_dataset
from ingest.sources.formats.webdataset.webdataset import open_tars
from ingest.sources.split_names import choose_split
from ingest.storage.documents import described_by, read_json


def _recognise(location: Location) -> Iterator[Reading]:
    for name in {"_info.json", "info.json"} & {*location.files}:
        splits = {}
        with suppress(SourceError, LookupError, TypeError, AttributeError):  # someone else's file
            found = read_json(location.storage, location.join(name))["splits"]
            splits = {split: own for split, own in found.items() if own["filenames"]}
        if splits:
            opener = partial(_open, location, name, splits)
            reason = f"its {name} lists the shards"
            yield Reading("webdataset", Evidence.DESCRIPTION, reason, opener, splits.keys)


FORMAT = Format(("webdataset",), _recognise)


def _open(location: Location, name: str, splits: dict[str, Any]) -> Catalog:
    request = location.request
    where = location.storage.uri(location.join(name))
    if request.split is None:
        # Often only some splits were downloaded.
        present = {s: own for s, own in splits.items() if own["filenames"][0] in location.files}
        splits = present or splits
    split = splits[choose_split(request.split, splits, where)]
    with described_by(where, "timm's list of shards"):
        names = [*map(within_dataset, split["filenames"])]
        count = int(split.get("num_samples") or sum(split.get("shard_lengths", ())))
        if split.get("alt_label") and request.label is None:
            request = replace(request, label=(f"json.{split['alt_label']}",))
    catalog = open_tars(request, location.storage.files(map(location.join, names)))
    if count and len(catalog) != count and not split.get("alt_label"):
        raise SourceError(
            f"{where} counts {count:,} samples, but the shards hold {len(catalog):,}. "
            "To take them as they are, open them by a pattern"
        )
    return catalog
