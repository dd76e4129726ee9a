"""Calls the compiled core with arrays that have a value for each row of a block."""

from collections.abc import Sequence
from itertools import repeat

import numpy as np
from numpy.typing import ArrayLike

from actors.core import library, regions, tasks
from actors.core.tasks import pointer

_HEAD_WORDS = 3  # a step's kernel, sides and count of arguments


def jpeg_sizes(files: np.ndarray, offsets: np.ndarray, *, exif: bool) -> np.ndarray:
    """Returns the rows of heights, widths and `tiled_at` that core/jpeg/sizes.c defines."""
    core = library.load()
    sizes = np.empty((len(offsets) - 1, 3), np.int64)
    assert core and offsets.dtype == np.int64 and offsets.flags.c_contiguous
    core.jpeg_sizes(pointer(files), pointer(offsets), len(sizes), exif, pointer(sizes))
    return sizes.T


class StepTable:
    """The steps of all rows, as core/block.h defines them."""

    def __init__(self, rows: int) -> None:
        self._words = [np.empty((rows, 0))]
        self._is_used = [np.empty((rows, 0), bool)]
        self.counts = np.zeros(rows, np.int64)

    def add(
        self, kernel: str | None, sides: np.ndarray, arguments: Sequence[ArrayLike], rows: ArrayLike
    ) -> None:
        """Adds a call of `kernel` to the rows that the mask `rows` chooses."""
        words = np.empty((len(self.counts), _HEAD_WORDS + len(arguments)))
        words[:] = np.frombuffer(tasks.step(kernel, (0, 0), [0] * len(arguments)))
        words.view(np.int32)[:, 2:4] = sides.T
        for place, values in enumerate(arguments, _HEAD_WORDS):
            words[:, place] = values
        is_used = np.empty(words.shape, bool)
        is_used.T[:] = rows
        self._append(words, is_used)

    def add_each(self, steps: Sequence[bytes]) -> None:
        """Adds a finished step to each row. An empty one adds nothing."""
        padded = np.array(steps, f"S{max(8, *map(len, steps))}")
        words = padded.view(np.float64).reshape(len(steps), -1)
        self._append(words, 8 * np.arange(words.shape[1]) < np.array([*map(len, steps)])[:, None])

    def _append(self, words: np.ndarray, is_used: np.ndarray) -> None:
        self._words.append(words)
        self._is_used.append(is_used)
        self.counts += is_used[:, 0]

    def of(self, rows: np.ndarray) -> np.ndarray:
        """Returns the steps of these rows, one after the other."""
        return np.hstack(self._words)[rows][np.hstack(self._is_used)[rows]]


def make_images(
    files: np.ndarray,
    offsets: np.ndarray,
    is_checked: np.ndarray,
    areas: np.ndarray,
    steps: StepTable,
    rows: np.ndarray,
    out: np.ndarray,
) -> np.ndarray:
    """Decodes the JPEGs of `rows`, and runs their steps into `out`. Returns the rows that are done.

    `areas` has a column for each row, with the five numbers of a `tasks.Area`.
    """
    core = library.load()
    assert core and out.dtype == np.uint8 and out.flags.c_contiguous
    inputs = files.ctypes.data + offsets[rows]
    sizes = np.diff(offsets)[rows]
    origins = np.where(is_checked[rows], tasks.FROM_CHECKED_JPEG, tasks.FROM_JPEG)
    columns = inputs, sizes, out.ctypes.data + rows * out.strides[0], origins, *areas[:, rows]
    fields = *(column.tolist() for column in columns), repeat(1), steps.counts[rows].tolist()
    packed = np.frombuffer(bytearray().join(map(tasks.TASK.pack, *fields, repeat(0))), np.uint8)
    words = steps.of(rows)
    core.block_run(regions.decoder(core).handle, pointer(packed), len(rows), pointer(words))
    return rows[[bool(task[-1]) for task in tasks.TASK.iter_unpack(packed.data)]]
