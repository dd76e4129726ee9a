"""Aspect-ratio buckets: their shapes, and each pass of the stream sorted into their queues."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import xxhash

from actors.blocks.failures import MAX_PIXELS
from ingest import arguments
from ingest.errors import ConfigError
from ingest.order.stream import Permutations, Stream

BucketShape = tuple[int, int]

_MOST_BUCKETS = 256  # so that a sample's bucket takes one byte
_ROWS_AT_ONCE = 1 << 15  # so that the arithmetic stays in the processor's cache
_KEPT_PASSES = 3


def buckets(side: int, multiple: int = 64) -> list[tuple[int, int]]:
    """Lists shapes of about `side`² pixels and no more, for `Loader(buckets=…)`.

    Args:
        side: The side of the square among them.
        multiple: Every height and width is a multiple of it.

    Returns:
        Pairs of (height, width), from the widest to the tallest, at most about 4 to 1.

    Raises:
        ConfigError: `side` is less than `multiple`.

    >>> ingest.buckets(256)
    [(128, 512), (192, 320), (256, 256), (320, 192), (512, 128)]
    """
    multiple = arguments.integer("multiple", multiple, least=1)
    side = arguments.integer("side", side, least=multiple)
    square = side // multiple * multiple
    shorts = (short for short in range(multiple, square + 1, multiple) if 2 * short >= side)
    wide = [(short, side * side // short // multiple * multiple) for short in shorts]
    shapes = {*wide, (square, square), *((width, height) for height, width in wide)}
    return sorted(shapes, key=lambda shape: Fraction(*shape))


def checked_shapes(shapes: Any) -> tuple[BucketShape, ...]:
    """Checks the argument `buckets`. None gives no shapes."""
    if shapes is None:
        return ()
    listed = shapes.tolist() if isinstance(shapes, np.ndarray) else shapes
    is_list = isinstance(listed, list | tuple) and len(listed) > 0
    if not is_list or not all(isinstance(one, list | tuple) and len(one) == 2 for one in listed):
        raise ConfigError(
            "buckets must be a list of (height, width), such as ingest.buckets(512) gives, "
            f"not {shapes!r:.80}"
        )
    if len(listed) > _MOST_BUCKETS:
        raise ConfigError(f"there can be {_MOST_BUCKETS} buckets, not {len(listed):,}")
    found: dict[Fraction, BucketShape] = {}
    for shape in (arguments.size("a bucket's side", one) for one in listed):
        if shape[0] * shape[1] > MAX_PIXELS:
            raise ConfigError(f"the bucket {shape} has more than {MAX_PIXELS:,} pixels")
        if (twin := found.setdefault(Fraction(*shape), shape)) != shape:
            raise ConfigError(
                f"the buckets {twin} and {shape} have the same aspect ratio, so one of them "
                "would stay empty; leave it out"
            )
    return tuple(found.values())


def nearest(shapes: Sequence[BucketShape], sizes: np.ndarray) -> np.ndarray:
    """Returns the bucket of each row of height and width. Of two as near, the first is taken.

    Squared ratios are compared, since a logarithm may round differently on another machine.
    A size of zero stands for a bad sample, and counts as a square.
    """
    order = sorted(range(len(shapes)), key=lambda number: Fraction(*shapes[number]))
    edges = []
    for low, high in pairwise(order):
        edge = float(Fraction(*shapes[low]) * Fraction(*shapes[high]))
        edges.append(edge if low < high else np.nextafter(edge, 0))
    found = np.empty(len(sizes), np.uint8)
    for at in range(0, len(sizes), _ROWS_AT_ONCE):
        heights, widths = np.square(sizes[at : at + _ROWS_AT_ONCE].clip(1), dtype=float).T
        found[at : at + _ROWS_AT_ONCE] = np.take(order, np.searchsorted(edges, heights / widths))
    return found


@dataclass(frozen=True, eq=False)
class Queues:
    """The queues of the buckets. Each holds its samples of one pass, in the stream's order."""

    stream: Stream
    shapes: Sequence[BucketShape]
    bucket_of: np.ndarray
    """The bucket of each sample."""
    is_read_in_turn: bool
    """Whether the samples are read in the stream's order, so that a step waits for its last."""
    _passes: dict[int, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict, repr=False)

    @property
    def vary(self) -> bool:
        """Whether their lengths differ from pass to pass, as with `mix` and `balance`."""
        return self.stream.shuffle and not isinstance(self.stream.order, Permutations | None)

    def lengths(self, number: int) -> np.ndarray:
        """Returns the length of each queue in this pass."""
        return self._sorted(number)[1] if self.vary else self._members

    def offsets(self, number: int, buckets: Any, places: np.ndarray) -> np.ndarray:
        """Returns how far into this pass the samples at these places of these queues lie."""
        offsets, lengths = self._sorted(number)
        return np.asarray(offsets[(np.cumsum(lengths) - lengths)[buckets] + places], np.int64)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of each sample's bucket. Larger shapes with the same samples keep it."""
        return xxhash.xxh3_64_hexdigest(self.bucket_of.data, len(self.shapes))

    @cached_property
    def _members(self) -> np.ndarray:
        return np.bincount(self.bucket_of, minlength=len(self.shapes))

    def _sorted(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        if (found := self._passes.get(number)) is None:
            for oldest in [*self._passes][: 1 - _KEPT_PASSES]:
                self._passes.pop(oldest, None)
            found = self._passes[number] = self._sort(number)
        return found

    def _sort(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        samples = self.stream.samples
        found = np.empty(samples, np.uint8)
        for at in range(0, samples, _ROWS_AT_ONCE):
            positions = number * samples + np.arange(at, min(at + _ROWS_AT_ONCE, samples))
            found[at : at + _ROWS_AT_ONCE] = self.bucket_of[self.stream.at(positions)[0]]
        offsets = np.argsort(found, kind="stable").astype(np.min_scalar_type(samples))
        return offsets, np.bincount(found, minlength=len(self.shapes))
