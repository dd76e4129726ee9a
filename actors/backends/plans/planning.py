"""Does all of a block's work that is not for a device, and writes down the rest.

A planned block is a decoded one without the device's images, and with further columns: each row's
chains of operations, what they start from, and the encoded block's own columns.
"""

from collections.abc import Container
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from actors import blocks
from actors import operations as op
from actors.backends import cpu
from actors.backends.plans import columns, lowering
from actors.backends.plans.columns import Chain
from actors.block_work import BlockWork
from actors.kinds import Decoded
from actors.media import Bitmap, Jpeg
from actors.samples import Sample
from actors.schema import IMAGE

_CHAINS, _INPUT, _PIXELS, _ENCODED = "__chains", "__input", "__pixels", "__encoded:"

FILE, PIXELS, CELL = 1, 2, 3
"""What a row's chains start from: a JPEG, what the host has decoded, or the array as read."""


class _Row(NamedTuple):
    chains: list[Chain]
    origin: int = 0
    region: tuple[int, ...] = (0, 0, 0, 0)
    """Top, left, height and width of what the chains need."""
    sides: tuple[int, ...] = (0, 0)
    pixels: np.ndarray | None = None


def plan(encoded: pa.Table, work: BlockWork, sound_rows: Container[int] = ()) -> pa.Table:
    """The JPEGs of `sound_rows` have been checked before."""
    rows, pixels = [], blocks.ArrayWriter(len(encoded))
    obstacles: list[str | None] = []
    for row in work.rows:
        sample = work.open(row)
        obstacles.append(work.attempt(row, _obstacle, sample))
        if obstacles[-1]:
            work.write(work.attempt(row, cpu.render, sample, False))
            planned = _Row([])
        else:
            planned = work.attempt(row, _plan, sample, row in sound_rows) or _Row([])
            work.write(None)
        pixels.append(planned.pixels)
        rows.append(planned._replace(pixels=None))  # or it would keep the whole image alive
    inputs = [(row.origin, *row.region, *row.sides) for row in rows]
    more = {
        _CHAINS: columns.encode([row.chains for row in rows]),
        _INPUT: pa.array(inputs, pa.list_(pa.int64())),
        _PIXELS: pixels.finish(),
        blocks.ON_HOST: pa.array(obstacles, pa.string()),
        **{_ENCODED + name: encoded[name] for name in encoded.column_names},
    }
    block = work.block()
    for name, column in more.items():
        block = block.append_column(name, column)
    return block


def _views(sample: Sample) -> list[tuple[str, list[op.Operation]]]:
    """The operations that views share are repeated for each."""
    done = sample.content.applied if isinstance(sample.content, Decoded) else 0
    shared = sample.operations[done:]
    if not isinstance(sample.pause, op.Fork):
        return [(IMAGE, shared)]
    return [(name, shared + v.operations) for name, views in sample.views.items() for v in views]


def _obstacle(sample: Sample) -> str | None:
    """The name of what keeps the whole sample on the host."""
    if isinstance(sample.content, Bitmap) and not sample.content.is_rgb:
        return "An image that is not 8-bit RGB"
    views = sample.views.values() if isinstance(sample.pause, op.Fork) else [[sample]]
    if pause := next((view.pause for some in views for view in some if view.pause), None):
        return getattr(pause, "name", "Views")  # later draws depend on its result
    drawn = (operation for _, operations in _views(sample) for operation in operations)
    return next((type(o).__name__ for o in drawn if not lowering.can_lower(o)), None)


def _plan(sample: Sample, is_sound: bool) -> _Row:
    content = sample.content
    if isinstance(content, Decoded):
        shape = content.values.shape
    else:
        shape = content.height, content.width, 3
    chains = [
        Chain(name, *lowering.lower(operations, shape)) for name, operations in _views(sample)
    ]
    if isinstance(content, Decoded):
        sides = content.values.size // (3 * shape[-2]) + 1, shape[-2]  # an image of as many values
        return _Row(
            [chain._replace(largest=sides) for chain in chains], CELL, (0, 0, *sides), sides
        )
    region = _narrow([chain.operations[0] for chain in chains])
    if isinstance(content, Jpeg) and content.is_plain:
        if not is_sound:  # a device's decoder fills in what is damaged, and says nothing
            content.check()
        return _Row(chains, FILE, region, shape[:2])
    return _Row(chains, PIXELS, region, region[2:], content.decode(op.Crop(*region)))


def _narrow(firsts: list[lowering.Resample]) -> tuple[int, int, int, int]:
    """The region that holds all their windows. They then count from its corner."""
    top, left = (min(first.start[axis] for first in firsts) for axis in (0, 1))
    bottom, right = (max(f.start[axis] + f.before[axis] for f in firsts) for axis in (0, 1))
    for first in firsts:
        first.start = first.start[0] - top, first.start[1] - left
    return top, left, bottom - top, right - left


def is_planned(block: pa.Table) -> bool:
    return _CHAINS in block.column_names


def encoded_of(block: pa.Table) -> pa.Table:
    if not is_planned(block):
        return block
    names = [name for name in block.column_names if name.startswith(_ENCODED)]
    return block.select(names).rename_columns([name.removeprefix(_ENCODED) for name in names])


class Plan:
    """A planned block, opened by the back end."""

    def __init__(self, planned: pa.Table) -> None:
        self._planned, self.encoded = planned, encoded_of(planned)
        self.chains = columns.Chains(blocks.whole(planned[_CHAINS]))
        inputs = blocks.whole(planned[_INPUT]).flatten().to_numpy().reshape(-1, 7)
        self.origins, self.regions, self.sides = inputs[:, 0], inputs[:, 1:5], inputs[:, 5:]

    @property
    def has_finished_rows(self) -> bool:
        return bool(self._planned[blocks.ON_HOST].null_count < len(self._planned))

    def files(self, rows: np.ndarray) -> list[np.ndarray]:
        return blocks.BytesReader(blocks.whole(self.encoded[IMAGE])).each(rows) if len(rows) else []

    def arrays(self, rows: np.ndarray) -> list[np.ndarray]:
        """Of rows with one origin, other than a file."""
        if not len(rows):
            return []
        column = self.encoded[IMAGE] if self.origins[rows[0]] == CELL else self._planned[_PIXELS]
        reader = blocks.ArrayReader(blocks.whole(column))
        return [reader.take(range(row, row + 1))[0] for row in rows.tolist()]

    def host_part(self) -> pa.Table:
        """The decoded block, but for the device's images."""
        own = (_CHAINS, _INPUT, _PIXELS, _ENCODED)
        return self._planned.select(
            [n for n in self._planned.column_names if not n.startswith(own)]
        )
