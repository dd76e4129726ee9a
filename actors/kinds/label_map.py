"""A class for each pixel. Its notes name its file, if it has one of its own."""

import copy
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from actors.blocks import Cell
from actors.blocks.failures import BadRecipe, BadSample
from actors.codecs.exif import swaps_axes, turn_upright
from actors.codecs.label_maps import read_label_map
from actors.core import labels
from actors.kinds.base import ArrayLibrary, Attached, FieldRows, Settings
from actors.operations import Canvas, Sides
from actors.operations.mappings import (
    OUTSIDE,
    Axes,
    Displaced,
    Linear,
    Mapping,
    Taps,
    as_slice,
    chosen_taps,
)

_IGNORED_BY_TORCH = -100


class LabelMap(Attached):
    """A class for each pixel of an image, which moves with the image."""

    name = "label map"

    def open(self, cell: Cell, canvas: Canvas, settings: Settings) -> "Indices":
        pixels = cell.value
        name = f"its label map {cell.notes or ''}".strip()
        is_in_doubt = False
        try:
            if not isinstance(pixels, np.ndarray):
                pixels, orientation = read_label_map(pixels, exif=settings.exif)
                is_in_doubt = canvas.orientation != 1 and orientation == 1
        except BadSample as failure:
            raise BadSample(f"{name}: {failure}") from None
        if is_in_doubt:
            _check_orientation(pixels, canvas, name)
        if pixels.shape != canvas.sides:
            raise BadSample(
                f"it is {canvas.width}×{canvas.height} pixels, "
                f"but {name} is {pixels.shape[1]}×{pixels.shape[0]}"
            )
        return Indices(pixels, canvas.sides, settings.label_fill)

    def collate(self, rows: FieldRows) -> Any:
        return rows.stack(any_dtype=True)  # 8-bit and 16-bit files may meet

    def finish(self, values: Any, real: int, settings: Settings, library: ArrayLibrary) -> Any:
        dtype, offset = settings.label_dtype, settings.label_offset
        if real and dtype != "int64":
            check_fit(int(values[:real].min()) + offset, int(values[:real].max()) + offset, dtype)
        finished = library.indices(values, offset, dtype)
        unused = np.iinfo(dtype).max if dtype == "uint8" else _IGNORED_BY_TORCH
        finished[real:] = unused if settings.ignore_index is None else settings.ignore_index
        return finished


def _check_orientation(pixels: np.ndarray, canvas: Canvas, name: str) -> None:
    """Refuses a map that could have been drawn on the stored image or on the upright one."""
    fits_stored = pixels.shape[:: -1 if swaps_axes(canvas.orientation) else 1] == canvas.sides
    if fits_stored and not np.array_equal(turn_upright(pixels, canvas.orientation), pixels):
        raise BadSample(
            f"it has the EXIF orientation {canvas.orientation}, and {name} has none. If the maps "
            "were drawn on the pixels as stored, open them with label_orientation='stored', or "
            "give the recipe exif=False; if on the upright images, with label_orientation='upright'"
        )


def check_fit(least: int, most: int, dtype: str) -> None:
    if least < np.iinfo(dtype).min or most > np.iinfo(dtype).max:
        raise BadRecipe(f"labels from {least} to {most} do not fit {dtype}")


class Indices:
    """A label map that collects crops, resizes, flips and borders, to copy its pixels once."""

    def __init__(
        self, pixels: np.ndarray, sides: Sides, fill: int, start: Sequence[int] | None = None
    ) -> None:
        """Starts from these pixels, on a canvas of these sides.

        With `start`, the pixels are only a window from there, which the first mapping must choose.
        """
        self.fill = fill
        self._start_from(pixels, sides, start)

    def _start_from(
        self, pixels: np.ndarray, sides: Sides, at: Sequence[int] | None = None
    ) -> None:
        starts = at or [0] * len(sides)
        self._pixels = pixels
        self._taps: list[Taps] = [range(-s, n - s) for s, n in zip(starts, sides, strict=True)]

    def follow(self, mapping: Mapping) -> None:
        if isinstance(mapping, Axes):
            self._taps = [
                chosen_taps(t, axis.taps) for t, axis in zip(self._taps, mapping, strict=True)
            ]
        else:
            self._start_from(self._warped(mapping), mapping.sides)

    def settle(self) -> None:
        """Copies out the pixels that were chosen, so that the whole map can be freed."""
        pixels = np.require(self.array(), requirements="O")
        self._start_from(pixels, pixels.shape[: len(self._taps)])

    def array(self) -> np.ndarray:
        is_slice = all(isinstance(taps, range) for taps in self._taps)
        if (
            not is_slice
            and (made := labels.chosen(self._pixels, self._taps, self.fill)) is not None
        ):
            return made
        spans = (as_slice(taps) if isinstance(taps, range) else slice(None) for taps in self._taps)
        pixels = self._pixels[tuple(spans)]
        for axis, taps in enumerate(self._taps):
            if not isinstance(taps, range):
                pixels = pixels.take(taps, axis)
                if taps.min() == OUTSIDE:
                    pixels = pixels.astype(self._dtype_with_fill, copy=False)
                    pixels.swapaxes(0, axis)[taps == OUTSIDE] = self.fill
        return pixels

    def assign(self, value: Any, sides: Sides) -> None:
        pixels = np.array(value)
        shape = *sides, *self._pixels.shape[len(sides) :]
        if pixels.shape != shape or pixels.dtype.kind not in "biu":
            raise BadRecipe(
                f"Map must keep the label map as integers of the image's size {shape}, "
                f"not {pixels.dtype} {pixels.shape}"
            )
        self._start_from(pixels, sides)

    def counts(self, mapping: Mapping) -> np.ndarray:
        """Returns how often each value from 0 up would occur after this mapping."""
        moved = copy.copy(self)
        moved.follow(mapping)
        if (counts := labels.counts(moved._pixels, moved._taps, self.fill)) is not None:
            return counts
        pixels = moved.array()
        if pixels.dtype == np.uint8:
            return cv2.calcHist([pixels], [0], None, [256], [0, 256]).ravel()
        return np.bincount(pixels[pixels >= 0].astype(np.int64), minlength=1)

    def _warped(self, warp: Linear | Displaced) -> np.ndarray:
        border = cv2.BORDER_REFLECT_101 if warp.mirrors_borders else cv2.BORDER_CONSTANT
        # float32 holds every class index, and is the one type that each OpenCV can remap.
        pixels = self.array().astype(np.float32)
        moved = cv2.remap(pixels, warp.sources, None, cv2.INTER_NEAREST, None, border, self.fill)
        return np.asarray(moved, self._dtype_with_fill)

    @property
    def _dtype_with_fill(self) -> np.dtype:
        return np.promote_types(self._pixels.dtype, np.min_scalar_type(self.fill))
