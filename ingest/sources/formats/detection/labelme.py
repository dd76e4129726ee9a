"""labelme: a JSON file of shapes for each image, beside it or in a folder of such files."""

import base64
import math
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from actors.codecs.pillow import decode_with_pillow
from ingest.sources.catalog import Catalog
from ingest.sources.discovery.location import Location
from ingest.sources.discovery.readings import Evidence, Format, Reading
from ingest.sources.discovery.walk import stem_of
from ingest.sources.formats.detection import images, objects
from ingest.sources.formats.detection.objects import ImageObjects, Object
from ingest.sources.request import Request
from ingest.storage import reading
from ingest.storage.documents import described_by, read_json

_SHAPES = re.compile(rb'"shapes"\s*:\s*\[')
_IGNORE = "__ignore__"


def _recognise(location: Location) -> Iterator[Reading]:
    if not images.wants_objects(location) or location.given:
        return
    pictures = location.find("images")
    notes = location.find("annotations", "labels", "json", "jsons")
    if pictures and notes and (sidecar := images.first_sidecar(pictures, notes, ".json", _SHAPES)):
        reason = f"{sidecar} holds labelme's shapes"
        opener = partial(_open, pictures, notes)
        yield Reading("labelme", Evidence.LAYOUT, reason, opener, pictures.split_folders.copy)
    elif location.request.split is None:
        sidecar = images.first_sidecar(location, location, ".json", _SHAPES)
        yield from images.beside_images(
            location, "labelme", sidecar, partial(_open, location, location)
        )


FORMAT = Format(("labelme",), _recognise)


def _open(pictures: Location, notes: Location) -> Catalog:
    request = pictures.request
    found, documents = images.paired(*images.of_split(pictures, notes), ".json")
    paths = [documents.get(stem_of(name)) for name in found.names]
    by_image = request.storage.map(partial(_parse, request), paths)
    return objects.open_objects(request, notes.where, found, by_image)


def _parse(request: Request, path: str | None) -> ImageObjects:
    if path is None:
        return ImageObjects()
    where = request.storage.uri(path)
    file = read_json(request.storage, path, request.encoding)
    with reading(where), described_by(where, "labelme's JSON"):
        found = [(shape.get("shape_type"), _object(shape)) for shape in file["shapes"]]
        shapes = objects.with_parts_joined(one for _, one in found if one)
        shapes = [one._replace(crowd=one.label == _IGNORE) for one in shapes]
        flags = [Object(name) for name, is_set in (file.get("flags") or {}).items() if is_set]
        sides = [float(file.get(side) or 0) for side in ("imageHeight", "imageWidth")]
        return ImageObjects(shapes + flags, sides, [kind for kind, one in found if not one])


def _object(shape: dict[str, Any]) -> Object | None:
    label = (shape["label"] or "").strip()
    points = shape["points"]
    group = shape.get("group_id")
    if not label:
        raise ValueError("a shape has no label")
    match shape.get("shape_type") or "polygon":
        case "polygon" | "oriented_rectangle" | "rotation":  # the last is X-AnyLabeling's
            return objects.polygon(label, points, group)
        case "rectangle":
            return objects.polygon(label, objects.outline(objects.around(points)), group)
        case "circle":
            (x, y), radius = points[0], math.dist(*points)
            corners = x - radius, y - radius, x + radius, y + radius
            return objects.polygon(label, objects.outline(corners, is_round=True), group)
        case "mask":
            pixels = decode_with_pillow(base64.b64decode(shape["mask"]), exif=False)[..., 0] > 0
            edges = np.flatnonzero(np.diff(pixels.ravel(), prepend=False))
            runs = np.diff([0, *edges, pixels.size]).tolist()
            return objects.bitmap(
                label, round(points[0][0]), round(points[0][1]), pixels.shape, runs
            )
    return None
