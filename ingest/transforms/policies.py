"""Transforms that pick from fourteen operations at random."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

from actors import operations as op
from actors.operations import Canvas, Operation
from ingest import arguments
from ingest.errors import ConfigError
from ingest.transforms.affine import Warping
from ingest.transforms.chance import Chance
from ingest.transforms.geometry import Fill

_FACTORS = {
    "brightness": op.Brightness,
    "colour": op.Saturation,
    "contrast": op.Contrast,
    "sharpness": op.Sharpness,
}
OPERATIONS = (
    *("identity", "shear x", "shear y", "shift x", "shift y", "rotate"),
    *_FACTORS,
    *("posterize", "solarize", "autocontrast", "equalize"),
)


class _Limits(NamedTuple):
    """At the greatest magnitude."""

    shear: float
    shift: tuple[float, float]
    degrees: float
    factor: float
    lost_bits: int


class _Policy(Warping):
    def __init__(self, num_magnitude_bins: int, interpolation: Any, fill: Fill | None) -> None:
        self.num_magnitude_bins = arguments.integer(
            "num_magnitude_bins", num_magnitude_bins, least=2
        )
        super().__init__(interpolation, fill)

    @abstractmethod
    def _limits(self, canvas: Canvas) -> _Limits: ...

    def _pick(self, canvas: Canvas, chance: Chance, magnitude: int) -> Iterator[Operation]:
        name = OPERATIONS[chance.integer(0, len(OPERATIONS) - 1)]
        share, most = magnitude / (self.num_magnitude_bins - 1), self._limits(canvas)
        signed = -share if chance.happens(0.5) else share
        is_x = name.endswith(" x")
        if name.startswith("shear"):
            angle = math.degrees(math.atan(signed * most.shear))
            yield self._warp(canvas, shear=(angle, 0) if is_x else (0, angle), center=(0, 0))
        elif name.startswith("shift"):
            across, down = (int(signed * pixels) for pixels in most.shift)
            yield self._warp(canvas, shift=(across, 0) if is_x else (0, down))
        elif name == "rotate":
            yield self._warp(canvas, -signed * most.degrees)
        elif name in _FACTORS:
            yield _FACTORS[name](1 + signed * most.factor)
        elif name == "posterize":
            yield op.Posterize(8 - round(share * most.lost_bits))
        elif name == "solarize":
            yield op.Solarize(255 * (1 - share))
        elif name != "identity":
            yield op.Autocontrast() if name == "autocontrast" else op.Equalize()


class RandAugment(_Policy):
    """`num_ops` operations, all at `magnitude`."""

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: Any = "nearest",
        fill: Fill | None = None,
    ) -> None:
        self.num_ops = arguments.integer("num_ops", num_ops, least=0)
        self.magnitude = arguments.integer("magnitude", magnitude, least=0)
        super().__init__(num_magnitude_bins, interpolation, fill)
        if magnitude >= num_magnitude_bins:
            raise ConfigError(f"magnitude must be below {num_magnitude_bins}, not {magnitude}")

    def _limits(self, canvas: Canvas) -> _Limits:
        return _Limits(0.3, (150 / 331 * canvas.width, 150 / 331 * canvas.height), 30, 0.9, 4)

    def draw(self, canvas: Canvas, chance: Chance) -> Iterator[Operation]:
        for _ in range(self.num_ops):
            yield from self._pick(canvas, chance, self.magnitude)


class TrivialAugmentWide(_Policy):
    """One operation, at a random magnitude."""

    def __init__(
        self, num_magnitude_bins: int = 31, interpolation: Any = "nearest", fill: Fill | None = None
    ) -> None:
        super().__init__(num_magnitude_bins, interpolation, fill)

    def _limits(self, canvas: Canvas) -> _Limits:
        return _Limits(0.99, (32, 32), 135, 0.99, 6)

    def draw(self, canvas: Canvas, chance: Chance) -> Iterator[Operation]:
        return self._pick(canvas, chance, chance.integer(0, self.num_magnitude_bins - 1))
