"""Changes of colour."""

import math
from collections.abc import Iterator, Sequence

from actors import operations as op
from actors.operations import Canvas, Operation
from ingest import arguments
from ingest.transforms.base import SampleTransform
from ingest.transforms.chance import Chance

Amount = float | Sequence[float] | None


class ColorJitter(SampleTransform):
    """Brightness, contrast, saturation and hue, in random order.

    Each is a range (min, max), or a number a for (1 - a, 1 + a); for hue, (-a, a) turns.
    """

    def __init__(
        self,
        brightness: Amount = None,
        contrast: Amount = None,
        saturation: Amount = None,
        hue: Amount = None,
    ) -> None:
        self.brightness = _range("brightness", brightness, 1, 0, math.inf)
        self.contrast = _range("contrast", contrast, 1, 0, math.inf)
        self.saturation = _range("saturation", saturation, 1, 0, math.inf)
        self.hue = _range("hue", hue, 0, -0.5, 0.5)

    def _draw(self, canvas: Canvas, chance: Chance) -> Iterator[Operation]:
        operations = [
            operation(chance.uniform(*limits))
            for operation, limits in (
                (op.Brightness, self.brightness),
                (op.Contrast, self.contrast),
                (op.Saturation, self.saturation),
                (op.Hue, self.hue),
            )
            if limits
        ]
        chance.shuffle(operations)
        yield from operations


def _range(
    name: str, amount: Amount, neutral: float, low: float, high: float
) -> tuple[float, float] | None:
    if amount is None:
        return None
    if not isinstance(amount, Sequence):
        spread = arguments.number(name, amount, 0, high)
        amount = (max(low, neutral - spread), neutral + spread)
    limits = arguments.interval(name, amount, low, high)
    return None if limits == (neutral, neutral) else limits
