"""A table with a row for each box, or with Hugging Face's column `objects`."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ingest.errors import SourceError
from ingest.sources.catalog import Catalog
from ingest.sources.discovery.walk import Paths
from ingest.sources.formats.detection import images, objects, objects_column
from ingest.sources.formats.manifest.box_columns import OBJECTS, coordinates
from ingest.sources.formats.manifest.samples import Manifest
from ingest.sources.formats.manifest.sheets import FLAGS
from ingest.sources.labels import annotations, columns
from ingest.sources.labels.classes import distinct
from ingest.storage.documents import described_by

_CLASSES = (
    *("class", "class_name", "label", "label_name", "labelname", "category", "category_name"),
    *("labels", "classname", "name", "class_id", "category_id", "label_id", "cls"),
)
_CROWD = "iscrowd", "is_crowd", "isgroupof", "difficult"
_SIDES = [(side, f"image_{side}", f"img_{side}") for side in ("height", "width")]
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_NO_NUMBER = pa.array(["", "nan", "NaN", "NA", "null"], pa.large_string())


def open_boxes(manifest: Manifest, is_whole: bool, is_guess: bool) -> Catalog:
    """Opens a sample for each image. The last two arguments are those of `Manifest.open`."""
    if OBJECTS in manifest.names:
        return _open_nested(manifest, is_whole, is_guess)
    request, where, rows = manifest.request, manifest.where, manifest.rows
    names, form = coordinates(manifest.names, request.box_format)
    others = [name for name in manifest.other_columns if name not in names]
    label = columns.match(request.label or (*_CLASSES, "5"), others)
    crowd, *sides = (columns.match(usual, others) for usual in (_CROWD, *_SIDES))
    if request.label and not label:
        raise SourceError(f"{where} has no column {request.label[0]!r} for label=")
    table = manifest.with_columns([*names, *filter(None, (crowd, *sides))], label)
    if is_whole:
        manifest.account_for_unlisted(is_guess)
    paths = manifest.images.take(rows)
    files = paths.unique().sort()
    image_of = pc.index_in(paths, files).to_numpy()
    stated = np.zeros((len(files), 2))
    if all(sides):
        stated[image_of] = np.column_stack([_numbers(table, name or "")[rows] for name in sides])
    numbers = _boxes(table, names)[rows]
    order = np.argsort(image_of, kind="stable")
    order = order[~np.isnan(numbers[order]).all(1)]  # a row without numbers lists an empty image
    numbers, image_of, rows = numbers[order], image_of[order], rows[order]
    for row in rows[np.isnan(numbers).any(1)][:1]:
        raise SourceError(f"{manifest.name_row(row)}: its box has not all four numbers")
    is_relative = bool(numbers.size) and numbers.max() <= annotations.MOST_SHARE
    limits = 1 if is_relative else np.where(stated > 0, stated, np.inf)[image_of, ::-1]
    form = form or objects_column.box_form(where, numbers, None, limits)
    ids, classes = (
        _labels(table, label, rows) if request.label != () else (np.zeros(len(rows)), None)
    )
    found = images.ImageFiles(manifest.root.path, [*Paths(files)], manifest.ignored)
    marks, mark_of = distinct(table.texts(crowd).take(rows)) if crowd else ([""], rows * 0)
    described = annotations.Annotations(
        where,
        np.bincount(image_of, minlength=len(files)),
        annotations.corners_of(numbers, form),
        ids,
        classes,
        annotations.ids_from(found.names),
        np.array([FLAGS.get(mark.lower(), 0) for mark in marks])[mark_of],
        np.nan_to_num(stated).round(),
        is_relative,
    )
    request = replace(request, image=None, label=() if request.label == () else None)
    return objects.annotated(
        request, where, images.accounted(request, where, found), described.table()
    )


def _labels(
    table: Manifest, name: str | None, rows: np.ndarray
) -> tuple[np.ndarray, list[str] | None]:
    if name is None or not len(rows):
        others = [n for n in table.other_columns if re.search("class|label|categ|species", n, re.I)]
        if others and len(rows):
            raise SourceError(
                f"{table.where}: if the boxes' classes are {others[0]!r}, pass that as label=, "
                "and box_format=. For the images alone, pass label=False"
            )
        return np.zeros(len(rows)), table.request.classes or ["object"]
    labels = table.labels_of(rows)
    ids = labels.values
    if ids is None or ids.ndim > 1 or (ids % 1).any() or not 0 <= ids.min() <= ids.max() < 2**31:
        raise SourceError(
            f"{table.where}: {name!r} must hold a class's name or id for each box. "
            "For the images alone, pass label=False"
        )
    return ids, labels.classes


def _boxes(table: Manifest, names: list[str]) -> np.ndarray:
    if len(names) == 4:
        return np.column_stack([_numbers(table, name) for name in names])
    cells = pc.split_pattern_regex(pc.utf8_trim(table.texts(names[0]), "[]() "), r"[\s,;]+")
    lengths = cells.value_lengths().to_numpy()
    is_blank = pc.equal(pc.list_element(cells, 0), "")
    for row in np.flatnonzero((lengths != 4) & ~np.asarray(is_blank))[:1]:
        raise SourceError(
            f"{table.name_row(row)}: {names[0]!r} must hold the four numbers of one box. For the "
            "images alone, pass label=False"
        )
    cells = pc.if_else(is_blank, pa.scalar([""] * 4, cells.type), cells)
    return np.column_stack([_numbers(table, names[0], pc.list_element(cells, n)) for n in range(4)])


def _numbers(table: Manifest, name: str, cells: pa.Array | None = None) -> np.ndarray:
    """Converts cells to numbers, with NaN for an empty one."""
    cells = table.texts(name) if cells is None else cells
    # A comma is a decimal one, unless it could group thousands.
    cells = pc.replace_substring_regex(
        cells, r"^(-?0),(\d+)$|^(-?\d+),(\d\d?|\d{4,})$", r"\1\3.\2\4"
    )
    cells = pc.if_else(pc.is_in(cells, _NO_NUMBER), None, cells)
    if (row := pc.index(pc.match_substring_regex(cells, _NUMBER), False).as_py()) >= 0:
        raise SourceError(
            f"{table.name_row(row)}: {name!r} is {cells[row].as_py()!r:.40}, not a plain number"
        )
    return np.asarray(cells.cast(pa.float64()).fill_null(np.nan))


def _open_nested(manifest: Manifest, is_whole: bool, is_guess: bool) -> Catalog:
    request, where, rows = manifest.request, manifest.where, manifest.rows
    names = [name for name in objects_column.COLUMNS if name in manifest.names]
    table = manifest.with_columns(names)
    with described_by(where, "a table of objects"):
        nested = pa.table({name: table.values(name) for name in names}).take(rows)
    unread = [name for name in manifest.chosen.labels if name != OBJECTS]
    schema = pa.schema([*nested.schema, *((name, pa.null()) for name in unread)])
    if not objects_column.needed_columns(request, schema):
        return manifest.open(is_whole, is_guess)
    pictures = table.open(is_whole, is_guess)
    return objects_column.with_objects(pictures, request, where, nested, {})
