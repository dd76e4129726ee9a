"""The commonest transforms' draws for a whole block. Each equals its `draw`, bit for bit."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from actors import operations as op
from actors.worker.whole_block import Drawn
from ingest.order import hashing
from ingest.transforms.base import Transform
from ingest.transforms.colour import ColorJitter
from ingest.transforms.geometry import basic

_NUMBERS_PER_STEP = 22  # the most that a step takes: a crop's ten tries and its corner
_HALF, _LOW_HALF = np.uint64(32), np.uint64(0xFFFFFFFF)


class RowRngs:
    """An `Rng` for each row. Each method draws for the rows that it is given, or for all."""

    def __init__(self, keys: np.ndarray, most: int) -> None:
        self._numbers = hashing.keys(keys[:, None], np.arange(most)).ravel()
        self._next = np.arange(len(keys)) * most

    def key(self, rows: np.ndarray | slice) -> np.ndarray:
        numbers = self._numbers[self._next[rows]]
        self._next[rows] += 1
        return numbers

    def uniform(self, low: float, high: float, rows: Any = slice(None)) -> np.ndarray:
        return low + (high - low) * (self.key(rows) >> np.uint64(11)) * 2.0**-53

    def up_to(self, high: np.ndarray | int, rows: Any = slice(None)) -> np.ndarray:
        """Returns integers from 0 to `high`. The product of 128 bits is taken in two halves."""
        key = self.key(rows)
        count = np.asarray(high + 1).astype(np.uint64)
        product = (key >> _HALF) * count + ((key & _LOW_HALF) * count >> _HALF)
        return (product >> _HALF).astype(np.int64)


def _resized_crop(
    step: basic.RandomResizedCrop, sides: np.ndarray, rngs: RowRngs
) -> Iterator[Drawn]:
    (rows, columns), (narrowest, widest) = sides, step.ratio
    height = np.rint(columns / narrowest).clip(1, rows)
    width = np.rint(rows * widest).clip(1, columns)
    trying = np.arange(len(rows))
    for _ in range(10):
        area = (rows * columns)[trying] * rngs.uniform(*step.scale, trying)
        logarithms = rngs.uniform(math.log(narrowest), math.log(widest), trying)
        ratio = np.array([*map(math.exp, logarithms.tolist())])  # NumPy's may round differently
        across = np.rint(np.sqrt(area * ratio))
        down = np.rint(across / ratio)
        fits = (np.minimum(across, down) > 0) & (across <= columns[trying]) & (down <= rows[trying])
        height[trying[fits]], width[trying[fits]] = down[fits], across[fits]
        if not len(trying := trying[~fits]):
            break
    size = np.array([height, width], np.int64)
    corner = (sides - size) // 2
    found = np.delete(np.arange(len(rows)), trying)
    for start, room in zip(corner, sides - size, strict=True):
        start[found] = rngs.up_to(room[found], found)
    yield Drawn(op.Crop(*corner, *size))
    yield Drawn([step._resize(*step.size)] * len(rows))


def _resize(step: basic.Resize, sides: np.ndarray, rngs: RowRngs) -> Iterator[Drawn]:
    yield Drawn([step._resize(*step._target(op.Canvas(*one))) for one in sides.T.tolist()])


def _centre_crop(step: basic.CenterCrop, sides: np.ndarray, rngs: RowRngs) -> Iterator[Drawn]:
    """Draws centre crops. One that reaches beyond its image makes its row go alone."""
    top, left = np.rint((sides.T - step.size) / 2).astype(np.int64).T
    yield Drawn(op.Crop(top, left, *step.size))


def _flip(step: basic.RandomHorizontalFlip, sides: np.ndarray, rngs: RowRngs) -> Iterator[Drawn]:
    yield Drawn(op.Flip(step._horizontal), rngs.uniform(0.0, 1.0) < step.p)


def _jitter(step: ColorJitter, sides: np.ndarray, rngs: RowRngs) -> Iterator[Drawn]:
    kinds: Any = op.Brightness, op.Contrast, op.Saturation, op.Hue
    ranges = zip(kinds, (step.brightness, step.contrast, step.saturation, step.hue), strict=True)
    operations = [kind(rngs.uniform(*limits)) for kind, limits in ranges if limits]
    rows = np.arange(sides.shape[1])
    order = np.repeat(np.arange(len(operations))[:, None], len(rows), 1)
    for last in range(len(operations) - 1, 0, -1):
        other = rngs.up_to(last)
        order[last], order[other, rows] = order[other, rows], order[last].copy()
    for turn in order:
        for number, operation in enumerate(operations):
            yield Drawn(operation, turn == number)


_DRAWS: dict[type, Callable[[Any, np.ndarray, RowRngs], Iterator[Drawn]]] = {
    basic.RandomResizedCrop: _resized_crop,
    basic.Resize: _resize,
    basic.CenterCrop: _centre_crop,
    basic.RandomHorizontalFlip: _flip,
    basic.RandomVerticalFlip: _flip,
    ColorJitter: _jitter,
}
"""The draws by a step's exact type, since a subclass may draw in another way."""


def can_draw_block(steps: Sequence[Transform]) -> bool:
    return all(type(step) in _DRAWS for step in steps)


def draw_block(steps: Sequence[Transform], keys: np.ndarray, sides: np.ndarray) -> Iterator[Drawn]:
    rngs = RowRngs(keys, _NUMBERS_PER_STEP * len(steps))
    for step in steps:
        yield from _DRAWS[type(step)](step, sides, rngs)
