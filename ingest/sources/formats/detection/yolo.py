"""YOLO: a text file for each image, with a line for each object, and perhaps a `data.yaml`."""

import json
import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import yaml

from actors.blocks.failures import Unreadable
from actors.codecs import shapes
from ingest.errors import SourceError
from ingest.sources.catalog import Catalog
from ingest.sources.discovery.location import Location
from ingest.sources.discovery.readings import Evidence, Format, Reading
from ingest.sources.discovery.walk import is_hidden
from ingest.sources.formats.detection.images import annotated, images_below, stem_of, wants_objects
from ingest.sources.labels import annotations
from ingest.sources.readers.files import join
from ingest.sources.request import Request
from ingest.sources.split_names import find_split, split_meant, summarise
from ingest.storage.documents import described_by, read_text

_NAME_LISTS = "classes.txt", "obj.names"
_NO_LABELS = re.compile(r"(classes|labels|readme.*|licen[sc]e|notes|train|val|test)\.txt", re.I)
_MOST_SHARE = 2
"""A coordinate beyond this is in pixels."""
_MOST_CLASSES = 1 << 20


class _Layout(NamedTuple):
    home: Location
    where: str
    settings: Mapping[str, Any]
    splits: Mapping[str, Any]
    """Each split's folders or lists of images, from `home`. "" is data without splits."""


def _recognise(location: Location) -> Iterator[Reading]:
    if not wants_objects(location) or len(location.given) > 1:
        return
    described = _described(location)
    if layout := described[0] if described else _undescribed(location):
        reason = f"{layout.where} " + ("describes it" if described else "holds YOLO's text files")
        evidence = Evidence.DESCRIPTION if described else Evidence.LAYOUT
        opener = partial(_open, location.request, layout, [other.where for other in described[1:]])
        yield Reading("yolo", evidence, reason, opener, lambda: {*layout.splits} - {""})


FORMAT = Format(("yolo",), _recognise)


def _described(location: Location) -> list[_Layout]:
    home = location.above if location.given else location
    names = [location.name] if location.given else location.files
    names = [name for name in names if re.search(r"\.ya?ml$", name, re.I) and not is_hidden(name)]
    found = []
    for name in ["data.yaml"] if "data.yaml" in names else names[:8]:
        where, text = home.storage.uri(home.join(name)), read_text(home.storage, home.join(name))
        if not all(re.search(rf"\b({keys})\W?\s*:", text) for keys in ("names|nc", "train|val")):
            continue
        try:  # every value stays text, so that a class may be called "no" or "007"
            settings = yaml.load(text, yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise SourceError(f"{where} cannot be read as YAML: {error}") from None
        if isinstance(settings, dict) and {"names", "nc"} & {*settings}:
            splits = {k: v for k, v in settings.items() if split_meant(k) and v not in ("", "null")}
            found += [_Layout(home, where, settings, splits)] * bool(splits)
    return found


def _undescribed(location: Location) -> _Layout | None:
    images, labels = location.find("images"), location.find("labels")
    if not images or not labels or labels.first_with_images:
        return None
    if not any(name.lower().endswith(".txt") for part in labels.tree() for name in part.files):
        return None
    splits = {name: f"{images.name}/{name}" for name in images.split_folders}
    above = _described(location.above)  # of which this is one split's folder
    settings = dict(above[0].settings, path="") if above else {}
    for folder in (location, labels):
        for name in {*_NAME_LISTS} & {*folder.files}:
            lines = read_text(
                location.storage, folder.join(name), location.request.encoding
            ).splitlines()
            settings["names"] = [line.strip() for line in lines if line.strip()]
    return _Layout(location, labels.where, settings, splits or {"": images.name})


def _open(request: Request, layout: _Layout, rivals: list[str]) -> Catalog:
    home, where, settings, splits = layout
    if rivals:
        raise SourceError(f"{home.where} could be {summarise([where, *rivals])}; open one of them")
    if request.split is None and len(splits) > 1:
        raise SourceError(f"{where} has the splits {summarise(splits)}; choose one with split=")
    split = min(splits) if request.split is None else find_split(request.split, splits, where)
    with described_by(where, "YOLO's description"):
        entries = [splits[split]] if isinstance(splits[split], str) else splits[split]
        paths = sorted({path for entry in entries for path in _images(request, layout, entry)})
        classes, points = _classes(settings), [*map(int, settings.get("kpt_shape") or (0, 3))]
        count, numbers = points
        mirrored = _mirrored(settings, count)
    if not paths:
        raise SourceError(f"{where}: the split {split!r} has no images")
    if request.keypoints and not count:
        raise SourceError(f"{where} gives no kpt_shape, so it has no keypoints")
    files, orphans = _label_files(request, paths)
    if not any(files) and split_meant(split) != "test" and request.label != ():
        raise SourceError(
            f"{where}: no image of {split!r} has a label file, such as {_label_path(paths[0])}. "
            "For the images alone, pass label=False"
        )
    most = len(classes or request.classes or ()) or _MOST_CLASSES
    read = partial(_objects, request, most, (count, numbers))
    by_image = request.storage.map(read, files)
    objects = [one for some in by_image for one in some]
    found = annotations.Annotations(
        where,
        np.array([*map(len, by_image)]),
        np.array([one.corners for one in objects]),
        np.array([one.label for one in objects]),
        classes,
        annotations.ids_from(paths),
        is_relative=True,
        mirrored=mirrored,
    )
    if request.masks:
        found.masks = [shapes.stored([one.polygons for one in some]) for some in by_image]
        found.unmasked = sum(one.polygons == b"[]" for one in objects)
    if request.keypoints:
        found.keypoints = _with_visibility([one.points for one in objects], count, numbers)
    root = posixpath.commonpath([*map(posixpath.dirname, paths)])
    names = [path[len(root) :].lstrip("/") for path in paths]
    uris = [*map(request.storage.uri, orphans)] if _is_folder(entries) else []
    ignored = request.leave_out(where, "label files without an image", uris, "no image for it")
    return annotated(request, root, names, found.table(), where, ignored)


def _is_folder(entries: list[str]) -> bool:
    return not any(entry.lower().endswith(".txt") for entry in entries)


def _images(request: Request, layout: _Layout, entry: str) -> list[str]:
    """Finds the images.

    `path` often names a folder on its author's machine, and Roboflow starts with "../".
    """
    home, entry = layout.home.path, entry.replace("\\", "/")
    bases = [request.root or join(home, layout.settings.get("path") or ""), home]
    tried = [join(base, way) for way in (entry.removeprefix("../"), entry) for base in bases]
    for path in tried:
        with suppress(Unreadable, SourceError):
            if request.storage.stat(path) is None:
                if found := images_below(request, path):
                    return [f"{path}/{name}" for name in found]
                continue
            lines = read_text(request.storage, path, request.encoding).replace("\\", "/")
            names = filter(None, map(str.strip, lines.splitlines()))
            return [join(posixpath.dirname(path), name) for name in names]
    raise SourceError(
        f"{layout.where} names {entry!r}, but there are no images at {summarise({*tried})}; "
        "name the folder that its paths start from with root="
    )


def _classes(settings: Mapping[str, Any]) -> list[str] | None:
    names = settings.get("names")
    if isinstance(names, dict):
        names = {int(label): name for label, name in names.items()}
        if not 0 <= min(names) <= max(names) < _MOST_CLASSES:
            raise ValueError(f"class ids must lie between 0 and {_MOST_CLASSES - 1:,}")
        names = [names.get(label, str(label)) for label in range(max(names) + 1)]
    if names and not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise ValueError("names must be a list of names")
    return names or [*map(str, range(min(int(settings.get("nc", 0)), _MOST_CLASSES)))] or None


def _mirrored(settings: Mapping[str, Any], count: int) -> list[int] | None:
    if not settings.get("flip_idx"):
        named = {
            (*annotations.counterparts(n),) for n in (settings.get("kpt_names") or {}).values()
        }
        return [*named.pop()] if len(named) == 1 else None
    if sorted(order := [*map(int, settings["flip_idx"])]) != [*range(count)]:
        raise ValueError(f"flip_idx must name each of the {count} keypoints once")
    return order


def _label_path(image: str) -> str:
    return stem_of(re.sub("(.*)/images/", r"\1/labels/", image, count=1, flags=re.I)) + ".txt"


def _label_files(request: Request, images: list[str]) -> tuple[list[str | None], list[str]]:
    wanted, present = [*map(_label_path, images)], {}
    for folder in {*map(posixpath.dirname, wanted)}:
        home, _, below = folder.rpartition("/labels") if "/labels" in folder else (folder, "", "")
        with suppress(SourceError):
            location = Location(request, folder) if home == folder else Location(request, home)
            found = location if home == folder else location.find(f"labels{below}")
            for name in found.files if found else ():
                if name.lower().endswith(".txt") and not is_hidden(name):
                    present[f"{folder}/{name[:-4]}.txt"] = (found or location).join(name)
    unused = (present[path] for path in present.keys() - {*wanted})
    orphans = [path for path in unused if not _NO_LABELS.fullmatch(posixpath.basename(path))]
    return [*map(present.get, wanted)], orphans


class _Object(NamedTuple):
    label: int
    corners: tuple[float, ...]
    polygons: bytes = b"[]"
    points: tuple[float, ...] = ()


def _objects(
    request: Request, classes: int, pose: tuple[int, int], path: str | None
) -> list[_Object]:
    lines = read_text(request.storage, path, request.encoding).splitlines() if path else []
    objects = []
    for number, line in enumerate(lines, 1):
        if words := line.partition("#")[0].split():
            try:
                objects.append(_object([*map(float, words)], classes, pose, request.masks))
            except ValueError as error:
                where = request.storage.uri(path or "")
                raise SourceError(f"{where}, line {number}: {error}") from None
    return objects


def _object(numbers: list[float], classes: int, pose: tuple[int, int], masks: bool) -> _Object:
    label, *rest = numbers
    if not (label.is_integer() and 0 <= label < classes):
        raise ValueError(f"the class {label:g} is not one of 0 to {classes - 1}")
    is_box = len(rest) == 4 + pose[0] * pose[1]
    if not is_box and (pose[0] or len(rest) < 6 or len(rest) % 2):
        wanted = f"a box and {pose[0]} keypoints" if pose[0] else "a box or a polygon"
        raise ValueError(f"{len(rest)} numbers after the class are not {wanted}")
    if not all(abs(share) <= _MOST_SHARE for share in (rest[:4] if is_box else rest)):
        raise ValueError("coordinates must be shares of the image's sides, from 0 to 1")
    if is_box:
        x, y, width, height = rest[:4]
        corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        return _Object(int(label), corners, points=tuple(rest[4:]))
    corners = min(rest[::2]), min(rest[1::2]), max(rest[::2]), max(rest[1::2])
    return _Object(int(label), corners, json.dumps([rest]).encode() if masks else b"[]")


def _with_visibility(rows: list[tuple[float, ...]], count: int, numbers: int) -> np.ndarray:
    """Adds visibility where it is missing: a point is visible unless it lies at the origin."""
    points = np.array(rows).reshape(-1, count, numbers)
    return points if numbers == 3 else np.dstack([points, 2 * points.any(2)])
