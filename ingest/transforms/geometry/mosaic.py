"""Four images in one."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from actors import operations as op
from actors.kinds.objects import Objects
from actors.operations import Canvas, Operation, Partner, Sides
from ingest import arguments
from ingest.order import hashing
from ingest.transforms.base import Size
from ingest.transforms.geometry.basic import Fill, colour_of
from ingest.transforms.geometry.scale import Scaling, fitted
from ingest.transforms.objects import NeedsBoxes
from ingest.transforms.rng import Rng

_MIDDLE = 0.25, 0.75
_SHIFT = 0.1


class Mosaic(Scaling, NeedsBoxes):
    """Joins the sample and three partners, which meet at a point in the middle half of the result.

    The partners depend only on the seed, the epoch and the sample's id. This must be a recipe's
    first step.

    Args:
        size: The side of a square, or (height, width).
        scale_range: The least and the most factor. Each image is resized to what fits `size`, times
            one such factor.
        p: The probability of a mosaic. Otherwise the sample is alone, near the centre.
        fill: The colour of new pixels, as one byte or one for each channel.
        interpolation: "bilinear", "bicubic", "nearest" or "nearest-exact".
        antialias: Whether shrinking averages over all pixels, as Pillow does.

    >>> step = Mosaic(640, scale_range=(0.5, 1.5), p=1.0)
    """

    is_random = is_single = takes_partners = True
    works_on_frames = False

    def __init__(
        self,
        size: int | Sequence[int],
        scale_range: tuple[float, float] = (0.5, 1.5),
        p: float = 1.0,
        fill: Fill = 114,
        interpolation: Any = "bilinear",
        antialias: bool | None = True,
    ) -> None:
        self.size = arguments.size("size", size)
        self.fill = colour_of(fill)
        arguments.integer("size", min(self.size), least=4)
        self.scale_range = arguments.interval("scale_range", scale_range, 1e-6)
        self.p = arguments.number("p", p, 0, 1)
        super().__init__(interpolation, antialias)

    def partners(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns which of these samples have partners, and three random integers for each."""
        numbers = hashing.keys(hashing.keys(keys, np.array([0]))[:, None], np.arange(4)) >> 11
        has_partners = numbers[:, 0] < self.p * 2.0**53
        return has_partners, numbers[has_partners, 1:].astype(np.int64)

    @property
    def fixed_size(self) -> Size:
        return self.size

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        scale = rng.uniform(*self.scale_range)
        if not canvas.partners:
            yield from self._alone(canvas.sides, scale, rng)
            return
        point = tuple(int(side * rng.uniform(*_MIDDLE)) for side in self.size)
        quarters = [(0, 0), (0, 1), (1, 0), (1, 1)]
        rng.shuffle(quarters)

        def placed(sides: Sides, quarter: Sides) -> list[Operation]:
            after = fitted(sides, self.size, scale)
            corner = tuple(point[i] - after[i] * quarter[i] for i in (0, 1))
            return self._placed(sides, after, corner, self.size, self.fill)

        yield from placed(canvas.sides, quarters[0])
        for partner, quarter in zip(canvas.partners, quarters[1:], strict=True):
            if partner:
                yield from _pasted(canvas, partner, placed(partner.canvas.sides, quarter))

    def _alone(self, sides: Sides, scale: float, rng: Rng) -> list[Operation]:
        after = fitted(sides, self.size, scale)
        centre = [side * (0.5 + rng.uniform(-_SHIFT, _SHIFT)) for side in self.size]
        corner = tuple(round(centre[i] - after[i] / 2) for i in (0, 1))
        return self._placed(sides, after, corner, self.size, self.fill)


def _pasted(canvas: Canvas, partner: Partner, steps: list[Any]) -> Iterator[Operation]:
    crop, resize, pad = steps
    if (pixels := partner.decode(crop)) is None:
        return
    for step in steps:
        partner.canvas.apply(step)
    for name, follower in canvas.followers.items():
        if isinstance(follower, Objects) and isinstance(
            theirs := partner.canvas.followers[name], Objects
        ):
            follower.join(theirs)
    yield op.Paste(pad.top, pad.left, pixels, resize)
