"""Makes a block of ordinary JPEGs with next to no Python for each sample.

Headers, draws and the core's steps are arrays over all rows. A row that any of them does not fit is
made alone, so the block is the same as `on_host` would make it.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from actors import blocks
from actors import operations as op
from actors.backends.cpu.compiled import BY_FACTOR, COMPILED, MOST_FACTOR
from actors.blocks.failures import MAX_PIXELS
from actors.codecs import Jpeg, open_picture, tiles
from actors.core import library, many
from actors.process import memory
from actors.worker.block_work import BlockWork, FieldWork
from actors.worker.render import render

_LEAST_ROWS = 8


class Drawn(NamedTuple):
    """One operation for many rows."""

    operation: Any
    """An operation with an array in each field that varies, or a list with each row's resize."""
    rows: np.ndarray | bool = True
    """The mask of the rows that get it. Crops and resizes are for all."""


DrawBlock = Callable[[np.ndarray, np.ndarray], Iterator[Drawn]]
"""Draws from the rows' keys and their 2×N sides. The caller updates those sides in place."""


def fill(encoded: pa.Table, work: BlockWork, draw: DrawBlock) -> bool:
    """Makes all rows, which must end in one size, or does nothing and returns False."""
    (field,) = work.media
    column, count = blocks.whole(encoded[field.name]), len(encoded)
    if count < _LEAST_ROWS or column.type != pa.large_binary() or library.why_not():
        return False
    files = blocks.BytesReader(column)
    sides, orientations, is_checked = _headers(files, field, work.settings.exif)
    if not (fits := sides[0] > 0).any():
        return False
    sides[:, ~fits] = 1
    areas = np.vstack([orientations, np.zeros_like(sides), sides])
    steps = many.StepTable(count)
    for number, drawn in enumerate(draw(encoded[blocks.KEY].to_numpy(), sides)):
        if type(crop := drawn.operation) is op.Crop and not number:
            fits &= _cropped(crop, sides)
            areas[1:] = np.broadcast_arrays(crop.top, crop.left, *sides)
        else:
            fits &= _add(drawn, sides, steps)
    shape = (*sides[:, 0].tolist(), 3)
    if not memory.block_budget().admits_all(count, shape):
        return False
    work.why_no_core, images = "", field.room_for_all(shape)
    rows = np.flatnonzero(fits)
    done = many.make_images(files.data, files.offsets, is_checked, areas, steps, rows, images)
    start = 0
    for row in sorted({*work.rows} - {*done.tolist()}):
        field.write_many(images[start:row])
        field.write(field.attempt(row, render, field.open(row)))
        start = row + 1
    field.write_many(images[start:])
    return True


def _headers(
    files: blocks.BytesReader, field: FieldWork, exif: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the 2×N sides, the orientations, and which files are known to be sound.

    A row that is no JPEG, or has failed, gets a height of 0.
    """
    found = many.jpeg_sizes(files.data, files.offsets, exif=exif)
    sides, tiled_at = found[:2], found[2]
    sides[0, field.failed_rows()] = 0
    orientations, is_checked = np.ones_like(tiled_at), tiled_at > 0
    for row in np.flatnonzero(tiled_at).tolist():
        is_checked[row] = tiles.has_checksum(files.span(row, row + 1).data, int(tiled_at[row]))
    for row in np.flatnonzero(sides[0] == 0).tolist():
        if (data := files.span(row, row + 1).data)[:2] == b"\xff\xd8":
            jpeg = field.attempt(row, partial(open_picture, exif=exif), data)
            if isinstance(jpeg, Jpeg):
                sides[:, row] = jpeg.height, jpeg.width
                orientations[row], is_checked[row] = jpeg.orientation, jpeg.is_checked
    return sides, orientations, is_checked


def _add(drawn: Drawn, sides: np.ndarray, steps: many.StepTable) -> np.ndarray | bool:
    """Adds the operation's step, updates `sides`, and returns for which rows that was possible."""
    operation, rows = drawn
    if isinstance(operation, list):
        each = [*map(COMPILED[op.ResizeTo], operation, map(tuple, sides.T.tolist()))]
        steps.add_each([step or b"" for step in each])
        sides[:] = [one.height for one in operation], [one.width for one in operation]
        return np.array([*map(bool, each)]) & (sides[0] * sides[1] <= MAX_PIXELS)
    if type(operation) is op.Crop:
        fits = _cropped(operation, sides)
        steps.add(None, sides, (operation.top, operation.left), True)
        return fits
    if type(operation) is op.Flip:
        steps.add("flip", sides, [operation.horizontal], rows)
    elif type(operation) is op.Hue:
        steps.add("hue", sides, [operation.turns % 1], rows)
    else:
        steps.add(BY_FACTOR[type(operation)], sides, [operation.factor], rows)
        return np.asarray(operation.factor <= MOST_FACTOR)
    return True


def _cropped(crop: op.Crop, sides: np.ndarray) -> np.ndarray:
    """Updates `sides`, and returns for which rows the crop lies within the image."""
    fits = (np.minimum(crop.top, crop.left) >= 0) & (crop.top + crop.height <= sides[0])
    fits &= crop.left + crop.width <= sides[1]
    sides[0], sides[1] = crop.height, crop.width
    return np.asarray(fits)
