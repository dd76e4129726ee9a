"""YOLO: a text file for each image, and perhaps a `data.yaml` or Darknet's `obj.data`."""

import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from actors.blocks.failures import Unreadable
from ingest.errors import SourceError
from ingest.sources.catalog import Catalog
from ingest.sources.discovery.location import Location
from ingest.sources.discovery.readings import Evidence, Format, Reading, refuse
from ingest.sources.discovery.shard_lists import visible
from ingest.sources.discovery.walk import ending_of, is_image_name, tree_of
from ingest.sources.formats.detection import images, objects, yolo_labels
from ingest.sources.formats.detection.classes import with_shared_classes
from ingest.sources.labels.annotations import MOST_KEYPOINTS, counterparts
from ingest.sources.readers.files import join
from ingest.sources.request import Request
from ingest.sources.split_names import (
    choose_split,
    is_split_name,
    split_meant,
    summarise,
)
from ingest.storage.documents import described_by, mark_used, parse_yaml, read_lines, read_text

_NOTES = re.compile(r"readme|licen[sc]e", re.IGNORECASE)
_NAME_LISTS = re.compile(r"(classes|labels)\.txt|.*\.(names|labels)", re.IGNORECASE)
_NAME_KEYS = "names", "class_names", "classes", "labels", "categories"
_PROSE = re.compile(rb"\A(?![^\n]*#|[\s\S]*\d[ \t]+[\d.]+[ \t]+[\d.]+)[\s\S]*[^\0-@]{2}")
"""A pattern for a file that has words, but no comment at its start and no row of numbers."""
_MOST_CLASSES = 1 << 20
_MOST_LOOKED_AT = 8


class _Layout(NamedTuple):
    home: Location
    path: str
    """The path of the description, or else of the folder."""
    settings: Mapping[str, Any]
    splits: Mapping[str, Any]
    """Each split's folders or lists of images, from `home`. "" is all of the data."""

    @property
    def is_sure(self) -> bool:
        """Whether the description can only be YOLO's."""
        return bool(self.splits and {"names", "nc"} & {*self.settings})


def _recognise(location: Location) -> Iterator[Reading]:
    if not images.wants_objects(location):
        return
    request, labels = location.request, location.find("labels")
    pictures = location.find("images")
    if not pictures and not location.find("Annotations"):
        pictures = location.find("JPEGImages")
    lists = {
        name[:-4]: name for name in location.files if _is_list(name) and is_split_name(name[:-4])
    }
    if described := [one for one in _descriptions(location) if one.is_sure]:
        splits = described[0].splits
        where = location.storage.uri(described[0].path)
        reason = f"{where} describes it"
        yield Reading(
            "yolo", Evidence.DESCRIPTION, reason, partial(_open, request, described), splits.keys
        )
    elif pictures and labels and not labels.first_with_images and _has_text(labels):
        folders = {name: f"{pictures.name}/{name}" for name in pictures.split_folders}
        opener = partial(
            _open_undescribed, location, labels, folders or {"": pictures.name, **lists}
        )
        reason = f"{labels.where} holds YOLO's text files"
        yield Reading("yolo", Evidence.LAYOUT, reason, opener, (folders or lists).keys)
    elif lists or request.split is None:
        yield from _beside_images(location, pictures or location, lists)


def _beside_images(
    location: Location, pictures: Location, lists: dict[str, str]
) -> Iterator[Reading]:
    """Yields the reading of a folder in which a text file of boxes lies beside each image."""
    sidecar = images.first_sidecar(location, location, ".txt", yolo_labels.LINE)
    opener: Callable[[], Catalog] = partial(
        _open_undescribed, location, pictures, lists or {"": "."}
    )
    prose = sidecar and images.first_sidecar(location, location, ".txt", _PROSE)
    if prose and not location.request.format:
        opener = partial(
            refuse,
            f"{location.where} can be read in two ways. For boxes, as in {sidecar}, pass "
            f"format='yolo'; for captions, as in {prose}, pass caption=True",
        )
    for reading in images.beside_images(location, "yolo", sidecar, opener):
        yield reading._replace(splits=lists.keys)


FORMAT = Format(("yolo",), _recognise)


def _is_list(entry: Any) -> bool:
    return isinstance(entry, str) and ending_of(entry) == ".txt"


def _is_called(entry: Any, split: str) -> bool:
    """Whether a description's entry is the list or the folder of this split, as CVAT names it."""
    ways = f"{split}.txt", f"images/{split}", f"{split}/images"
    return isinstance(entry, str) and entry.lower().endswith(ways)


def _has_text(folder: Location) -> bool:
    names = (name for part in folder.tree() for name in part.files)
    return any(_is_list(name) and not _NOTES.match(name) for name in names)


def _descriptions(location: Location) -> Iterator[_Layout]:
    """Yields the location's YAML and Darknet files."""
    home = location.above if location.given else location
    names = [location.name] if location.given else visible(location.files)
    names = [name for name in names if ending_of(name) in (".yaml", ".yml", ".data")]
    usual = [name for name in names if name.lower() == "data.yaml"]
    for name in usual or names[:_MOST_LOOKED_AT]:
        settings = _settings(home, home.join(name))
        lower = {key.lower(): value for key, value in settings.items()}
        splits = {
            split: entry
            for key, entry in settings.items()
            if entry not in ("", "null", "~", [])
            for split in [re.sub("[-_](path|dir|folder|list|file)$", "", key)]
            if split_meant(split) or _is_called(entry, key.lower())
        }
        yield _Layout(home, home.join(name), lower, splits)


def _settings(home: Location, path: str) -> dict[str, Any]:
    storage, is_darknets = home.storage, ending_of(path) == ".data"
    if is_darknets and not re.search(rb"classes\s*=", home.head(storage.files([path]))):
        return {}
    text = read_text(storage, path, home.request.encoding)
    if is_darknets:
        found = dict(
            re.findall(r"(?m)^[ \t]*([^#=\s]+)[ \t]*=[ \t]*(.*\S)", text.replace("\r", "\n"))
        )
        return {"nc": found.pop("classes", 0), **found}
    if not re.search(rf"(?i)\b(nc|{'|'.join(_NAME_KEYS)})\W?\s*:", text):
        return {}
    # One that is broken matters only if it seems to be the dataset's.
    is_ours = all(re.search(rf"(?i)\b({keys})\W?\s*:", text) for keys in ("names|nc", "train|val"))
    passed_over = () if is_ours else (SourceError,)
    with suppress(*passed_over), described_by(storage.uri(path), "YAML"):
        return found if isinstance(found := parse_yaml(text.rstrip("\x1a")), dict) else {}
    return {}


def _open_undescribed(location: Location, labels: Location, splits: Mapping[str, str]) -> Catalog:
    """Takes the names from a list or a YAML file, which may lie above a split's folder."""
    request = location.request
    path = labels.path
    settings = dict[str, Any]()
    is_part = split_meant(location.name) or location.is_wrapped or not location.folders
    above = [one for one in _descriptions(location.above) if one.is_sure or is_part]
    for one in (*_descriptions(location), *above):
        if {"nc", *_NAME_KEYS} & {*one.settings}:
            path, settings = one.path, {**one.settings, "path": ""}
            splits = (one.home is location and one.splits) or splits
            break
        if one.path == location.file("data.yaml") and not request.classes:
            raise SourceError(
                f"{location.storage.uri(one.path)} cannot be read as YOLO's description, or has no "
                "names. Mend it, or give the names with classes="
            )
    folders = [labels, location]
    if is_part and not settings:
        folders.append(location.above)
        if location.above.name.lower() == "images":
            folders.append(location.above.above)
    for folder in folders:
        if names := [*filter(_NAME_LISTS.fullmatch, visible(folder.files))]:
            name = min(names, key=lambda name: name.lower() not in ("classes.txt", "obj.names"))
            settings["names"] = posixpath.relpath(f"/{folder.join(name)}", f"/{location.path}")
            break
    return _open(request, [_Layout(location, path, settings, splits)])


def _open(request: Request, layouts: list[_Layout]) -> Catalog:
    layout, uri = layouts[0], request.storage.uri
    (home, path, settings, splits), where = layout, uri(layout.path)
    if layouts[1:]:
        paths = summarise([uri(one.path) for one in layouts])
        raise SourceError(f"{home.where} could be {paths}; open one of them")
    is_whole = request.split is None and "" in splits
    split = "" if is_whole else choose_split(request.split, {*splits} - {""}, where)
    mark_used([path])
    with described_by(where, "YOLO's description"):
        entries = [splits[split]] if isinstance(splits[split], str) else splits[split]
        places = [_found(layout, entry) for entry in dict.fromkeys(entries)]
        request, classes = _classes(request, layout)
        count, each = map(int, settings.get("kpt_shape") or (0, 3))
        if not (0 <= count <= MOST_KEYPOINTS and each in (2, 3)):
            raise ValueError(
                f"kpt_shape must be up to the limit of {MOST_KEYPOINTS:,} points, of 2 or 3 numbers"
            )
        mirrored = _mirrored(settings, count)
    if request.keypoints and not count:
        raise SourceError(f"{where} gives no kpt_shape, so it has no keypoints")
    found, files = _files(request, layout, places)
    if not any(files) and split_meant(split) != "test" and request.label != ():
        raise SourceError(
            f"{where}: no image of {split!r} has a label file, beside it or in a folder 'labels'. "
            "For the images alone, pass label=False"
        )
    most = len(classes or request.classes or ()) or _MOST_CLASSES
    by_image, ignored = yolo_labels.read(request, files, most, (count, each))
    found = found._replace(ignored={**found.ignored, **ignored})
    catalog = objects.open_objects(
        request, where, found, by_image, classes, count, is_relative=True, mirrored=mirrored
    )
    catalog.has_gathered_classes = False
    return catalog


def _found(layout: _Layout, entry: str) -> tuple[str, bool]:
    """Returns the path that an entry means, and whether it is a file.

    It often starts on its author's machine, or with Roboflow's "../" or Darknet's "data/".
    """
    request = layout.home.request
    home = layout.home.path
    entry = entry.replace("\\", "/")
    bases = [request.root or join(home, layout.settings.get("path") or ""), home]
    own = [*filter(split_meant, entry.split("/"))][-1:]  # Other splits' folders must not fit.
    shorter = [tail for tail in images.tails(entry) if {*own} <= {*tail.split("/")}]
    tried = [join(base, way) for way in (entry.removeprefix("../"), entry) for base in bases]
    for path in (*tried, *(join(home, way) for way in shorter if own or "." in way)):
        with suppress(Unreadable, SourceError):
            is_file = request.storage.stat(path) is not None
            if is_file or Location(request, path).first_with_images:
                return path, is_file
    raise SourceError(
        f"{request.storage.uri(layout.path)} names {entry!r}, but there are no images or lists at "
        f"{summarise({*tried})}; name the folder that its paths start from with root="
    )


def _files(
    request: Request, layout: _Layout, places: list[tuple[str, bool]]
) -> tuple[images.ImageFiles, list[str | None]]:
    """Returns the images in these folders and lists, and their label files."""
    storage, where = request.storage, request.storage.uri(layout.path)
    labels = yolo_labels.LabelFiles(request)
    paths = set[str]()
    expected = set[str]()
    ignored = dict[str, int]()
    names: Sequence[str]
    for place, is_list in places:
        if is_image_name(place) and is_list:
            home = posixpath.dirname(place)
            names = [posixpath.basename(place)]
        elif is_list:
            folders = [posixpath.dirname(place), request.root or layout.home.path]
            home, names, *_ = images.locate(
                request, storage.uri(place), folders, _lines(request, place)
            )
        else:
            home = place
            names, _, unreadable = tree_of(storage, place)
            expected, ignored = expected | {*labels.all_for(place)}, ignored | unreadable
        paths |= {join(home, name) for name in names}
    files = [*map(labels.of, ordered := sorted(paths))]
    orphans = [*map(storage.uri, expected - {*files})]
    ignored |= request.leave_out(where, "label files without an image", orphans, "no image for it")
    root = posixpath.commonpath([*map(posixpath.dirname, ordered)])
    found = images.ImageFiles(root, [path[len(root) :].lstrip("/") for path in ordered], ignored)
    has_lists = any(is_list for _, is_list in places)
    return images.accounted(request, where, found) if has_lists else found, files


def _lines(request: Request, path: str) -> list[str]:
    return read_lines(request.storage, path, request.encoding)


def _classes(request: Request, layout: _Layout) -> tuple[Request, list[str] | None]:
    names = next(filter(None, map(layout.settings.get, _NAME_KEYS)), None)
    count = int(layout.settings.get("nc") or 0)
    if isinstance(names, str) and _NAME_LISTS.fullmatch(posixpath.basename(names)):
        names = _lines(request, path := _found(layout, names)[0])
        request = with_shared_classes(request, path, names, partial(_lines, request))
    if isinstance(names, dict):
        names = {int(label): name for label, name in names.items()}
        if not 0 <= min(names) <= max(names) < _MOST_CLASSES:
            raise ValueError(f"class ids must lie between 0 and {_MOST_CLASSES - 1:,}")
        names = [names.get(label, str(label)) for label in range(max(names) + 1)]
    if names and not _are_names(names):
        raise ValueError("names must be a list of names")
    if names and count not in (0, len(names)):
        raise ValueError(
            f"nc says {count} classes, but there are {len(names)} names: {summarise(names)}"
        )
    return request, names or [*map(str, range(min(count, _MOST_CLASSES)))] or None


def _are_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _mirrored(settings: Mapping[str, Any], count: int) -> list[int] | None:
    if not settings.get("flip_idx"):
        lists = [*(settings.get("kpt_names") or {}).values()]
        if not all(map(_are_names, lists)):
            raise ValueError("kpt_names must give a list of names for each class")
        named = {(*counterparts(names),) for names in {*map(tuple, lists)}}
        return [*named.pop()] if len(named) == 1 else None
    if sorted(order := [*map(int, settings["flip_idx"])]) != [*range(count)]:
        raise ValueError(f"flip_idx must name each of the {count} keypoints once")
    return order
