"""The one way from parsed objects to a source, whichever tool wrote them."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from actors.codecs import shapes
from actors.kinds.objects import BOX_LABELS, BOXES
from ingest.errors import ConfigError, SourceError
from ingest.sources.catalog import Catalog
from ingest.sources.formats.detection.images import ImageFiles
from ingest.sources.labels import annotations
from ingest.sources.labels.classes import Labels, ids_among, make_labels, sorted_names
from ingest.sources.readers.files import FileCatalog, file_table, join
from ingest.sources.request import Request
from ingest.sources.wrappers.annotated import Annotated
from ingest.sources.wrappers.selection import Selection

NO_BOX = (np.nan,) * 4
_ANGLES = np.linspace(0, 2 * np.pi, 128, endpoint=False)
_CIRCLE = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])
_SQUARE = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])


class Object(NamedTuple):
    label: Any
    """A class's name or id."""
    corners: Sequence[float] = NO_BOX
    """The box as x₀, y₀, x₁, y₁. Without one, the class is the whole image's."""
    mask: Any = None
    """Polygons or run lengths, as `actors.codecs.shapes` reads them from JSON."""
    points: Sequence[float] = ()
    """The x, y and visibility of each keypoint."""
    crowd: bool = False
    group: Any = None
    """The number of its group. Polygons of one class and group are parts of one object."""


class ImageObjects(NamedTuple):
    objects: Sequence[Object] = ()
    sides: Sequence[float] = (0, 0)
    """The height and width that the file states."""
    unread: Sequence[str] = ()
    """The kind of each shape that is no object, such as a line."""


def around(points: Any) -> tuple[float, ...]:
    """Returns the corners of the box around these x and y."""
    points = np.array(points, float).reshape(-1, 2)
    if not len(points) or not np.isfinite(points).all():
        raise ValueError("a shape has no points, or a coordinate that is not a finite number")
    return (*points.min(0), *points.max(0))


def outline(corners: Sequence[float], degrees: float = 0, *, is_round: bool = False) -> np.ndarray:
    """Returns the points of a box, or of the ellipse in it, turned clockwise about its centre."""
    start, end = np.reshape(corners, (2, 2))
    angle = np.radians(degrees)
    turn = np.array([(np.cos(angle), np.sin(angle)), (-np.sin(angle), np.cos(angle))])
    points = (_CIRCLE if is_round else _SQUARE) * (end - start) / 2 @ turn + (start + end) / 2
    return np.asarray(points.round(6))


def turned(corners: Sequence[float], degrees: float) -> Sequence[float]:
    """Returns the upright box around a rotated one."""
    return around(outline(corners, degrees)) if degrees % 360 else corners


def polygon(label: Any, points: Any, group: Any = None) -> Object:
    return Object(label, around(points), [np.ravel(points).astype(float).tolist()], group=group)


def bitmap(label: Any, left: int, top: int, sides: Sequence[int], runs: list[int]) -> Object:
    """Makes an object from `runs`, which count zeros and ones in turn along a rectangle's rows."""
    mask = {"size": sides, "counts": runs, "corner": (top, left)}
    return Object(label, (left, top, left + sides[1], top + sides[0]), mask)


def with_parts_joined(objects: Iterable[Object]) -> list[Object]:
    found: dict[Any, Object] = {}
    for at, one in enumerate(objects):
        key = at if one.group is None else (one.label, one.group)
        if (first := found.setdefault(key, one)) is not one:
            first.mask.extend(one.mask)
            found[key] = first._replace(corners=around([first.corners, one.corners]))
    return [*found.values()]


def open_objects(
    request: Request,
    where: str,
    images: ImageFiles,
    by_image: Sequence[ImageObjects],
    classes: list[str] | None = None,
    keypoints: int = 0,
    **more: Any,
) -> Catalog:
    """Makes the catalog of these images and their objects.

    Without `classes`, the names that occur are the classes. `keypoints` is their stated number, and
    `more` are fields of `Annotations`.
    """
    objects = [one for image in by_image for one in image.objects]
    labels: Any = [one.label for one in objects]
    is_gathered = classes is None and not any(isinstance(label, int) for label in labels[:1])
    if is_gathered:
        classes = sorted_names(labels) or None
    if classes and any(isinstance(label, str) for label in labels[:1]):
        labels = ids_among(labels, classes)
    found = annotations.Annotations(
        where,
        np.array([len(image.objects) for image in by_image], np.int64),
        np.array([one.corners for one in objects]),
        np.array(labels),
        classes,
        annotations.ids_from(images.names),
        np.array([one.crowd for one in objects]),
        np.array([image.sides for image in by_image]).reshape(-1, 2).round(),
        **more,
    )
    if request.masks:
        texts = ([json.dumps(one.mask).encode() for one in image.objects] for image in by_image)
        found.masks = [*map(shapes.stored, texts)]
        found.unmasked = sum(not one.mask for one in objects)
    if request.keypoints:
        found.keypoints = annotations.padded_keypoints(
            where, lambda: (o.points for o in objects), keypoints
        )
    pairs = zip(images.names, by_image, strict=True)
    unread = [f"a {kind} in {name}" for name, image in pairs for kind in image.unread]
    ignored = request.leave_out(
        where,
        "shapes that cannot be read as objects",
        unread,
        remedy="pass label=False for the images alone, or ",
    )
    images = images._replace(ignored={**images.ignored, **ignored})
    catalog = annotated(request, where, images, found.table())
    catalog.has_gathered_classes = is_gathered and not request.classes
    return catalog


def annotated(request: Request, where: str, images: ImageFiles, table: pa.Table) -> Catalog:
    """Makes the catalog from the table of `Annotations`.

    If no object has a box, their classes become the images' labels.
    """
    if request.names_columns:
        raise ConfigError(f"{where} has objects, and no columns for image=, label= or columns=")
    root = join(images.root, "")
    labels = Labels()
    ignored = {**images.ignored}
    is_kept = np.array([name not in images.lost for name in images.names], bool)
    boxes, counts = annotations.flat(table[BOXES], np.float32)
    is_tag = np.isnan(boxes.reshape(-1, 4)).any(1) & (request.label != ())
    if is_tag.any() and is_tag.all():
        labels, is_labelled = _image_labels(request, where, table)
        unlabelled = [images.names[row] for row in np.flatnonzero(is_kept & ~is_labelled).tolist()]
        ignored |= request.leave_out(where, "images without a class", unlabelled)
        is_kept &= is_labelled
    elif is_tag.any():
        rows = np.searchsorted(counts.cumsum(), np.flatnonzero(is_tag), "right")
        tagged = [f"in {images.names[row]}" for row in rows]
        ignored |= request.leave_out(where, "classes without a box, among objects with one", tagged)
        empty = annotations.ragged(np.nan_to_num(boxes.reshape(-1, 4) * ~is_tag[:, None]), counts)
        table = table.set_column(table.column_names.index(BOXES), BOXES, empty)
    catalog: Catalog = FileCatalog(request, root, file_table(images.names), labels, ignored=ignored)
    if request.label != () and labels.values is None:
        catalog = Annotated(catalog, table, where, request)
    if not is_kept.any():
        raise SourceError(f"{where}: none of its images is in {request.storage.uri(root)}")
    return catalog if is_kept.all() else Selection(catalog, np.flatnonzero(is_kept))


def _image_labels(request: Request, where: str, table: pa.Table) -> tuple[Labels, np.ndarray]:
    """Returns a class for each image, or tags if one has several; and which have a label."""
    ids, counts = annotations.flat(table[BOX_LABELS], np.int32)
    ends = counts.cumsum()
    stored = annotations.about(table)["classes"]
    has_tags = bool(counts.max() > 1 or request.tags)
    column = (
        pa.ListArray.from_arrays(np.append(0, ends), ids) if has_tags else pa.array(ids[ends - 1])
    )
    labels = make_labels({"label": column}, request.classes, lambda _: where, stored_classes=stored)
    return labels, (counts > 0) | has_tags
