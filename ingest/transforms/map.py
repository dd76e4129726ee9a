"""The user's own function as a step."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from actors.operations import Canvas, Operation, UserFunction
from ingest.errors import ConfigError
from ingest.transforms.base import ANY_SAMPLES, SampleTransform
from ingest.transforms.chance import Chance


class Map(SampleTransform):
    """Runs `fn(sample, rng)` in the decode worker.

    `sample` holds `image` (H,W,C), `index`, `label` if there is one, and the chosen columns.
    The dict that `fn` returns must hold `image`; its other values replace or join the sample's.
    Take all chance from `rng`, or the result will not repeat.
    """

    takes = ANY_SAMPLES

    def __init__(self, fn: Callable[[dict[str, Any], np.random.Generator], dict[str, Any]]) -> None:
        if not callable(fn):
            raise ConfigError(f"Map needs a function fn(sample, rng), not {fn!r}")
        self.fn = fn

    def draw(self, canvas: Canvas, chance: Chance) -> Iterator[Operation]:
        rng = chance.generator()
        yield UserFunction(lambda sample: self.fn(sample, rng))
