"""COCO's captions: one JSON file for each split, with several texts for each image."""

import posixpath
from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from actors.blocks import choices
from ingest.sources.catalog import Catalog
from ingest.sources.discovery.location import Location
from ingest.sources.discovery.readings import Evidence, Format, Reading
from ingest.sources.formats.detection import coco, coco_json, images
from ingest.sources.labels import captions
from ingest.sources.labels.classes import Labels
from ingest.sources.labels.columns import CAPTION
from ingest.sources.readers.files import FileCatalog, file_table
from ingest.sources.split_names import match_split
from ingest.sources.wrappers.captioned import without_gaps
from ingest.storage import File

_PEEKED_BYTES = 1 << 16


def _recognise(location: Location) -> Iterator[Reading]:
    request, folder = location.request, location.find("annotations")
    is_asked = bool(request.caption or request.format or location.given)
    is_other = request.label is not None or request.names_columns
    if not is_asked and (is_other or (location.of_split or location).has_image_folders):
        return
    files = [*location.given] or coco.json_files(location) or (folder and coco.json_files(folder))
    files = [file for file in files or () if _has_captions(location, file)]
    splits = {*map(coco.split_of, files)} - {""}
    if files and not (location.of_split and not match_split(request.split or "", splits)):
        # Unasked, a file of objects beside them comes first.
        evidence = Evidence.DESCRIPTION if is_asked else Evidence.LISTED
        reason = f"{posixpath.basename(files[0].path)!r} holds COCO's captions"
        yield Reading(_NAME, evidence, reason, partial(_open, location, files), splits.copy)


_NAME = "coco_captions"
FORMAT = Format((_NAME,), _recognise)


def _has_captions(location: Location, file: File) -> bool:
    """Whether a file holds COCO's captions, to judge by its two ends."""
    if not file.path.lower().endswith(".json"):
        return False
    ends = coco.ends_of(location, file, _PEEKED_BYTES)
    is_whole = b'"annotations"' in ends or (file.size > 2 * _PEEKED_BYTES and b'"images"' in ends)
    return is_whole and b'"caption"' in ends and b'"image_id"' in ends and b'"bbox"' not in ends


def _open(location: Location, files: list[File]) -> Catalog:
    request = location.request
    file = coco.chosen_file(request, location, files, request.split)
    where, split = request.storage.uri(file.path), coco.split_of(file)
    names, texts, sides = coco_json.read_captions(request, file.path)
    found = images.locate(request, where, images.usual_folders(request, file.path, split), names)
    is_alone = len(files) == 1 or split in found.root
    found = images.accounted(request, where, found, not location.given if is_alone else None)
    rows = [row for row, name in enumerate(found.names) if name not in found.lost]
    lists = pa.array(texts, choices.TEXTS).take(np.array(rows, np.int64))
    columns = {} if request.caption is False else {CAPTION: choices.column_of(lists)}
    paths = file_table(found.names[row] for row in rows)
    whole = FileCatalog(
        request, found.root, paths, Labels(), columns=columns, ignored=found.ignored
    )
    whole.read_sizes = sides[rows].clip(0, 1 << 30).astype(np.int32).copy
    return without_gaps(request, where, whole, captions.present(lists)) if columns else whole
