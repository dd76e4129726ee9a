"""COCO: one JSON file for each split, as the dataset and the labelling tools lay it out."""

import posixpath
import re
from collections.abc import Iterator
from functools import partial

import pyarrow as pa

from ingest.errors import SourceError
from ingest.sources.catalog import Catalog
from ingest.sources.discovery.location import Location
from ingest.sources.discovery.readings import Evidence, Format, Reading
from ingest.sources.discovery.walk import is_hidden
from ingest.sources.formats.detection import coco_json, images, objects
from ingest.sources.formats.detection.classes import with_shared_classes
from ingest.sources.labels import annotations
from ingest.sources.request import Request, version_of
from ingest.sources.split_names import find_split, match_split, refuse_splits, summarise
from ingest.storage import File, reading
from ingest.storage.cache import key_of
from ingest.storage.documents import mark_used

_AFFIXES = re.compile(
    r"^(instances|captions|person_keypoints|image_info|lvis_v[\d.]+|_?annotations?|coco)((?!\.json$)[_.-])?"
    r"|([_.-]?(annotations?|coco|instances))*\.json$",
    re.IGNORECASE,
)
_OWN_NAMES = re.compile(r"(instances|person_keypoints|image_info)_|.*\.coco\.json$", re.IGNORECASE)
_LISTS = re.compile(rb'"(images|annotations|categories)"\s*:\s*\[')
_OBJECTS = re.compile(rb'"(bbox|segmentation|keypoints)"\s*:|"annotations"\s*:\s*\[\s*\]')
_MOST_FILES = 32
"""A folder with more JSON files than this is taken to have one for each image."""
_PEEKED_BYTES = 1 << 19


def _recognise(location: Location) -> Iterator[Reading]:
    request = location.request
    if not images.wants_objects(location):
        return
    split, folder = request.split, location.find("annotations")
    files = [*location.given] or json_files(location) or (json_files(folder) if folder else [])
    is_asked = request.format or request.masks or request.keypoints
    if not files and is_asked and not location.is_split and location.images:  # such as coco/val2017
        above = location.above.find("annotations") or location.above.above.find("annotations")
        files = json_files(above) if above else []
        split = location.name
    files = [
        file for file in files if (location.given and request.format) or _is_coco(location, file)
    ]
    if not files:
        return
    splits = {split_of(file) for file in files} - {""}
    if location.of_split and not match_split(split or "", splits):
        return  # the split's folder has its own file, or no annotations
    own = next((f for f in files if split_of(f) in match_split(split or "", splits)), files[0])
    reason = f"{posixpath.basename(own.path)!r} holds COCO's annotations"
    opener = partial(_open, request, location, files, split)
    yield Reading("coco", Evidence.DESCRIPTION, reason, opener, splits.copy)


FORMAT = Format(("coco",), _recognise)


def json_files(folder: Location) -> list[File]:
    names = [n for n in folder.files if n.lower().endswith(".json") and not is_hidden(n)]
    return folder.storage.files(map(folder.join, names)) if len(names) <= _MOST_FILES else []


def ends_of(location: Location, file: File, length: int) -> bytes:
    """Returns up to `length` bytes of each end of a file, without the zeros that UTF-16 has."""
    storage, length = location.storage, min(file.size, length)
    with reading(storage.uri(file.path)):
        ends = b"".join(storage.fetch(file, at, length) for at in {0, file.size - length})
    return ends.replace(b"\0", b"")


def _is_coco(location: Location, file: File) -> bool:
    """Whether a file holds COCO's objects, to judge by its two ends.

    Captions come in the same form, and do not count. The classes of whole images count, unless the
    images lie in class folders.
    """
    name = posixpath.basename(file.path)
    scope = location.of_split or location
    if not name.lower().endswith(".json"):
        return False
    ends = ends_of(location, file, _PEEKED_BYTES)
    if _OWN_NAMES.match(name):
        return True
    if not _LISTS.search(ends) or b'"segments_info"' in ends:
        return False
    has_classes = b'"category_id"' in ends and b'"caption"' not in ends
    return bool(_OBJECTS.search(ends) or (has_classes and not scope.has_image_folders))


def split_of(file: File) -> str:
    return _AFFIXES.sub("", posixpath.basename(file.path))


def chosen_file(request: Request, location: Location, files: list[File], split: str | None) -> File:
    splits = {split_of(file) for file in files}
    if split is not None and splits != {""}:
        found = find_split(split, splits - {""}, location.where)
        files = [file for file in files if split_of(file) == found]
    elif split is not None:
        raise SourceError(f"{location.where} has no splits; leave split= out")
    elif len(splits) > 1:
        refuse_splits(splits - {""}, location.where, ", or open its JSON file")
    names = {posixpath.basename(file.path): file for file in files}
    fitting = [name for name in names if ("keypoints" in name.lower()) == request.keypoints]
    if len(fitting := fitting or [*names]) > 1:
        raise SourceError(
            f"{location.where}: the annotations could be {summarise(fitting)}; open one"
        )
    return names[fitting[0]]


def _open(request: Request, location: Location, files: list[File], split: str | None) -> Catalog:
    file = chosen_file(request, location, files, split)
    storage = request.storage
    where, split = storage.uri(file.path), split_of(file)
    asked = request.masks, request.keypoints, request.encoding
    key = key_of("coco-2", *asked, version_of(storage, [file]))
    table = request.index_cache.remembered(key, lambda: coco_json.read(request, file.path).table())
    mark_used([file.path])
    about = annotations.about(table)
    folders = images.usual_folders(request, file.path, split)
    found = images.locate(request, where, folders, about["names"])
    # Where splits share a folder, other splits' images are expected. And a user who names the
    # JSON file wants the images that it lists.
    is_alone = len(files) == 1 or split in found.root
    found = images.accounted(request, where, found, not location.given if is_alone else None)
    request = with_shared_classes(request, file.path, about["classes"], partial(_classes, request))
    return objects.annotated(request, where, found, table)


def _classes(request: Request, path: str) -> list[str]:
    version = version_of(request.storage, request.storage.files([path]))
    table = request.index_cache.remembered(
        key_of("coco-classes-1", request.encoding, version),
        lambda: pa.table({"name": pa.array(coco_json.read_classes(request, path), pa.string())}),
    )
    return [*table["name"].to_pylist()]
