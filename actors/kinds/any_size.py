"""Images that may differ in size within a batch, which pads them below and to the right."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from actors.blocks import Cell
from actors.blocks.failures import BadRecipe
from actors.kinds.base import ArrayLibrary, Attached, Coefficients, FieldRows, Settings
from actors.kinds.image import Image
from actors.operations import Canvas, Sides
from actors.operations.mappings import Mapping

PIXEL_MASK = "pixel_mask"


def common_sides(sides: Sequence[Sequence[int]], settings: Settings) -> Sides:
    step = settings.side_multiple or 1
    return tuple(-(-int(max(axis)) // step) * step for axis in zip(*sides, strict=True))


class ImageOfAnySize(Image):
    name = "image of any size"

    def collate(self, rows: FieldRows) -> Any:
        return [row.stack()[0] for row in rows.split()]

    def pad(self, values: Any, missing: int) -> Any:
        return values + values[:1] * missing

    def finish(self, values: Any, real: int, settings: Settings, library: ArrayLibrary) -> Any:
        if len({(image.dtype, image.shape[2]) for image in values}) > 1:
            raise BadRecipe("the images of a batch must have the same channels and number type")
        sides = common_sides([image.shape[:2] for image in values], settings)
        coefficients = settings.normalisation and settings.normalisation(values[0].shape[-1])
        finished = library.padded(values, sides, coefficients or None, settings.channel_axis)
        finished[real:] = 0
        return finished


def padded_by_copying(
    library: ArrayLibrary,
    images: Sequence[Any],
    zeros: Any,
    coefficients: Coefficients | None,
    axis: int,
) -> Any:
    """Implements `ArrayLibrary.padded` for any library, given B,H,W,C zeros of the images' type."""
    for row, image in enumerate(images):
        zeros[row, : image.shape[0], : image.shape[1]] = image
    finished = library.pixels(zeros, coefficients, axis)
    rows = library.channels_last(finished, axis)
    for row, (height, width, _) in enumerate(image.shape for image in images):
        rows[row, height:] = rows[row, :height, width:] = 0
    return finished


class PixelMask(Attached):
    """True on the image, and false on its padding. In a decoded block, it is the image's sides."""

    name, is_stored = "pixel mask", False

    def open(self, cell: Cell, canvas: Canvas, settings: Settings) -> "_Sides":
        return _Sides(canvas.sides)

    def finish(self, values: Any, real: int, settings: Settings, library: ArrayLibrary) -> Any:
        mask = np.zeros((len(values), *common_sides(values, settings)), bool)
        for row, (height, width) in enumerate(values[:real]):
            mask[row, :height, :width] = True
        return mask

    def pad(self, values: Any, missing: int) -> Any:
        return np.concatenate([values, values[[0] * missing]])


class _Sides:
    def __init__(self, sides: Sides) -> None:
        self._sides = sides

    def follow(self, mapping: Mapping) -> None:
        self._sides = mapping.sides

    def array(self) -> np.ndarray:
        return np.array(self._sides)

    def assign(self, value: Any, sides: Sides) -> None:
        self._sides = sides
