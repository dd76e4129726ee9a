"""The operations of timm's RandAugment and AutoAugment, whose scales differ from torchvision's."""

import math
from bisect import bisect
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from actors import operations as op
from actors.operations import Canvas, Operation
from ingest.transforms.base import SampleTransform, Size, Transform
from ingest.transforms.containers import RandomChoice
from ingest.transforms.geometry.affine import affine
from ingest.transforms.geometry.basic import Fill, colour_of, kernel_of
from ingest.transforms.rng import Rng

_FACTORS = {
    "Brightness": op.Brightness,
    "Color": op.Saturation,
    "Contrast": op.Contrast,
    "Sharpness": op.Sharpness,
}
_UNSIGNED: dict[str, Any] = {
    "AutoContrast": lambda level: op.Autocontrast(),
    "Equalize": lambda level: op.Equalize(),
    "Invert": lambda level: op.Solarize(0),
    "Desaturate": lambda level: op.Saturation(max(0, 0.5 - level / 2)),
    "Posterize": lambda level: op.Posterize(min(8, int(4 * level))),
    "PosterizeIncreasing": lambda level: op.Posterize(max(0, 4 - int(4 * level))),
    "PosterizeOriginal": lambda level: op.Posterize(min(8, 4 + int(4 * level))),
    "Solarize": lambda level: op.Solarize(min(256, int(256 * level))),
    "SolarizeIncreasing": lambda level: op.Solarize(max(0, 256 - int(256 * level))),
    "SolarizeAdd": lambda level: op.LiftShadows(min(128, int(110 * level))),
}
_WARPS = "Rotate", "ShearX", "ShearY", "TranslateX", "TranslateY", "TranslateXRel", "TranslateYRel"
NAMES = (*_UNSIGNED, *_FACTORS, *(f"{name}Increasing" for name in _FACTORS), *_WARPS)


class AugmentOp(SampleTransform):
    """One of timm's operations.

    `magnitude` is (mean, deviation, most) out of 10, and `reach` is a shift's (share, pixels).
    """

    is_random = keeps_size = True

    def __init__(
        self,
        name: str,
        p: float,
        magnitude: tuple[float, float, float],
        reach: tuple[float, float],
        interpolations: Sequence[Any],
        fill: Fill,
    ) -> None:
        self.name, self.p, self.magnitude, self._reach = name, p, magnitude, reach
        self._kernels = [*map(kernel_of, interpolations)]
        self._fill = colour_of(fill)

    @property
    def moves_pixels(self) -> bool:
        return self.name in _WARPS

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        if not rng.happens(self.p):
            return
        mean, deviation, most = self.magnitude
        drawn = rng.uniform(0, mean) if deviation == math.inf else rng.normal(mean, deviation)
        level = max(0, min(drawn, most)) / 10
        signed = -level if rng.happens(0.5) else level
        if self.name in _UNSIGNED:
            yield _UNSIGNED[self.name](level)
        elif self.name in _FACTORS:
            yield _FACTORS[self.name](0.1 + 1.8 * level)
        elif self.name in _WARPS:
            kernel = self._kernels[rng.integer(0, len(self._kernels) - 1)]
            yield affine(self._matrix(canvas, signed), canvas.sides, kernel, self._fill)
        else:
            yield _FACTORS[self.name.removesuffix("Increasing")](max(0.1, 1 + 0.9 * signed))

    def _matrix(self, canvas: Canvas, signed: float) -> np.ndarray:
        if self.name == "Rotate":
            return op.Rotate(30 * signed, True).as_affine(canvas.height, canvas.width).matrix
        matrix, axis = np.eye(2, 3), int("Y" in self.name)
        if self.name.startswith("Shear"):  # about the corner, half a pixel from the first centre
            matrix[axis, 1 - axis], matrix[axis, 2] = 0.3 * signed, 0.15 * signed
        else:
            share, pixels = self._reach
            is_relative = self.name.endswith("Rel")
            matrix[axis, 2] = signed * (share * canvas.sides[1 - axis] if is_relative else pixels)
        return matrix


class SomeOf(RandomChoice):
    """Applies `count` different ones of `transforms`, by the weights `p`."""

    def __init__(self, transforms: Sequence[Transform], p: Sequence[float], count: int) -> None:
        super().__init__(transforms, p)
        self.count = count

    def size_after(self, size: Size) -> Size:
        return size if self.keeps_size else (None,) * len(size)

    def _chosen(self, rng: Rng) -> Sequence[Any]:
        weights, chosen = list(self.p), []
        for _ in range(self.count):
            ends = [*accumulate(weights)]
            at = bisect(ends, rng.uniform(0, ends[-1]), hi=len(ends) - 1)
            weights[at] = 0
            chosen.append(self.transforms[at])
        return chosen
