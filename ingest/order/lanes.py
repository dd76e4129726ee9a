"""The shuffle for samples that can only be read a chunk at a time.

Each epoch lays the permuted chunks end to end and cuts them into lanes. A lane is shuffled within
windows of a few chunks, and position p comes from lane p mod K.
"""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ingest.order import hashing
from ingest.order.permutation import permute, permute_each
from ingest.order.stream import Permutations

MOST_LANES = 64
_FEW_CHUNKS = 8


def choose_lanes(chunk_bytes: np.ndarray, memory: int, lanes: int | None) -> tuple[int, int]:
    """Returns the lanes, and the chunks in a window.

    Half of `memory` is for the windows that come next.
    """
    chunks = len(chunk_bytes)
    if chunk_bytes.sum() <= memory and (lanes == 1 or (lanes is None and chunks < _FEW_CHUNKS)):
        return 1, chunks
    held = max(1, memory // 2 // max(1, int(chunk_bytes.max())))
    lanes = lanes or 1 << (max(1, min(MOST_LANES, chunks, held // 2)).bit_length() - 1)
    return lanes, min(chunks, max(min(held, 2), held // lanes))


class _Layout(NamedTuple):
    """Where the lanes and windows lie, counted in samples along the permuted chunks."""

    chunks: np.ndarray
    chunk_edges: np.ndarray
    window_edges: np.ndarray
    lane_edges: np.ndarray


@dataclass(frozen=True, eq=False)
class Lanes(Permutations):
    sizes: np.ndarray
    """The number of samples in each chunk. No chunk is empty."""
    members: np.ndarray | None
    """The ids, chunk after chunk, unless that is their own order."""
    lanes: int
    window: int
    _layouts: dict[int, _Layout] = field(default_factory=dict, repr=False)

    @property
    def period(self) -> int:
        return self.lanes

    @property
    def window_rows(self) -> int:
        return min(self.samples, self.lanes * self.window * -(-self.samples // len(self.sizes)))

    def _permute(self, offsets: np.ndarray, key: int) -> np.ndarray:
        if self.lanes == 1 and self.window >= len(self.sizes):
            return super()._permute(offsets, key)
        layout = self._layout(key)
        steps, lanes = np.divmod(offsets, self.lanes)
        stretch = self._stretches()[lanes]
        # Every other lane runs backwards, so that two lanes need the chunk they share together.
        along = np.where(
            stretch % 2,
            layout.lane_edges[stretch + 1] - 1 - steps,
            layout.lane_edges[stretch] + steps,
        )
        window = np.searchsorted(layout.window_edges, along, side="right") - 1
        start, stop = layout.window_edges[window], layout.window_edges[window + 1]
        along = start + permute_each(along - start, stop - start, hashing.keys(key, window))
        place = np.searchsorted(layout.chunk_edges, along, side="right") - 1
        firsts = np.cumsum(self.sizes) - self.sizes
        ids = firsts[layout.chunks[place]] + along - layout.chunk_edges[place]
        return ids if self.members is None else self.members[ids]

    def _stretches(self) -> np.ndarray:
        """Returns each lane's stretch of the chunks. Reversed bits keep a rank's lanes together."""
        bits = self.lanes.bit_length() - 1
        return np.array([int(f"{lane:0{bits}b}"[::-1], 2) for lane in range(self.lanes)])

    def _layout(self, key: int) -> _Layout:
        if (layout := self._layouts.get(key)) is None:
            if len(self._layouts) > 3:
                self._layouts.clear()
            layout = self._layouts[key] = self._lay_out(key)
        return layout

    def _lay_out(self, key: int) -> _Layout:
        count = len(self.sizes)
        chunks = permute(np.arange(count), count, hashing.key(key, hashing.ORDER))
        chunk_edges = np.append(0, np.cumsum(self.sizes[chunks]))
        lengths = -((self._stretches() - self.samples) // self.lanes)  # reversal is its own inverse
        lane_edges = np.append(0, np.cumsum(lengths))
        edges = [lane_edges]
        for start, stop in pairwise(lane_edges):
            inner = chunk_edges[(start < chunk_edges) & (chunk_edges < stop)]
            pieces = len(inner) + 1
            windows = -(-pieces // self.window)
            edges.append(inner[np.arange(1, windows) * pieces // windows - 1])
        return _Layout(chunks, chunk_edges, np.unique(np.concatenate(edges)), lane_edges)
