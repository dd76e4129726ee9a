"""UCF101: class folders of videos, with classInd.txt and lists for three folds."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ingest import arguments
from ingest.errors import SourceError
from ingest.sources.catalog import Catalog
from ingest.sources.discovery.location import Location
from ingest.sources.discovery.readings import Evidence, Format, Reading
from ingest.sources.formats.detection import images
from ingest.sources.labels.classes import Labels, renumbering
from ingest.sources.readers.files import FileCatalog, file_table
from ingest.sources.split_names import choose_split
from ingest.storage.documents import read_text

_CLASSES = "classInd.txt"
_LIST = re.compile(r"(train|test)list(\d+)\.txt", re.IGNORECASE)
_LISTS_AT = "ucfTrainTestlist", "UCF101TrainTestSplits-RecognitionTask/ucfTrainTestlist"
_VIDEOS_AT = "UCF-101", "UCF101/UCF-101", "UCF101", "videos"
_CLASS = re.compile(r"(?P<id>\d+)\s+(?P<name>.+)")
_VIDEO = re.compile(r"(?P<path>(?P<name>[^/\\]+)[/\\].+?)(\s+(?P<id>\d+))?")


def _recognise(location: Location) -> Iterator[Reading]:
    if location.request.media == "images" or location.request.names_columns:
        return
    if location.given and not (len(location.given) == 1 and _LIST.fullmatch(location.name)):
        return
    home = location.above if location.given else location.find(*_LISTS_AT, "annotations")
    home = home or location
    if not home.file(_CLASSES):
        return
    names = [location.name] if location.given else home.files
    if lists := {(m[1].lower(), int(m[2])): m[0] for m in map(_LIST.fullmatch, names) if m}:
        splits = {split for split, _ in lists if not location.given}
        opener = partial(_open, location, home, lists)
        reason = f"it has UCF101's {_CLASSES}"
        yield Reading("ucf101", Evidence.DESCRIPTION, reason, opener, splits.copy)


FORMAT = Format(("ucf101",), _recognise, ("fold",))


def _open(location: Location, home: Location, lists: dict[tuple[str, int], str]) -> Catalog:
    request = replace(location.request, media="videos")
    name = _chosen(location, lists)
    where = request.storage.uri(home.join(name))
    rows = _lines(home, name, _VIDEO)
    id_of = {line["name"]: int(line["id"]) for line in _lines(home, _CLASSES, _CLASS)}
    stored = sorted(id_of, key=id_of.__getitem__)
    for row in rows:  # test lists have no ids, so a video's folder gives its class
        if row["name"] not in id_of or int(row["id"] or id_of[row["name"]]) != id_of[row["name"]]:
            raise SourceError(f"{where}: {row[0]!r:.80} does not fit the classes in {_CLASSES}")
    bases = home, home.above, home.above.above
    near = (folder.path for base in bases for folder in (base.find(*_VIDEOS_AT), base) if folder)
    paths = [row["path"] for row in rows]
    found = images.locate(request, where, [request.root] if request.root else [*near], paths)
    found = images.accounted(request, where, found)
    kept = [at for at, path in enumerate(found.names) if path not in found.lost]
    classes = request.classes or stored
    label_of = dict(zip(stored, renumbering(stored, classes), strict=True))
    ids = np.array([label_of[rows[at]["name"]] for at in kept], np.int32)
    labels = Labels(None, request.classes) if request.label == () else Labels(ids, classes)
    files = file_table(found.names[at] for at in kept)
    return FileCatalog(request, found.root, files, labels, ignored=found.ignored)


def _chosen(location: Location, lists: dict[tuple[str, int], str]) -> str:
    request = location.request
    split = choose_split(request.split, {split for split, _ in lists}, location.where)
    folds = sorted(fold for own, fold in lists if own == split)
    return lists[split, arguments.choice("fold", request.options.get("fold", folds[0]), folds)]


def _lines(home: Location, name: str, form: re.Pattern[str]) -> list[re.Match[str]]:
    path = home.file(name) or home.join(name)
    text = read_text(home.storage, path, home.request.encoding)
    found = []
    for number, line in enumerate(map(str.strip, text.rstrip("\x1a").splitlines()), 1):
        if match := form.fullmatch(line):
            found.append(match)
        elif line:
            where = home.storage.uri(path)
            raise SourceError(f"{where}, line {number}: {line!r:.60} is no line of UCF101's lists")
    return found
