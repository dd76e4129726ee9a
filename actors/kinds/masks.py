"""The masks of objects. Until they reach the trainer, only the rectangle around each is kept."""

from typing import Any, Self

import cv2
import numpy as np

from actors.blocks import Cell
from actors.blocks.buffers import BufferPool
from actors.blocks.failures import BadRecipe, BadSample, RowFailure
from actors.codecs import shapes
from actors.codecs.shapes import NOTHING, Patch
from actors.kinds.any_size import common_sides
from actors.kinds.base import ArrayLibrary, Settings
from actors.kinds.objects import KeepMask, Objects, PerObject, keep_mask_of
from actors.operations import Canvas, Sides
from actors.operations.mappings import Axes, Displaced, Linear, Mapping, Taps, as_array, chosen_taps
from actors.process import memory

_buffers = BufferPool(spares=1, headroom=3)


class Masks(PerObject):
    """A mask for each object.

    In a decoded block, a row is bytes: the count, H and W as int32, then each patch's rectangle,
    and then the patches' bits.
    """

    name, dtype, each = "masks", np.bool_, ("H", "W")

    def open(self, cell: Cell, canvas: Canvas, settings: Settings) -> "Patches":
        keep_mask = keep_mask_of(canvas)
        if isinstance(cell.value, np.ndarray):
            found = self.cut_out(cell.value, keep_mask, canvas.sides, BadSample)
        else:
            found = shapes.read(cell.value, canvas.sides, keep_mask.units)
        return Patches(self, found, keep_mask, canvas.sides)

    def cut_out(
        self, value: Any, keep_mask: KeepMask, sides: Sides, failure: type[RowFailure]
    ) -> list[Patch]:
        masks = self.checked(value, len(keep_mask.kept), failure)
        if len(masks) and masks.shape[1:] != sides:
            raise failure(f"its masks are {masks.shape[1:]}, not of the image's size {sides}")
        return [shapes.cut_out((mask != 0).astype(np.uint8, order="C")) for mask in masks]

    def packed(self, follower: Any) -> np.ndarray:
        count = int(follower.keep_mask.kept.sum())
        height, width = follower.sides
        try:
            memory.need(count * height * width)  # once they are unpacked
        except BadSample as failure:
            raise BadSample(f"with {count:,} masks of {width}×{height}, {failure}") from None
        return _packed(follower.patches(), follower.sides)

    def unpacked(self, value: np.ndarray) -> np.ndarray:
        return _paint(value, np.zeros(_shape(value), bool))

    def pad(self, values: Any, missing: int) -> Any:
        return values + [_packed([], _shape(values[0])[1:])] * missing

    def finish(self, values: Any, real: int, settings: Settings, library: ArrayLibrary) -> Any:
        found = [_shape(row) for row in values]
        if settings.side_multiple or settings.max_boxes:
            sides = common_sides([shape[1:] for shape in found], settings)
            found = [(settings.max_boxes or shape[0], *sides) for shape in found]
        ends = np.prod(found, axis=1).cumsum()
        whole = _buffers.empty((int(ends[-1]),), bool)
        whole[:] = False
        parts = zip(values, np.split(whole, ends[:-1]), found, strict=True)
        masks = [_paint(row, part.reshape(shape)) for row, part, shape in parts]
        return whole.reshape(len(values), *found[0]) if settings.max_boxes else masks

    def fixed_shape(self, example: Sides, sides: list[int | None]) -> list[int | None]:
        return [example[0], *sides]


class Patches(Objects):
    """Masks whose crops, resizes, flips and borders are collected, so that pixels are copied once.

    A shape is not rasterised before that, and so never if its object is cropped away.
    """

    kind: Masks

    def __init__(self, kind: Masks, found: list[Any], keep_mask: KeepMask, sides: Sides) -> None:
        self.kind, self.keep_mask = kind, keep_mask
        self._start_from(found, sides)

    def _start_from(self, found: list[Any], sides: Sides) -> None:
        self._shapes, self._source, self.sides = found, sides, sides
        self._taps: list[Taps] = [*map(range, sides)]

    def follow(self, mapping: Mapping) -> None:
        if isinstance(mapping, Axes):
            self._taps = [*map(chosen_taps, self._taps, (axis.taps for axis in mapping))]
            self.sides = mapping.sides
        else:
            self._start_from([_warped(p, self.sides, mapping) for p in self._all()], mapping.sides)

    def patches(self) -> list[Patch]:
        return [patch for patch, kept in zip(self._all(), self.keep_mask.kept, strict=True) if kept]

    def array(self) -> np.ndarray:
        return self.kind.unpacked(self.kind.packed(self))

    def assign(self, value: Any, sides: Sides) -> None:
        self._start_from(self.kind.cut_out(value, self.keep_mask, sides, BadRecipe), sides)

    def join(self, other: Self) -> None:
        self._start_from(self._all() + other._all(), self.sides)

    def _all(self) -> list[Patch]:
        rows, columns = map(as_array, self._taps)
        held = 0

        def made(shape: Any) -> Patch:
            nonlocal held
            patch = shape if isinstance(shape, Patch) else shapes.patch_of(shape, self._source)
            patch = _picked(patch, rows, columns)
            memory.need(held := held + patch.pixels.size)
            return patch

        pairs = zip(self._shapes, self.keep_mask.kept, strict=False)  # the boxes join first
        return [made(shape) if kept else NOTHING for shape, kept in pairs]


def _picked(patch: Patch, rows: np.ndarray, columns: np.ndarray) -> Patch:
    height, width = patch.pixels.shape
    (top, down), (left, across) = _span(rows, patch.top, height), _span(columns, patch.left, width)
    if not len(down) or not len(across):
        return NOTHING
    # Between the first and the last tap that hit the patch, a mirrored border has some that miss.
    pixels = cv2.copyMakeBorder(patch.pixels, 1, 1, 1, 1, cv2.BORDER_CONSTANT, value=0)
    return Patch(top, left, pixels.take(across + 1, 1, mode="clip").take(down + 1, 0, mode="clip"))


def _span(taps: np.ndarray, start: int, length: int) -> tuple[int, np.ndarray]:
    """Returns the first place whose tap hits this stretch, and the taps up to the last hit.

    The taps that it returns count from the stretch's start.
    """
    taps = taps - start
    hits = ((taps >= 0) & (taps < length)).nonzero()[0]
    return (int(hits[0]), taps[hits[0] : hits[-1] + 1]) if len(hits) else (0, hits)


def _warped(patch: Patch, sides: Sides, warp: Linear | Displaced) -> Patch:
    if not patch.pixels.size:
        return NOTHING
    whole = np.zeros(sides, np.uint8)
    whole[patch.top :, patch.left :][: len(patch.pixels), : patch.pixels.shape[1]] = patch.pixels
    border = cv2.BORDER_REFLECT_101 if warp.mirrors_borders else cv2.BORDER_CONSTANT
    top, left, pixels = shapes.cut_out(
        cv2.remap(whole, warp.sources, None, cv2.INTER_NEAREST, None, border, 0)
    )
    return Patch(top, left, pixels.copy())


def _packed(patches: list[Patch], sides: Sides) -> np.ndarray:
    areas = (n for patch in patches for n in (patch.top, patch.left, *patch.pixels.shape))
    header = np.array([len(patches), *sides, *areas], np.int32).view(np.uint8)
    return np.concatenate([header, *(np.packbits(patch.pixels) for patch in patches)])


def _shape(packed: np.ndarray) -> Sides:
    return tuple(packed[:12].view(np.int32).tolist())


def _paint(packed: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """Paints the masks into an array of zeros, which may have more and larger planes."""
    at = 12 + 16 * _shape(packed)[0]
    areas = packed[12:at].view(np.int32).reshape(-1, 4).tolist()
    for mask, (top, left, height, width) in zip(masks, areas, strict=False):
        start, at = at, at + (height * width + 7) // 8
        pixels = np.unpackbits(packed[start:at], count=height * width).view(bool)
        mask[top : top + height, left : left + width] = pixels.reshape(height, width)
    return masks
