"""The column `objects` of Hugging Face's detection datasets, in files or in memory."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from actors import blocks
from actors.codecs import shapes
from actors.kinds.schema import LABEL
from ingest.errors import SourceError
from ingest.sources.catalog import Catalog
from ingest.sources.labels import columns
from ingest.sources.labels.annotations import (
    BOX_FORMATS,
    IMAGE_ID,
    MOST_SHARE,
    Annotations,
    corners_of,
)
from ingest.sources.labels.classes import ids_among, sorted_names
from ingest.sources.request import Request
from ingest.sources.split_names import summarise
from ingest.sources.wrappers.annotated import Annotated
from ingest.storage.documents import described_by

OBJECTS = "objects"
COLUMNS = OBJECTS, "height", "width", IMAGE_ID
_LEAST_FIT = 0.95
_BOXES = "bbox", "bboxes", "box", "boxes"
_CLASSES = "category", "categories", "label", "labels", "category_id", "class", "classes", "name"


def needed_columns(request: Request, schema: pa.Schema) -> list[str]:
    """Returns the columns that the objects take; none if the user asked for another label."""
    if OBJECTS not in schema.names or OBJECTS in request.columns or request.label == ():
        return []
    kind = schema.field(OBJECTS).type
    kind = getattr(kind, "value_type", kind)
    if not pa.types.is_struct(kind) or not columns.match(_BOXES, kind.names):
        return []
    is_asked = request.box_format or request.masks or request.keypoints
    if request.label and not is_asked:
        return []
    if not is_asked and (label := columns.match(columns.LABEL_NAMES, schema.names)):
        raise SourceError(
            f"the table has both {label!r} and {OBJECTS!r}. For the first, pass label={label!r}; "
            "for the objects, pass box_format="
        )
    return [name for name in COLUMNS if name in schema.names]


def with_objects(
    images: Catalog, request: Request, where: str, table: pa.Table, features: Mapping[str, Any]
) -> Catalog:
    """Adds the objects to a catalog of images.

    `table` has the `needed_columns`, and `features` is Hugging Face's description as JSON.
    """
    with described_by(where, "a table of objects"):
        found = _read(request, where, table, features.get(OBJECTS))
        catalog = Annotated(images, found.table(), where, request)
    is_named = _names_in(features.get(OBJECTS), _CLASSES)
    catalog.has_gathered_classes = bool(found.classes and not (request.classes or is_named))
    if LABEL in images.schema and images.classes:
        raise SourceError(f"{where} has classes for its images and for its objects; drop one")
    return catalog


def _read(request: Request, where: str, table: pa.Table, feature: Any) -> Annotations:
    fields = _by_field(blocks.whole(table[OBJECTS]))
    counts = fields[columns.match(_BOXES, fields) or ""][0]

    def values(*names: str, needed: bool = True) -> Any:
        if (name := columns.match(names, fields)) is None:
            if needed:
                raise ValueError(f"they have {summarise(fields, 20)}, but no {names[0]!r}")
            return None
        if (uneven := np.flatnonzero(fields[name][0] != counts)).size:
            raise ValueError(f"row {uneven[0]} has not as many of {name!r} as boxes")
        return fields[name][1]

    sides = None
    if {"height", "width"} <= {*table.column_names}:
        sides = np.column_stack([table[n].fill_null(0).to_numpy() for n in ("height", "width")])
    numbers = _rows(values(*_BOXES), "box")
    if numbers.size and numbers.shape[1] != 4:
        raise ValueError(f"a box has {numbers.shape[1]} numbers, not 4")
    numbers = numbers.reshape(-1, 4)
    is_relative = bool(numbers.size) and numbers.max() <= MOST_SHARE
    areas = values("area", needed=False)
    areas = None if areas is None or is_relative else areas.to_numpy(zero_copy_only=False)
    limits = np.inf if sides is None else np.where(sides, sides, np.inf)[:, ::-1].repeat(counts, 0)
    form = request.box_format or box_form(where, numbers, areas, 1 if is_relative else limits)
    labels, classes = _labels(values(*_CLASSES), _names_in(feature, _CLASSES))
    crowd = values("iscrowd", "is_crowd", "crowd", needed=False)
    has_ids = IMAGE_ID in table.column_names and not table[IMAGE_ID].null_count
    found = Annotations(
        where,
        counts,
        corners_of(numbers, form),
        labels,
        classes,
        table[IMAGE_ID].to_pylist() if has_ids else range(len(table)),
        None if crowd is None else crowd.cast(pa.bool_()).fill_null(False).to_numpy(False),
        sides,
        is_relative,
    )
    if request.masks:
        masks = values("segmentation", "segmentations")
        ends = counts.cumsum().tolist()
        found.masks = []
        for count, end in zip(counts.tolist(), ends, strict=True):
            own = masks.slice(end - count, count).to_pylist()
            found.masks.append(shapes.stored([json.dumps(one).encode() for one in own]))
            found.unmasked += sum(not one for one in own)
    if request.keypoints:
        points = _rows(values("keypoints"), "set of keypoints")
        found.keypoints = points.reshape(len(points), points.shape[1] // 3, 3)
    return found


def _by_field(column: pa.Array) -> dict[str, tuple[np.ndarray, pa.Array]]:
    """Returns each field's counts and values, from lists of structs or a struct of lists."""

    def counts(lists: pa.Array) -> np.ndarray:
        return np.asarray(lists.value_lengths().fill_null(0), np.int64)

    if pa.types.is_struct(column.type):
        named = zip(column.type.names, column.flatten(), strict=True)
        return {n: (counts(v), v.flatten()) for n, v in named if hasattr(v, "value_lengths")}
    objects = column.flatten()
    named = zip(objects.type.names, objects.flatten(), strict=True)
    return {name: (counts(column), values) for name, values in named}


def _rows(lists: pa.Array, what: str) -> np.ndarray:
    try:
        rows = np.array(lists.to_pylist(), float).reshape(len(lists), -1 if len(lists) else 0)
    except ValueError:
        raise ValueError(f"not every {what} has as many numbers") from None
    if not np.isfinite(rows).all():
        raise ValueError(f"a {what} is missing, or has a coordinate that is not a finite number")
    return rows


def box_form(where: str, numbers: np.ndarray, areas: np.ndarray | None, limits: Any) -> str:
    """Finds the one format in which the boxes fit their images and areas."""
    fitting, exact = [], []
    for form in BOX_FORMATS if np.all(limits == 1) else BOX_FORMATS[:2]:
        starts, ends = np.hsplit(corners_of(numbers, form), 2)
        fits = ((starts <= ends) & (starts >= -0.02 * limits) & (ends <= 1.02 * limits)).all(1)
        if fits.sum() >= _LEAST_FIT * len(fits):
            fitting.append(form)
        if areas is not None:
            agrees = np.isclose((ends - starts).prod(1), areas, rtol=0.01, atol=1)
            if agrees.sum() >= _LEAST_FIT * len(agrees):
                exact.append(form)
    if len(forms := exact or fitting) == 1 or not len(numbers):
        return (forms or BOX_FORMATS)[0]
    raise SourceError(
        f"{where}: the box {numbers[0].round(3).tolist()} could be "
        f"{' or '.join(map(repr, forms or BOX_FORMATS))}; say which with box_format=, or pass "
        "label=False for the images alone"
    )


def _names_in(feature: Any, fields: Collection[str], is_inside: bool = False) -> list[str] | None:
    """Returns the names of these fields' `ClassLabel`, however `datasets` has nested it."""
    if isinstance(feature, dict) and is_inside and isinstance(feature.get("names"), list):
        return [*map(str, feature["names"])]
    parts: Any = enumerate(feature) if isinstance(feature, list) else ()
    parts = feature.items() if isinstance(feature, dict) else parts
    found = (_names_in(part, fields, is_inside or key in fields) for key, part in parts)
    return next(filter(None, found), None)


def _labels(values: pa.Array, names: list[str] | None) -> tuple[np.ndarray, list[str] | None]:
    if values.null_count:
        raise ValueError("an object has no class")
    if not len(values) or pa.types.is_integer(values.type):
        labels = np.array(values.to_pylist(), np.int64)
        if (odd := labels[(labels < 0) | (labels >= (len(names) if names else 2**31))]).size:
            raise ValueError(f"an object has the class {odd[0]}, which is not among the classes")
        return labels, names
    names = sorted_names(found := [*map(str, values.to_pylist())])
    return ids_among(found, names), names
