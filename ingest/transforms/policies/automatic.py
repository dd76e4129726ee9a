"""Transforms that pick among operations at random."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from actors import operations as op
from actors.kinds.schema import Schema
from actors.operations import Canvas, Operation
from ingest import arguments
from ingest.errors import ConfigError
from ingest.transforms.geometry.affine import Warping
from ingest.transforms.geometry.basic import Fill
from ingest.transforms.policies import learnt
from ingest.transforms.rng import Rng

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
    """The strength of each operation at the greatest magnitude."""

    shear: float
    shift: tuple[float, float]
    degrees: float
    factor: float
    lost_bits: int
    bits: int = 8


class _Policy(Warping):
    def __init__(self, num_magnitude_bins: int, interpolation: Any, fill: Fill | None) -> None:
        self.num_magnitude_bins = arguments.integer(
            "num_magnitude_bins", num_magnitude_bins, least=2
        )
        super().__init__(interpolation, fill)

    def _limits(self, canvas: Canvas) -> _Limits:
        return _Limits(0.3, (150 / 331 * canvas.width, 150 / 331 * canvas.height), 30, 0.9, 4)

    def _pick(self, canvas: Canvas, rng: Rng, magnitude: int) -> Iterator[Operation]:
        name = OPERATIONS[rng.integer(0, len(OPERATIONS) - 1)]
        return self._make(name, canvas, rng, magnitude)

    def _make(self, name: str, canvas: Canvas, rng: Rng, magnitude: int) -> Iterator[Operation]:
        share = magnitude / (self.num_magnitude_bins - 1)
        most = self._limits(canvas)
        signed = -share if rng.happens(0.5) else share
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
            yield op.Posterize(most.bits - round(share * most.lost_bits))
        elif name == "solarize":
            yield op.Solarize(255 * (1 - share))
        elif name == "invert":
            yield op.Solarize(0)
        elif name != "identity":
            yield op.Autocontrast() if name == "autocontrast" else op.Equalize()


class RandAugment(_Policy):
    """Applies a few random operations, all at one magnitude.

    Args:
        num_ops: How many operations each sample gets.
        magnitude: Their strength, from 0 to below `num_magnitude_bins`.
        num_magnitude_bins: The number of magnitudes.
        interpolation: "nearest", "bilinear" or "bicubic".
        fill: The colour of new pixels, as one byte or one for each channel.

    >>> steps = [T.RandomResizedCrop(64), T.RandAugment(num_ops=2, magnitude=9)]
    >>> ingest.Recipe(steps)(source[0])["image"].shape
    (3, 64, 64)
    """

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

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        for _ in range(self.num_ops):
            yield from self._pick(canvas, rng, self.magnitude)


class TrivialAugmentWide(_Policy):
    """Applies one random operation, at a random magnitude.

    Args:
        num_magnitude_bins: The number of magnitudes.
        interpolation: "nearest", "bilinear" or "bicubic".
        fill: The colour of new pixels, as one byte or one for each channel.

    >>> steps = [T.RandomResizedCrop(64), T.TrivialAugmentWide()]
    >>> ingest.Recipe(steps)(source[0])["image"].shape
    (3, 64, 64)
    """

    def __init__(
        self, num_magnitude_bins: int = 31, interpolation: Any = "nearest", fill: Fill | None = None
    ) -> None:
        super().__init__(num_magnitude_bins, interpolation, fill)

    def _limits(self, canvas: Canvas) -> _Limits:
        return _Limits(0.99, (32, 32), 135, 0.99, 6)

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        return self._pick(canvas, rng, rng.integer(0, self.num_magnitude_bins - 1))


class AutoAugment(_Policy):
    """Applies one of the 25 pairs of operations that were learnt for a dataset.

    Args:
        policy: "imagenet", "cifar10" or "svhn".
        interpolation: "nearest", "bilinear" or "bicubic".
        fill: The colour of new pixels, as one byte or one for each channel.

    >>> steps = [T.CenterCrop(64), T.AutoAugment("cifar10")]
    >>> ingest.Recipe(steps)(source[0])["image"].shape
    (3, 64, 64)
    """

    def __init__(
        self, policy: Any = "imagenet", interpolation: Any = "nearest", fill: Fill | None = None
    ) -> None:
        name = getattr(policy, "value", policy)
        self.policy = arguments.choice("policy", name, learnt.NAMES)
        self._pairs = learnt.pairs_of(self.policy)
        super().__init__(10, interpolation, fill)

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        for name, probability, magnitude in self._pairs[rng.integer(0, len(self._pairs) - 1)]:
            if rng.happens(probability):
                yield from self._make(name, canvas, rng, magnitude)


class AugMix(_Policy):
    """Blends the image with several chains of random operations.

    Args:
        severity: The greatest magnitude, from 1 to 10.
        mixture_width: The number of chains.
        chain_depth: The operations in each chain, or -1 for one to three.
        alpha: The parameter of the Beta and Dirichlet distributions that give the weights.
        all_ops: Whether brightness, colour, contrast and sharpness are among the operations.
        interpolation: "nearest", "bilinear" or "bicubic".
        fill: The colour of new pixels, as one byte or one for each channel.

    >>> steps = [T.CenterCrop(64), T.AugMix(severity=5, all_ops=False)]
    >>> ingest.Recipe(steps)(source[0])["image"].shape
    (3, 64, 64)
    """

    def __init__(
        self,
        severity: int = 3,
        mixture_width: int = 3,
        chain_depth: int = -1,
        alpha: float = 1.0,
        all_ops: bool = True,
        interpolation: Any = "bilinear",
        fill: Fill | None = None,
    ) -> None:
        self.severity = arguments.choice("severity", severity, range(1, 11))
        self.mixture_width = arguments.integer("mixture_width", mixture_width, least=1)
        self.chain_depth = arguments.integer("chain_depth", chain_depth)
        self.alpha = arguments.number("alpha", alpha, 1e-6)
        self.all_ops = arguments.flag("all_ops", all_ops)
        super().__init__(10, interpolation, fill)

    def bound(self, schema: Schema, classes: int) -> Self:
        if schema.followers:
            raise ConfigError("AugMix blends several warps, which no label map or box can follow")
        return self

    def _limits(self, canvas: Canvas) -> _Limits:
        return _Limits(0.3, (canvas.width / 3, canvas.height / 3), 30, 0.9, lost_bits=4, bits=4)

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        names = [name for name in OPERATIONS[1:] if self.all_ops or name not in _FACTORS]
        generator, chains = rng.generator(), [list[Operation]()]
        own = generator.beta(self.alpha, self.alpha)
        others = (1 - own) * generator.dirichlet([self.alpha] * self.mixture_width)
        for _ in others:
            chains.append([])
            for _ in range(self.chain_depth if self.chain_depth > 0 else rng.integer(1, 3)):
                name = names[rng.integer(0, len(names) - 1)]
                chains[-1] += self._make(name, canvas, rng, rng.integer(0, self.severity - 1))
        yield op.WeightedSum([own, *others], chains)
