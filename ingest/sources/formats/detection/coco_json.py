"""Reads a COCO file, a few thousand objects at a time. Masks stay compressed JSON until used."""

import codecs
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, pairwise
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import Raw

from actors.codecs import shapes
from ingest.errors import SourceError
from ingest.sources.labels.annotations import Annotations, corners_of, counterparts
from ingest.sources.request import Request
from ingest.storage import File, reading
from ingest.storage.documents import described_by

Id = int | str
_OBJECTS_AT_ONCE, _BYTES_AT_ONCE = 4096, 8 << 20
_ABSENT = Raw(b"[]")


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


class _File(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[Raw] = []


class _Object(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: tuple[float, float, float, float]
    iscrowd: int | bool | None = 0
    segmentation: Raw = _ABSENT
    keypoints: Raw = _ABSENT


_decode_object = msgspec.json.Decoder(_Object, strict=False).decode
_decode_numbers = msgspec.json.Decoder(list[float] | None).decode


def read(request: Request, file: File) -> Annotations:
    where = request.storage.uri(file.path)
    with reading(where):
        data = np.empty(file.size, np.uint8).data
        for at in range(0, file.size, _BYTES_AT_ONCE):  # or the parts would double its memory
            length = min(_BYTES_AT_ONCE, file.size - at)
            data[at : at + length] = request.storage.fetch(file, at, length).cast("B")
    with described_by(where, "COCO's annotations"):
        if (encoding := json.detect_encoding(bytes(data[:4]))) != "utf-8":
            data = memoryview(codecs.decode(data, encoding).encode())
        return _read(request, where, data)


def _read(request: Request, where: str, data: memoryview) -> Annotations:
    file = msgspec.json.decode(data, type=_File, strict=False)
    images = sorted(file.images, key=lambda image: os.fsencode(_name_of(image)))
    categories = sorted(file.categories, key=lambda c: (len(str(c.id).lstrip("-")), str(c.id)))
    row_of, label_of = _places("image", images), _places("category", categories)
    count, points = (
        len(file.annotations),
        max((len(c.keypoints or ()) for c in categories), default=0),
    )
    rows, labels = np.empty((2, count), np.int32)
    crowd, boxes = np.empty(count, bool), np.empty((count, 4), np.float32)
    masks, poses = (
        np.zeros((count * asked, 2), np.int64) for asked in (request.masks, request.keypoints)
    )
    for start in range(0, count, _OBJECTS_AT_ONCE):
        part = slice(start, start + _OBJECTS_AT_ONCE)
        objects = _decoded(file.annotations[part], start)
        file.annotations[part] = [_ABSENT] * len(objects)
        rows[part] = _looked_up(row_of, "image_id", objects)
        labels[part] = _looked_up(label_of, "category_id", objects)
        crowd[part] = [bool(one.iscrowd) for one in objects]
        numbers = np.fromiter(chain.from_iterable(one.bbox for one in objects), float)
        boxes[part] = corners_of(numbers, "xywh")
        if request.masks:
            masks[part] = _spans(data, [one.segmentation for one in objects])
        if request.keypoints:
            poses[part] = _spans(data, [one.keypoints for one in objects])
    del row_of, file
    order, counts = np.argsort(rows, kind="stable"), np.bincount(rows, minlength=len(images))
    ids: list[Any] = [image.id for image in images]
    found = Annotations(
        where,
        counts,
        boxes[order],
        labels[order],
        [str(category.name) for category in categories],
        ids if all(isinstance(i, int) and abs(i) < 2**63 for i in ids) else [*map(str, ids)],
        crowd[order],
        np.array([(image.height or 0, image.width or 0) for image in images]).reshape(-1, 2),
        category_ids=[category.id for category in categories],
        names=[*map(_name_of, images)],
    )
    del images, boxes
    if request.masks:
        spans = pairwise([0, *counts.cumsum().tolist()])
        found.masks = [shapes.stored([*_texts(data, masks[order[a:b]])]) for a, b in spans]
        found.unmasked = int((np.diff(masks) <= len("null")).sum())
    if request.keypoints:
        found.keypoints = _keypoints(where, data, poses, points)[order]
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
        objects.extend(map(_decode_object, entries))
    except msgspec.ValidationError as error:
        raise ValueError(f"annotations[{start + len(objects)}]: {error}") from None
    return objects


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


def _keypoints(where: str, data: memoryview, poses: np.ndarray, named: int) -> np.ndarray:
    """Reads the keypoints. An object with fewer points than others has zeros for the rest."""
    lengths = (len(_decode_numbers(pose) or ()) for pose in _texts(data, poses))
    count = named or max(lengths, default=0) // 3
    if not count:
        raise SourceError(f"{where} has no keypoints; leave keypoints=True out")
    keypoints = np.zeros((len(poses), 3 * count), np.float32)
    for at, pose in enumerate(_texts(data, poses)):
        numbers = _decode_numbers(pose) or ()
        if len(numbers) % 3 or len(numbers) > 3 * count:
            raise ValueError(f"annotations[{at}] has {len(numbers)} numbers for {count} keypoints")
        keypoints[at, : len(numbers)] = numbers
    return keypoints.reshape(-1, count, 3)


def _mirrored(categories: list[_Category], count: int) -> list[int] | None:
    """Pairs left and right points: None if the categories name none, and empty if they disagree."""
    orders = {
        (*counterparts([*map(str, category.keypoints)]), *range(len(category.keypoints), count))
        for category in categories
        if category.keypoints
    }
    return None if not orders else [*orders.pop()] if len(orders) == 1 else []
