"""CVAT for images: one XML file with an element for each image, and its shapes within that."""

import posixpath
import re
from collections.abc import Iterator
from functools import partial
from xml.etree.ElementTree import Element

from ingest.errors import SourceError
from ingest.sources.catalog import Catalog
from ingest.sources.discovery import split_columns
from ingest.sources.discovery.location import Location
from ingest.sources.discovery.readings import Evidence, Format, Reading
from ingest.sources.discovery.shard_lists import splits_named
from ingest.sources.formats.detection import images, objects
from ingest.sources.formats.detection.classes import with_shared_classes
from ingest.sources.formats.detection.objects import ImageObjects, Object
from ingest.sources.labels.annotations import counterparts
from ingest.sources.labels.classes import joined_lists, sorted_names
from ingest.sources.request import Request
from ingest.sources.split_names import match_split, summarise
from ingest.storage.documents import described_by, read_xml

_START = re.compile(rb"<annotations>\s*<(version|meta|image|track)\b")
_MOST_FILES = 16
"""A folder with more XML files than this is taken to have one for each image."""


def _recognise(location: Location) -> Iterator[Reading]:
    if not images.wants_objects(location):
        return
    for folder in filter(None, (location, location.find("annotations"))):
        paths = [file.path for file in location.given] or [*map(folder.join, folder.files)]
        paths = [path for path in paths if path.lower().endswith(".xml")]
        files = location.storage.files(paths) if len(paths) <= _MOST_FILES else []
        if found := {
            posixpath.basename(file.path): file.path
            for file in files
            if _START.search(folder.head([file]).replace(b"\0", b""))
        }:
            reason = f"{min(found)!r} holds CVAT's annotations"
            opener = partial(_open, location, found)
            splits = partial(_splits, location.request, found)
            if not location.of_split or match_split(location.request.split or "", splits([*found])):
                yield Reading(
                    "cvat", Evidence.DESCRIPTION, reason, opener, partial(splits, [*found])
                )


FORMAT = Format(("cvat",), _recognise)


def _read(request: Request, path: str) -> Element:
    return read_xml(request.storage, path, request.encoding)


def _splits(request: Request, paths: dict[str, str], names: list[str]) -> list[str]:
    """Returns the splits in the files' names, or else the subsets of a project."""
    pictures = (image for name in names for image in _read(request, paths[name]).findall("image"))
    return [*(splits_named(names) or {image.get("subset", "") for image in pictures} - {""})]


def _open(location: Location, paths: dict[str, str]) -> Catalog:
    request, names = split_columns.chosen_files(
        location.request, [*paths], location.where, lambda _: []
    )
    if len(names) > 1:
        raise SourceError(
            f"{location.where}: the annotations could be {summarise(names)}; open one"
        )
    path = paths[names[0]]
    where, tree = request.storage.uri(path), _read(request, path)
    if tree.find("track") is not None:
        raise SourceError(
            f"{where} holds CVAT's tracks through a video. Export them as 'CVAT for images', or "
            "for the images alone open their folder with label=False"
        )
    with described_by(where, "CVAT's XML"):
        pictures = sorted(tree.findall("image"), key=lambda image: image.attrib["name"])
        subsets = [image.get("subset", "") for image in pictures]
        rows, ignored = split_columns.chosen_rows(
            request,
            subsets if any(subsets) else [],
            where,
            lambda row: pictures[row].attrib["name"],
        )
        pictures = pictures if rows is None else [pictures[row] for row in rows]
        # A project's export has a folder for each subset.
        ways = [posixpath.join(one.get("subset", ""), one.attrib["name"]) for one in pictures]
        by_image, classes = [*map(_objects, pictures)], _classes(tree)
        skeletons = {
            (*(p.attrib["label"] for p in s.findall("points")),) for s in tree.iter("skeleton")
        }
    split = min(splits_named(names), default="")
    found = images.locate(request, where, images.usual_folders(request, path, split), ways)
    is_alone = (len(paths) == 1 and rows is None) or (split and split in found.root)
    found = found._replace(ignored=ignored)
    found = images.accounted(request, where, found, not location.given if is_alone else None)
    orders = {(*counterparts(points),) for points in skeletons}
    request = with_shared_classes(request, path, classes, lambda p: _classes(_read(request, p)))
    mirrored = [*orders.pop()] if len(orders) == 1 else []
    return objects.open_objects(request, where, found, by_image, classes, mirrored=mirrored)


def _classes(tree: Element) -> list[str]:
    """Returns the task's labels, less those of a skeleton's points, and any others that occur."""
    labels = (one for one in tree.iterfind("meta//labels/label") if not one.findtext("parent"))
    used = sorted_names(shape.get("label", "") for shape in tree.iterfind("image/*"))
    return joined_lists(
        "CVAT's labels", [[*dict.fromkeys(one.findtext("name", "") for one in labels)], used]
    )


def _objects(image: Element) -> ImageObjects:
    found = [(shape.tag, _object(shape)) for shape in image]
    return ImageObjects(
        objects.with_parts_joined(one for _, one in found if one),
        [float(image.get(side) or 0) for side in ("height", "width")],
        [f"<{kind}>" for kind, one in found if not one],
    )


def _object(shape: Element) -> Object | None:
    label = shape.attrib["label"]
    degrees = float(shape.get("rotation", 0))

    def numbers(*names: str) -> list[float]:
        return [float(n) for name in names for n in re.split("[,;]", shape.attrib[name])]

    match shape.tag:
        case "box":
            return Object(label, objects.turned(numbers("xtl", "ytl", "xbr", "ybr"), degrees))
        case "polygon":
            return objects.polygon(label, numbers("points"), shape.get("group_id"))
        case "ellipse":
            x, y, across, down = numbers("cx", "cy", "rx", "ry")
            corners = x - across, y - down, x + across, y + down
            return objects.polygon(label, objects.outline(corners, degrees, is_round=True))
        case "mask":
            left, top, height, width, *runs = map(
                int, numbers("left", "top", "height", "width", "rle")
            )
            return objects.bitmap(label, left, top, (height, width), runs)
        case "skeleton":
            points = [*map(_keypoint, shape.findall("points"))]
            present = [point[:2] for point in points if point[2]] or [(0, 0)]
            return Object(label, objects.around(present), points=[n for p in points for n in p])
    return Object(label) if shape.tag == "tag" else None


def _keypoint(point: Element) -> tuple[float, float, int]:
    x, y = map(float, point.attrib["points"].split(","))
    return (0, 0, 0) if point.get("outside") == "1" else (x, y, 2 - int(point.get("occluded", 0)))
