"""The user's own function as a step."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Self

import numpy as np

from actors.kinds.schema import Schema
from actors.operations import Canvas, Operation, UserFunction
from actors.operations.levels import MapRange
from actors.user_code.generators import generators_in
from actors.user_code.modules import ModuleReloader
from actors.user_code.seeds import seeded
from ingest.errors import ConfigError
from ingest.transforms.base import ANY_SAMPLES, SampleTransform
from ingest.transforms.rng import Rng


class UserStep(SampleTransform):
    """Runs code that may draw from the global generators, or from some of its own."""

    calls_user_code = True
    _generators: list[Any] | None = None

    @abstractmethod
    def _user_code(self) -> object: ...

    def _seeded(self, key: int) -> AbstractContextManager[None]:
        if self._generators is None:
            self._generators = generators_in(self._user_code())
        return seeded(key, self._generators)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the generators out.

        A module's do not travel with its function, so each process looks anew.
        """
        own = {n: value for n, value in vars(self).items() if n not in ("_generators", "_first")}
        return {"_first": ModuleReloader(), **own}


class Map(UserStep):
    """Runs a function of your own on each sample, in the decode worker.

    Python's, NumPy's and torch's generators are fixed by seed, epoch and sample while it runs. The
    image may come back as an array or a tensor of a new size, and other values must come for every
    sample. Floats may run from 0 to 1, or keep the range that they came in. `Normalize` takes one
    range for all samples, and asks for `max_value` if that is unclear.

    Args:
        fn: It is called as `fn(sample, rng)`. `sample` holds `image` (H,W,C), `index`, `label` if
            there is one, and the chosen columns. `rng` is the sample's own NumPy generator. The
            dict that it returns must hold `image`; its other values replace or join the sample's.

    >>> def corner(sample, rng):
    ...     return {"image": sample["image"][:10, :20]}
    >>> ingest.Recipe([T.Map(corner)])(source[0])["image"].shape
    (3, 10, 20)
    """

    takes = ANY_SAMPLES

    def __init__(self, fn: Callable[[dict[str, Any], np.random.Generator], dict[str, Any]]) -> None:
        if not callable(fn):
            raise ConfigError(f"Map needs a function fn(sample, rng), not {fn!r}")
        self.fn, self._range = fn, MapRange()

    def bound(self, schema: Schema, classes: int) -> Self:
        bound = copy.copy(self)
        bound._range = MapRange()
        return bound

    def _user_code(self) -> object:
        return self.fn

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        yield UserFunction(partial(self._call, rng.key()), range=self._range)

    def _call(self, key: int, sample: dict[str, Any]) -> Any:
        with self._seeded(key):
            return self.fn(sample, np.random.Generator(np.random.PCG64(key)))
