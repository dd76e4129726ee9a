"""The objects of all images as one table, with a row for each image, whichever format held them."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from actors import blocks
from actors.kinds import boxes
from actors.kinds.objects import BOX_LABELS, BOXES, CROWD, KEYPOINTS, MASKS
from ingest.errors import SourceError
from ingest.sources.labels.classes import plain_name

BOX_FORMATS = "xywh", "xyxy", "cxcywh"
MOST_SHARE = 1.5
"""Boxes with no number above this count in shares of the image's sides."""
MOST_KEYPOINTS, _MOST_PADDING = 4096, 1 << 26

IMAGE_ID = "image_id"
SIZES = blocks.NOTES + BOXES
_ABOUT = b"about"
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}


@dataclass
class Annotations:
    """The objects of all images, end to end, image after image."""

    where: str
    counts: np.ndarray
    boxes: np.ndarray
    """Each object's x₀, y₀, x₁ and y₁."""
    labels: np.ndarray
    classes: list[str] | None
    image_ids: Sequence[int] | Sequence[str]
    crowd: np.ndarray | None = None
    sides: np.ndarray | None = None
    """Each image's height and width, or zeros."""
    is_relative: bool = False
    keypoints: np.ndarray | None = None
    mirrored: list[int] | None = None
    masks: list[bytes] | None = None
    """Each image's masks, as `actors.codecs.shapes.stored` gives them."""
    unmasked: int = 0
    """How many objects have no mask."""
    category_ids: list[Any] | None = None
    names: list[str] = field(default_factory=list)
    """The images' paths, as the annotations give them."""

    def table(self) -> pa.Table:
        count = len(self.counts)
        if self.masks is not None and self.unmasked == len(self.boxes) > 0:
            raise SourceError(f"{self.where} has boxes, but no masks; leave masks=True out")
        sides = np.zeros((count, 2), np.int64) if self.sides is None else self.sides
        if not (np.abs(sides) < 2**31).all():
            raise SourceError(f"{self.where} states an image's size that is no number of pixels")
        notes = [*np.array(sides.T, np.int64, order="C"), np.full(count, self.is_relative)]
        crowd = np.zeros(len(self.boxes)) if self.crowd is None else self.crowd
        columns = {
            BOXES: ragged(self.boxes.astype(np.float32).reshape(-1, 4), self.counts),
            BOX_LABELS: ragged(self.labels.astype(np.int32), self.counts),
            CROWD: ragged(crowd.astype(bool), self.counts),
            SIZES: pa.StructArray.from_arrays(notes, fields=list(boxes.NOTES)),
            IMAGE_ID: pa.array(self.image_ids, None if count else pa.int64()),
        }
        if self.masks is not None:
            columns[MASKS] = pa.array(self.masks, pa.large_binary())
        if self.keypoints is not None:
            columns[KEYPOINTS] = ragged(self.keypoints.astype(np.float32), self.counts)
        about = {name: getattr(self, name) for name in ("category_ids", "mirrored", "unmasked")}
        about |= {"classes": self.classes and [*map(plain_name, self.classes)], "names": self.names}
        return pa.table(columns, metadata={_ABOUT: json.dumps(about)})


def about(table: pa.Table) -> dict[str, Any]:
    return dict(json.loads(table.schema.metadata[_ABOUT]))


def ragged(values: np.ndarray, counts: np.ndarray) -> pa.Array:
    """Makes a `blocks.ARRAYS` column with `counts` rows in each cell, without a copy."""
    values, rows = np.ascontiguousarray(values), len(counts)
    each = values.itemsize * int(np.prod(values.shape[1:]))
    offsets = np.append(0, np.cumsum(counts)).astype(np.int64) * each
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(values.reshape(-1).view(np.uint8))]
    shapes = np.tile(np.array(values.shape, np.int32), (rows, 1))
    shapes[:, 0] = counts
    parts = [
        pa.Array.from_buffers(pa.large_binary(), rows, buffers),
        pa.ListArray.from_arrays(np.arange(rows + 1, dtype=np.int32) * values.ndim, shapes.ravel()),
        pa.repeat(values.dtype.str, rows),
    ]
    return pa.StructArray.from_arrays(parts, fields=list(blocks.ARRAYS))


def flat(column: pa.ChunkedArray, dtype: type) -> tuple[np.ndarray, np.ndarray]:
    """Returns the values and counts of a `ragged` column."""
    whole = blocks.whole(column)
    shapes = whole.field("shape")
    counts = shapes.values.to_numpy()[shapes.offsets.to_numpy()[:-1]]
    return blocks.BytesReader(whole.field("data")).span(0, len(whole)).view(dtype), counts


def relabelled(table: pa.Table, renumbered: np.ndarray) -> pa.Table:
    labels, counts = flat(table[BOX_LABELS], np.int32)
    column = ragged(renumbered[labels].astype(np.int32), counts)
    return table.set_column(table.column_names.index(BOX_LABELS), BOX_LABELS, column)


def box_flaws(corners: np.ndarray, limits: np.ndarray) -> dict[str, np.ndarray]:
    """Returns which boxes have each flaw. `limits` are their images' widths and heights."""
    starts, ends = corners[:, :2], corners[:, 2:]
    is_empty = (ends <= starts).any(1)
    is_outside = ((ends <= 0) | (starts >= limits)).any(1) & ~is_empty
    slack = 1e-3 * limits  # files round their coordinates
    reaches_out = ((starts < -slack) | (ends > limits + slack)).any(1) & ~is_empty & ~is_outside
    return {
        "have no area, and are left out": is_empty,
        "lie outside their image, and are left out": is_outside,
        "reach over their image's edge, and are clipped": reaches_out,
    }


def padded_keypoints(
    where: str, rows: Callable[[], Iterable[Sequence[float]]], count: int = 0
) -> np.ndarray:
    """Returns `count` keypoints for each object, or as many as the longest of `rows` has.

    An object with fewer gets zeros for the rest.
    """
    lengths = [*map(len, rows())]
    if not (count := count or max(lengths, default=0) // 3):
        raise SourceError(f"{where} has no keypoints; leave keypoints=True out")
    if count > MOST_KEYPOINTS or 3 * count * len(lengths) - sum(lengths) > _MOST_PADDING:
        raise SourceError(
            f"{where}: {count:,} keypoints for each object are over the limit of "
            f"{MOST_KEYPOINTS:,}, or those with fewer need over {_MOST_PADDING:,} zeros"
        )
    keypoints = np.zeros((len(lengths), 3 * count), np.float32)
    for at, numbers in enumerate(rows()):
        if len(numbers) % 3 or len(numbers) > 3 * count:
            raise SourceError(
                f"{where}: object {at} has {len(numbers)} numbers for {count} keypoints"
            )
        keypoints[at, : len(numbers)] = numbers
    return keypoints.reshape(-1, count, 3)


def corners_of(numbers: np.ndarray, form: str) -> np.ndarray:
    """Converts boxes from "xyxy", "xywh" or "cxcywh" to corners."""
    first, second = np.hsplit(np.asarray(numbers, float).reshape(-1, 4), 2)
    if form == "cxcywh":
        first = first - second / 2
    return np.hstack([first, second if form == "xyxy" else first + second])


def ids_from(names: Sequence[str]) -> list[int]:
    """Returns the files' stems if they are distinct numbers, as COCO's are, or else positions."""
    stems = [name.rpartition("/")[2].rpartition(".")[0] for name in names]
    numbers = [int(stem) for stem in stems if stem.isdecimal() and len(stem) < 19]
    return numbers if len({*numbers}) == len(names) else [*range(len(names))]


def counterparts(names: Sequence[str]) -> list[int]:
    """Pairs keypoints by left and right in their names, or by l and r as words."""

    def words(name: str) -> list[str]:
        return re.findall("[a-z]+|[0-9]+", re.sub("(?<=.)(?=[A-Z][a-z])", " ", str(name)).lower())

    def swapped(word: str) -> str:
        side = re.sub("left|right", lambda found: _OTHER_SIDE[found[0]], word)
        return _OTHER_SIDE.get(word, side)

    places = {tuple(words(name)): at for at, name in enumerate(names)}
    others = [tuple(map(swapped, words(name))) for name in names]
    return [
        at if other == tuple(words(names[at])) else places.get(other, at)
        for at, other in enumerate(others)
    ]
