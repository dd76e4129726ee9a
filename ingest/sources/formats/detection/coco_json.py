"""Reads a COCO file, a few thousand objects at a time. Masks stay compressed JSON until used."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, pairwise
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import Raw

from actors.codecs import shapes
from ingest.sources.formats.detection.objects import NO_BOX, around, turned
from ingest.sources.labels.annotations import (
    Annotations,
    corners_of,
    counterparts,
    padded_keypoints,
)
from ingest.sources.request import Request
from ingest.storage import reading
from ingest.storage.documents import described_by, read_utf8

Id = int | str
_OBJECTS_AT_ONCE = 4096
_ABSENT = Raw(b"[]")
_TEXT_OR_NAN = re.compile(rb'("(?:[^"\\]|\\.)*+"?)|NaN|-?Infinity')


class _Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str = ""
    coco_url: str | None = None
    height: float | None = None
    width: float | None = None


class _Category(msgspec.Struct):
    id: Id
    name: str | int
    keypoints: list[str | int] | None = None
    supercategory: Any = None


class _Categories(msgspec.Struct):
    categories: list[_Category]


class _File(_Categories):
    images: list[_Image]
    annotations: list[Raw] = []


class _Object(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: tuple[float, ...] | None = None
    iscrowd: int | bool | None = 0
    segmentation: Raw = _ABSENT
    keypoints: Raw = _ABSENT
    attributes: Any = None
    """CVAT notes a box's rotation here."""


class _Caption(msgspec.Struct, gc=False):
    image_id: Id
    caption: str


class _Captions(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Caption]


_decode_object = msgspec.json.Decoder(_Object, strict=False).decode
_decode_numbers = msgspec.json.Decoder(list[float] | None).decode


def read(request: Request, path: str) -> Annotations:
    where = request.storage.uri(path)
    with reading(where), described_by(where, "COCO's annotations"):
        return _read(request, where, *_parsed(request, path, _File))


def read_classes(request: Request, path: str) -> list[str]:
    with described_by(request.storage.uri(path), "COCO's annotations"):
        return _class_names(_parsed(request, path, _Categories)[1].categories)


def read_captions(request: Request, path: str) -> tuple[list[str], list[list[str]], np.ndarray]:
    """Returns the images' names in order, each one's captions, and its stated size."""
    with described_by(request.storage.uri(path), "COCO's captions"):
        data = read_utf8(request.storage, path, request.encoding)
        file = msgspec.json.decode(data, type=_Captions)
        images = sorted(file.images, key=_name_of)
        row_of = _places("image", images)
        texts = [list[str]() for _ in images]
        for entry in file.annotations:
            if entry.image_id not in row_of:
                raise ValueError(f"a caption has the unknown image id {entry.image_id!r}")
            texts[row_of[entry.image_id]].append(entry.caption)
        return [*map(_name_of, images)], texts, _sides(images)


def _sides(images: list[_Image]) -> np.ndarray:
    return np.array([(image.height or 0, image.width or 0) for image in images]).reshape(-1, 2)


def _parsed(request: Request, path: str, form: type[_Categories]) -> tuple[memoryview, Any]:
    """Returns the file's text and its content, with the categories in the order of their ids."""
    data = read_utf8(request.storage, path, request.encoding)
    try:
        file = msgspec.json.decode(data, type=form, strict=False)
    except msgspec.DecodeError:  # Python writes NaN, which JSON does not have
        data = memoryview(_TEXT_OR_NAN.sub(lambda found: found[1] or b"null", data))
        file = msgspec.json.decode(data, type=form, strict=False)
    file.categories.sort(key=lambda c: (len(str(c.id).lstrip("-")), str(c.id)))
    return data, file


def _class_names(categories: list[_Category]) -> list[str]:
    """Returns the classes' names. Roboflow's first category is a heading, and may repeat one."""
    names = [str(category.name) for category in categories]
    if names and names[0] in names[1:] and categories[-1].supercategory == names[0]:
        names[0] += " (supercategory)"
    return names


def _read(request: Request, where: str, data: memoryview, file: _File) -> Annotations:
    images = sorted(file.images, key=_name_of)
    categories = file.categories
    row_of, label_of = _places("image", images), _places("category", categories)
    count = len(file.annotations)
    points = max((len(c.keypoints or ()) for c in categories), default=0)
    rows, labels = np.empty((2, count), np.int32)
    crowd, boxes = np.empty(count, bool), np.empty((count, 4), np.float32)
    masks = np.zeros((count if request.masks else 0, 2), np.int64)
    poses = np.zeros((count if request.keypoints else 0, 2), np.int64)
    for start in range(0, count, _OBJECTS_AT_ONCE):
        part = slice(start, start + _OBJECTS_AT_ONCE)
        objects = _decoded(file.annotations[part], start)
        file.annotations[part] = [_ABSENT] * len(objects)
        rows[part] = _looked_up(row_of, "image_id", objects)
        labels[part] = _looked_up(label_of, "category_id", objects)
        crowd[part] = [bool(one.iscrowd) for one in objects]
        numbers = np.fromiter(chain.from_iterable(one.bbox or () for one in objects), float)
        boxes[part] = corners_of(numbers, "xywh")
        if request.masks:
            masks[part] = _spans(data, [one.segmentation for one in objects])
        if request.keypoints:
            poses[part] = _spans(data, [one.keypoints for one in objects])
    del row_of, file
    order = np.argsort(rows, kind="stable")
    counts = np.bincount(rows, minlength=len(images))
    ids: list[Any] = [image.id for image in images]
    found = Annotations(
        where,
        counts,
        boxes[order],
        labels[order],
        _class_names(categories),
        ids if all(isinstance(i, int) and abs(i) < 2**63 for i in ids) else [*map(str, ids)],
        crowd[order],
        _sides(images),
        category_ids=[category.id for category in categories],
        names=[*map(_name_of, images)],
    )
    del images, boxes
    if request.masks:
        spans = pairwise([0, *counts.cumsum().tolist()])
        found.masks = [shapes.stored([*_texts(data, masks[order[a:b]])]) for a, b in spans]
        found.unmasked = int((np.diff(masks) <= len("null")).sum())
    if request.keypoints:
        found.keypoints = padded_keypoints(
            where, lambda: (_decode_numbers(pose) or () for pose in _texts(data, poses)), points
        )[order]
        found.mirrored = _mirrored(categories, found.keypoints.shape[1])
    return found


def _name_of(image: _Image) -> str:
    if name := image.file_name or "/".join((image.coco_url or "").split("/")[-2:]):
        return name.replace("\\", "/")
    raise ValueError(f"the image {image.id!r} has no file_name")


def _places(kind: str, entries: Sequence[_Image | _Category]) -> dict[Id, int]:
    """Maps ids to positions.

    Some tools write an id as text in one list, and as a number in another.
    """
    places: dict[Id, int] = {}
    for at, entry in enumerate(entries):
        if places.setdefault(str(entry.id), at) != at:
            raise ValueError(f"the {kind} id {entry.id!r} occurs twice")
        if str(entry.id).isdecimal():
            places.setdefault(int(entry.id), at)
    return places | {entry.id: at for at, entry in enumerate(entries)}


def _decoded(entries: Iterable[Raw], start: int) -> list[_Object]:
    objects: list[_Object] = []
    try:
        for one in map(_decode_object, entries):
            if one.attributes or not one.bbox or len(one.bbox) != 4 or not one.bbox[2]:
                x, y, right, bottom = _corners(one)
                one.bbox = x, y, right - x, bottom - y
            objects.append(one)
    except (ValueError, TypeError) as error:
        raise ValueError(f"annotations[{start + len(objects)}]: {error}") from None
    return objects


def _corners(one: _Object) -> Sequence[float]:
    """Returns the upright box, which lies around the mask or the keypoints if none is given."""
    if one.bbox and len(one.bbox) != 4:
        raise ValueError(f"its bbox has {len(one.bbox)} numbers, not 4")
    if one.bbox and any(one.bbox):
        x, y, width, height = one.bbox
        degrees = one.attributes.get("rotation") if isinstance(one.attributes, dict) else None
        return turned(
            (x, y, x + width, y + height), degrees if isinstance(degrees, int | float) else 0
        )
    points = np.reshape(_decode_numbers(one.keypoints) or [], (-1, 3))
    if corners := shapes.corners_around(one.segmentation):
        return corners
    return around(points[points[:, 2] > 0, :2]) if points[:, 2].any() else one.bbox or NO_BOX


def _looked_up(places: Mapping[Id, int], field: str, objects: list[_Object]) -> list[int]:
    try:
        return [*map(places.__getitem__, map(attrgetter(field), objects))]
    except KeyError as error:
        raise ValueError(f"an annotation has the {field} {error}, which is not listed") from None


def _spans(data: memoryview, values: list[Raw]) -> np.ndarray:
    """Finds where the masks lie in the file, which takes a sixth of the memory of keeping them."""
    starts = np.array([pa.py_buffer(value).address for value in values])
    lengths = np.array([0 if value is _ABSENT else len(value) for value in values])
    return np.column_stack([starts, starts + lengths]) - pa.py_buffer(data).address


def _texts(data: memoryview, spans: np.ndarray) -> Iterator[memoryview | bytes]:
    return (data[start:end] if start < end else b"[]" for start, end in spans.tolist())


def _mirrored(categories: list[_Category], count: int) -> list[int] | None:
    """Pairs left and right points: None if the categories name none, and empty if they disagree."""
    orders = {
        (*counterparts([*map(str, category.keypoints)]), *range(len(category.keypoints), count))
        for category in categories
        if category.keypoints
    }
    return None if not orders else [*orders.pop()] if len(orders) == 1 else []
