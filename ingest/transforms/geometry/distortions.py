"""Transforms that bend the plane."""

from collections.abc import Iterator, Sequence
from typing import Any

import cv2
import numpy as np

from actors import operations as op
from actors.backends.cpu.volumes import filtered
from actors.operations import Canvas, Operation
from actors.operations.mappings import Filter
from ingest import arguments
from ingest.transforms.geometry.affine import Warping, pair
from ingest.transforms.geometry.basic import Fill
from ingest.transforms.rng import Rng


class _Distortion(Warping):
    def __init__(self, interpolation: Any, fill: Fill | None) -> None:
        super().__init__(interpolation, fill)
        arguments.choice("interpolation", self.interpolation, ("nearest", "bilinear"))


class RandomPerspective(_Distortion):
    """Sometimes moves the four corners inwards, each by its own amount.

    Args:
        distortion_scale: The most that a corner moves, as a share of half a side.
        p: The probability that it is applied.
        interpolation: "nearest" or "bilinear".
        fill: The colour of new pixels, as one byte or one for each channel.

    >>> steps = [T.CenterCrop(64), T.RandomPerspective(0.3, p=1, fill=128)]
    >>> ingest.Recipe(steps)(source[0])["image"].shape
    (3, 64, 64)
    """

    def __init__(
        self,
        distortion_scale: float = 0.5,
        p: float = 0.5,
        interpolation: Any = "bilinear",
        fill: Fill = 0,
    ) -> None:
        self.distortion_scale = arguments.number("distortion_scale", distortion_scale, 0, 1)
        self.p = arguments.number("p", p, 0, 1)
        super().__init__(interpolation, fill)

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        if not rng.happens(self.p):
            return
        size = canvas.width, canvas.height
        far = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
        reach = [int(self.distortion_scale * (side // 2)) for side in size]
        inwards = np.array([[rng.integer(0, most) for most in reach] for _ in far])
        corners = far * np.subtract(size, 1) - 0.5
        moved = corners + inwards * (1 - 2 * far)
        matrix = cv2.getPerspectiveTransform(np.float32(moved), np.float32(corners))
        yield op.Perspective(matrix, self.interpolation == "bilinear", self.fill)


class ElasticTransform(_Distortion):
    """Shifts each pixel by smoothed noise.

    Args:
        alpha: The noise's strength, or one for each of (x, y).
        sigma: The deviation of its smoothing, or one for each of (x, y).
        interpolation: "nearest" or "bilinear".
        fill: The colour of new pixels, as one byte or one for each channel.

    >>> steps = [T.CenterCrop(64), T.ElasticTransform(alpha=80, sigma=6)]
    >>> ingest.Recipe(steps)(source[0])["image"].shape
    (3, 64, 64)
    """

    def __init__(
        self,
        alpha: float | Sequence[float] = 50.0,
        sigma: float | Sequence[float] = 5.0,
        interpolation: Any = "bilinear",
        fill: Fill = 0,
    ) -> None:
        self.alpha, self.sigma = _for_both("alpha", alpha), _for_both("sigma", sigma)
        super().__init__(interpolation, fill)

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        shifts = []
        noise = rng.generator().random((2, *canvas.sides), np.float32) * 2 - 1
        for plane, alpha, sigma in zip(noise, self.alpha, self.sigma, strict=True):
            side = int(8 * sigma + 1) | 1
            axes = zip((1, *canvas.sides), (1, side, side), (1, *self.sigma[::-1]), strict=True)
            smooth = filtered(plane[None, ..., None], [Filter.gaussian(*axis) for axis in axes])
            shifts.append(smooth[0] * np.float32(alpha / 2))
        yield op.Displace(np.dstack(shifts), self.interpolation == "bilinear", self.fill)


def _for_both(name: str, value: float | Sequence[float]) -> tuple[float, float]:
    values = list(value) if isinstance(value, Sequence) else [value]
    return pair(name, values * 2 if len(values) == 1 else values, 0) or (0, 0)
