"""COCO: one JSON file for each split, as the dataset and the labelling tools lay it out."""

import logging
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from actors.blocks.failures import Unreadable
from ingest.errors import SourceError
from ingest.sources.catalog import Catalog
from ingest.sources.discovery.location import Location
from ingest.sources.discovery.readings import Evidence, Format, Reading
from ingest.sources.discovery.walk import Walker, is_hidden, is_image_name
from ingest.sources.formats.detection import coco_json
from ingest.sources.formats.detection.images import annotated, wants_objects
from ingest.sources.labels import annotations
from ingest.sources.readers.files import join
from ingest.sources.request import Request, version_of
from ingest.sources.split_names import find_split, match_split, summarise
from ingest.storage import File, reading
from ingest.storage.cache import key_of

_AFFIXES = re.compile(
    r"^(instances|person_keypoints|image_info|lvis_v[\d.]+|_?annotations?|coco)[_.-]?"
    r"|([_.-]?(annotations?|coco|instances))*\.json$",
    re.IGNORECASE,
)
_OWN_NAMES = re.compile(r"(instances|person_keypoints|image_info)_|.*\.coco\.json$", re.IGNORECASE)
_LISTS = re.compile(rb'"(images|annotations|categories)"\s*:\s*\[')
_OBJECTS = re.compile(rb'"bbox"\s*:|"annotations"\s*:\s*\[\s*\]')
_MOST_FILES = 32
"""A folder with more JSON files than this has one for each image."""
_PEEKED_BYTES = 1 << 19
_log = logging.getLogger("ingest")


def _recognise(location: Location) -> Iterator[Reading]:
    request = location.request
    if not wants_objects(location) or len(location.given) > 1:
        return
    split, folder = request.split, location.find("annotations")
    files = [*location.given] or _json_files(location) or (_json_files(folder) if folder else [])
    is_asked = request.format or request.masks or request.keypoints
    if not files and is_asked and not location.is_split and location.images:  # such as coco/val2017
        above = location.above.find("annotations") or location.above.above.find("annotations")
        files, split = _json_files(above) if above else [], location.name
    files = [
        file for file in files if (location.given and request.format) or _is_coco(request, file)
    ]
    if not files:
        return
    splits = {_split_of(file) for file in files} - {""}
    if location.of_split and not match_split(split or "", splits):
        return  # the split's folder has its own file, or no annotations
    own = next((f for f in files if _split_of(f) in match_split(split or "", splits)), files[0])
    reason = f"{posixpath.basename(own.path)!r} holds COCO's annotations"
    opener = partial(_open, request, location, files, split)
    yield Reading("coco", Evidence.DESCRIPTION, reason, opener, splits.copy)


FORMAT = Format(("coco",), _recognise)


def _json_files(folder: Location) -> list[File]:
    names = [n for n in folder.files if n.lower().endswith(".json") and not is_hidden(n)]
    return folder.storage.files(map(folder.join, names)) if len(names) <= _MOST_FILES else []


def _is_coco(request: Request, file: File) -> bool:
    """Tells by the file's two ends.

    Captions and classes come in the same form, but without boxes.
    """
    name, length = posixpath.basename(file.path), min(file.size, _PEEKED_BYTES)
    if not name.lower().endswith(".json"):
        return False
    with reading(request.storage.uri(file.path)):
        ends = b"".join(request.storage.fetch(file, at, length) for at in {0, file.size - length})
    ends = ends.replace(b"\0", b"")  # as in UTF-16
    has_boxes = _OBJECTS.search(ends) and b'"segments_info"' not in ends
    return bool(_OWN_NAMES.match(name) or (has_boxes and _LISTS.search(ends)))


def _split_of(file: File) -> str:
    return _AFFIXES.sub("", posixpath.basename(file.path))


def _chosen(request: Request, location: Location, files: list[File], split: str | None) -> File:
    splits = {_split_of(file) for file in files}
    if split is not None and splits != {""}:
        found = find_split(split, splits - {""}, location.where)
        files = [file for file in files if _split_of(file) == found]
    elif split is not None:
        raise SourceError(f"{location.where} has no splits; leave split= out")
    elif len(splits) > 1:
        raise SourceError(
            f"{location.where} holds the splits {summarise(splits - {''})}; choose one with "
            "split=, "
            "or open its JSON file"
        )
    names = {posixpath.basename(file.path): file for file in files}
    fitting = [name for name in names if ("keypoints" in name.lower()) == request.keypoints]
    if len(fitting := fitting or [*names]) > 1:
        raise SourceError(
            f"{location.where}: the annotations could be {summarise(fitting)}; open one"
        )
    return names[fitting[0]]


def _open(request: Request, location: Location, files: list[File], split: str | None) -> Catalog:
    file, storage = _chosen(request, location, files, split), request.storage
    key = key_of("coco-1", request.masks, request.keypoints, version_of(storage, [file]))
    table = request.index_cache.remembered(key, lambda: coco_json.read(request, file).table())
    names, where = annotations.about(table)["names"], storage.uri(file.path)
    if not names:
        raise SourceError(f"{where} lists no images")
    root = request.root or _images_folder(request, file, names)
    present = _present(request, root, names)
    if missing := [name for name in names if is_image_name(name) and name not in present]:
        _log.warning(
            "%s: %d of its images are not in %s, and cannot be read: %s. Leave them out with "
            "exclude=",
            *(where, len(missing), storage.uri(root), summarise(missing, 3)),
        )
    # Where splits share a folder, the other splits' images are no news.
    others = sorted(present - {*names}) if len(files) == 1 or _split_of(file) in root else []
    # A user who names the JSON file wants the images that it lists.
    lenient = replace(request, allow_incomplete=True) if location.given else request
    ignored = lenient.leave_out(
        storage.uri(root),
        "images that the annotations do not list",
        [storage.uri(join(root, name)) for name in others],
        lack=f"no entry in {where}",
        remedy=f"open {where} itself, or ",
    )
    return annotated(request, root, names, table, where, ignored)


def _images_folder(request: Request, file: File, names: Sequence[str]) -> str:
    own, split = posixpath.dirname(file.path), _split_of(file)
    homes = [Location(request, own)]
    homes += [homes[0].above] * (homes[0].name.lower() in ("annotations", "annotation", "labels"))
    folders = []
    for home in homes:
        shared = [found for name in ("images", "data", "JPEGImages") if (found := home.find(name))]
        for parent in (home, *shared):
            for name in match_split(split, parent.folders) if split else ():
                folders += [parent.below(name), parent.below(name).find("images")]
        folders += [*shared, home]
    paths = [*dict.fromkeys(folder.path for folder in folders if folder)]
    for name in names[:: -(-len(names) // 8)]:
        for path in paths:
            with suppress(Unreadable):
                if request.storage.stat(join(path, name)):
                    return path
    raise SourceError(
        f"{request.storage.uri(file.path)} lists the image {names[0]!r}, which is not in "
        f"{summarise([*map(request.storage.uri, paths)])}; name the images' folder with root="
    )


def _present(request: Request, root: str, names: Sequence[str]) -> set[str]:
    """Returns the images of the folders that these lie in."""

    def listed(folder: str) -> list[str]:
        with suppress(SourceError):
            images = Walker(request.storage).scan(join(root, folder))[1]
            return [posixpath.join(folder, name) for name in images]
        return []

    folders = {name.rpartition("/")[0] for name in names}
    return {name for found in request.storage.map(listed, folders) for name in found}
