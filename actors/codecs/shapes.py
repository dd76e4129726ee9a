"""Rasterises COCO's polygons and run lengths. Only the rectangle around an object is kept."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import msgspec
import numpy as np
import pyarrow as pa

from actors.blocks.failures import BadSample, check_size
from actors.operations import Sides
from actors.process import memory

_CODEC = pa.Codec("zstd", 1)
_FARTHEST = 4
"""How many of the image's long sides a point may lie away. Rasterising covers the outline."""
_MOST_OUTLINE, _MOST_PARTS = 1 << 23, 4096
_OUTLINE_BYTES = 80
"""What pycocotools allocates for each pixel of an outline. It crashes if that fails."""


class Patch(NamedTuple):
    top: int
    left: int
    pixels: np.ndarray
    """Zeros and ones, as uint8."""


class Runs(msgspec.Struct):
    size: tuple[int, int]
    counts: str | list[int]
    """The lengths of the runs of zeros and ones in turn, down each column."""
    corner: tuple[int, int] | None = None
    """If this top and left are set, the runs go along each row of a rectangle of `size`."""


Segmentation = Runs | list[list[float] | float] | None
"""Runs, polygons, or the coordinates of one polygon."""
NOTHING = Patch(0, 0, np.zeros((0, 0), np.uint8))
_decode = msgspec.json.Decoder(list[Segmentation]).decode


def stored(segmentations: Sequence[Any]) -> bytes:
    """Returns one image's cell, from the JSON of each object's segmentation."""
    text = b"[" + b",".join(segmentations) + b"]"
    return len(text).to_bytes(4, "little") + _CODEC.compress(text, asbytes=True)


def read(cell: memoryview, sides: Sides, units: tuple[int, int]) -> list[Any]:
    """Returns each object's shape, checked and ready for `patch_of`."""
    try:
        shapes = _decode(_CODEC.decompress(cell[4:], int.from_bytes(cell[:4], "little")))
        found = [_checked(shape, sides, units) for shape in shapes]
    except (msgspec.DecodeError, TypeError, OverflowError) as error:
        raise BadSample(f"a mask is neither polygons nor run lengths: {error}") from None
    _check_outlines([p for shape in found if isinstance(shape, list) for p in shape], sides)
    return found


def corners_around(segmentation: Any) -> tuple[float, ...] | None:
    """Returns x₀, y₀, x₁ and y₁ from a shape's JSON, or None if it is empty."""
    (shape,) = _decode(b"[%b]" % segmentation)
    if isinstance(shape, Runs):
        check_size(*shape.size)
        top, left, pixels = patch_of(_checked(shape, shape.size, (1, 1)), shape.size)
        return (left, top, left + pixels.shape[1], top + len(pixels)) if pixels.size else None
    points = np.hstack(shape or [[]]).reshape(-1, 2)
    return (*points.min(0), *points.max(0)) if len(points) else None


def patch_of(shape: Any, sides: Sides) -> Patch:
    if isinstance(shape, Runs):
        assert shape.corner and isinstance(shape.counts, list)
        pixels = np.repeat(np.arange(len(shape.counts), dtype=np.uint8) & 1, shape.counts)
        return Patch(*shape.corner, pixels.reshape(shape.size))
    if isinstance(shape, list):
        if not shape:
            return NOTHING
        from pycocotools import mask  # it defines which pixels a polygon covers

        shape = _counts_in(mask.merge(mask.frPyObjects(shape, *sides))["counts"])
    return _from_counts(shape, sides[0])


def cut_out(mask: np.ndarray) -> Patch:
    left, top, width, height = cv2.boundingRect(mask) if mask.size else (0, 0, 0, 0)
    return Patch(top, left, mask[top : top + height, left : left + width])


def _checked(shape: Any, sides: Sides, units: tuple[int, int]) -> Any:
    if isinstance(shape, Runs):
        check_size(*shape.size)
        if shape.size != sides and not shape.corner:
            raise BadSample(
                f"it is {sides[1]}×{sides[0]} pixels, but a mask is {shape.size[1]}×{shape.size[0]}"
            )
        given = shape.counts
        counts = _counts_in(given.encode()) if isinstance(given, str) else np.array(given, np.int64)
        pixels = shape.size[0] * shape.size[1]
        if counts.sum() != pixels or counts.min() < 0 or counts.max() > pixels:
            raise BadSample("the run lengths of a mask do not add up to its size")
        return Runs(shape.size, counts.tolist(), shape.corner) if shape.corner else counts
    polygons = [shape] if shape and not isinstance(shape[0], list) else shape or []
    if len(polygons) > _MOST_PARTS:
        raise BadSample(f"a mask has more than the limit of {_MOST_PARTS:,} polygons")
    if any(len(polygon) % 2 for polygon in polygons):
        raise BadSample("a polygon has an odd number of coordinates")
    polygons = [polygon for polygon in polygons if len(polygon) >= 6]  # others have no area
    if units != (1, 1):
        polygons = [(np.reshape(p, (-1, 2)) * units).ravel().tolist() for p in polygons]
    if any(max(max(p), -min(p)) > _FARTHEST * max(sides) for p in polygons):
        raise BadSample("a polygon reaches far outside the image")
    return polygons


def _check_outlines(polygons: list[list[float]], sides: Sides) -> None:
    longest_step = 2 * _FARTHEST * max(sides)
    if sum(map(len, polygons)) // 2 * longest_step * _OUTLINE_BYTES <= memory.LARGE_BYTES:
        return
    points = (np.reshape(polygon, (-1, 2)) for polygon in polygons)
    lengths = [np.abs(p - np.roll(p, 1, 0)).max(1).sum() for p in points]
    if sum(lengths) > _MOST_OUTLINE:
        raise BadSample(
            f"the outlines of its polygons are longer than the limit of {_MOST_OUTLINE:,} pixels"
        )
    memory.need(int(max(lengths)) * _OUTLINE_BYTES)


def _counts_in(text: bytes) -> np.ndarray:
    """Decodes the text form of COCO's run lengths.

    Numbers are signed, and written in digits of five bits from "0" up, whose sixth bit means that
    more follow. From the fourth on, a number is the difference from the count two before.
    """
    digits = np.frombuffer(text, np.uint8).astype(np.int64) - ord("0")
    ends = np.flatnonzero(digits < 32)
    if not len(ends) or ends[-1] != len(digits) - 1:
        return np.zeros(1, np.int64)
    starts = np.concatenate([[0], ends[:-1] + 1])
    digits &= 31
    digits[ends] -= (digits[ends] & 16) << 1
    places = np.arange(len(digits)) - np.repeat(starts, ends + 1 - starts)
    counts = np.add.reduceat(digits << 5 * places, starts)
    counts[1::2], counts[2::2] = counts[1::2].cumsum(), counts[2::2].cumsum()
    return counts


def _from_counts(counts: np.ndarray, height: int) -> Patch:
    counts = counts[: len(counts) // 2 * 2].copy()
    if not counts[1::2].any():
        return NOTHING
    left, counts[0] = divmod(int(counts[0]), height)
    counts = np.append(counts, -counts.sum() % height)
    columns = np.repeat(np.arange(len(counts), dtype=np.uint8) & 1, counts).reshape(-1, height)
    first, top, pixels = cut_out(columns)
    return Patch(top, left + first, cv2.transpose(pixels))
