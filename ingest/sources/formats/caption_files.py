"""The captions of images in folders: a text file beside each, or Hugging Face's metadata."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ingest.errors import IngestError, SourceError
from ingest.sources.catalog import Catalog
from ingest.sources.discovery.location import Location
from ingest.sources.discovery.shard_lists import visible
from ingest.sources.discovery.walk import Paths, ending_of, spread, stem_of, tree_of
from ingest.sources.formats.folders import unread
from ingest.sources.formats.manifest.samples import Manifest
from ingest.sources.labels import captions
from ingest.sources.labels.classes import Labels
from ingest.sources.readers.files import FileCatalog, file_table, join
from ingest.sources.wrappers.captioned import CaptionFiles, ListedCaptions, without_gaps

_ENDINGS = ".txt", ".caption"
_TABLES = "metadata.jsonl", "metadata.csv", "metadata.parquet"
_REPEATED = re.compile(r"\d+_.+")
"""kohya's trainers call a folder by its repeats and its subject, as in 10_dog."""
_MOST_LOOKED_AT = 32


def with_captions(searched: Sequence[Location], samples: Catalog) -> Catalog:
    """Adds any captions. `searched` leads from the location that the user gave to the folder."""
    scope = [searched[0], *(one for one in searched if one.is_split)][-1]
    if scope.request.caption is False:
        return samples
    return _from_table(scope, samples) or _from_files(scope, samples) or samples


def _from_table(scope: Location, samples: Catalog) -> Catalog | None:
    request, table = scope.request, None
    for path in filter(None, map(scope.file, _TABLES)):
        with suppress(IngestError):  # it is about something else
            found = Manifest(replace(request, split=None, label=()), path)
            table = found if found.has_captions and len(found.images) else table
    if table is None:
        return None
    paths = (request.storage.uri(join(table.root.path, path)) for path in Paths(table.images))
    rows: dict[str, list[str]] = {}
    for path, texts in zip(paths, table.captions.to_pylist(), strict=True):
        rows.setdefault(path, []).extend([texts] if isinstance(texts, str) else texts or ())
    column = pa.array([rows.get(samples.name(i), []) for i in range(len(samples))])
    has = captions.present(column)
    if not captions.are_read(request, table.where, has, _has_classes(samples)):
        return None
    whole = ListedCaptions(samples, captions.column_of(column))
    return without_gaps(request, table.where, whole, has)


def _from_files(scope: Location, samples: Catalog) -> Catalog | None:
    request = scope.request
    ignored = samples.ignored.get("not an image", 0)
    is_asked = isinstance(request.caption, str)
    endings = (f".{str(request.caption).lstrip('.').lower()}",) if is_asked else _ENDINGS
    is_deep = ignored > len(visible(scope.files))
    others = tree_of(request.storage, scope.path).others if is_deep else scope.files
    texts = [name for name in others if ending_of(name) in endings]
    if not texts or (not scope.images and not is_deep):
        return None
    lead = request.storage.uri(scope.join(""))
    names = [samples.name(i).removeprefix(lead) for i in range(len(samples))]
    found: dict[str, list[str]] = {}
    for ending in endings:
        paths = _paired(names, [name for name in texts if ending_of(name) == ending])
        if any(paths) and (request.caption or _are_prose(scope, [*filter(None, paths)])):
            found[ending] = paths
    if not found:
        return None
    has = np.array([*map(any, zip(*found.values(), strict=True))])
    if not captions.are_read(request, scope.where, has, _has_classes(samples)):
        return None
    if len(found) > 1:
        raise SourceError(
            f"{scope.where} has captions in .txt and in .caption files. Choose with caption='txt' "
            "or caption='caption', or pass caption=False"
        )
    (paths,) = found.values()
    stand_in = max(paths)  # for the samples that are left out
    listed = file_table(path or stand_in for path in paths)
    files = FileCatalog(request, scope.path, listed, Labels())
    whole = CaptionFiles(samples, files, request.encoding)
    rest = {**samples.ignored, "not an image": ignored - len({*paths} - {""})}
    whole.ignored = {reason: count for reason, count in rest.items() if count > 0}
    return without_gaps(request, scope.where, whole, has)


def _paired(images: list[str], texts: list[str]) -> list[str]:
    """Returns each image's text file, or "". One that no image claims fits in any letter case."""
    by_stem = {stem_of(name): name for name in texts}
    exact = [by_stem.get(name) or by_stem.get(stem_of(name), "") for name in images]
    spare = {stem_of(name).lower(): name for name in sorted({*texts} - {*exact})}
    return [
        text or spare.get(name.lower()) or spare.get(stem_of(name).lower(), "")
        for name, text in zip(images, exact, strict=True)
    ]


def _has_classes(samples: Catalog) -> bool:
    classes = samples.classes or ()
    return len(classes) > 1 and not all(map(_REPEATED.fullmatch, classes))


def _are_prose(scope: Location, names: list[str]) -> bool:
    """Whether some of the files hold words, and not boxes, a class id or nothing."""
    files = scope.storage.files(map(scope.join, spread(names, _MOST_LOOKED_AT)))
    heads = scope.storage.map(lambda file: unread.as_text(scope.head([file])), files)
    return any(head.strip() and not unread.describes_an_image(".txt", head) for head in heads)
