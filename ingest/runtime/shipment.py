"""Takes a user's object to the workers, each of which unpickles it once, not for every task."""

import pickle
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from actors.user_code.modules import ModuleReloader
from ingest.errors import ConfigError
from ingest.runtime.executor import Stage

_MOST_KEPT = 4
_arrived: dict[str, Any] = {}


def pickled_stages(stages: Sequence[Stage], dumps: Callable[[Any], bytes]) -> bytes:
    """Returns the stages' functions, or says what the user can do if they cannot travel."""
    try:
        return dumps([stage.function for stage in stages])
    except Exception as error:
        raise ConfigError(
            f"the recipe cannot be sent to the workers: {error}. "
            "Let a Map's function create such objects itself"
        ) from None


class Shipment:
    """An object for the workers. It is pickled when first needed, so later changes stay behind."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def open(self) -> Any:
        return self._value

    @cached_property
    def packed(self) -> "PickledShipment":
        import cloudpickle  # here, since `make gpu` runs on machines that lack it

        try:
            data = cloudpickle.dumps((ModuleReloader(), self._value))
        except Exception as error:
            raise ConfigError(
                f"the dataset cannot be sent to the workers: {error}. "
                "Let it open files and make locks on first use, or use no workers"
            ) from None
        # As an array, Ray's workers see it in shared memory.
        return PickledShipment(xxhash.xxh3_128_hexdigest(data), np.frombuffer(data, np.uint8))

    def __reduce__(self) -> tuple[Any, ...]:
        return PickledShipment, (self.packed.digest, self.packed.data)


class PickledShipment:
    def __init__(self, digest: str, data: np.ndarray) -> None:
        self.digest, self.data = digest, data

    def open(self) -> Any:
        is_known = self.digest in _arrived
        value = _arrived.pop(self.digest) if is_known else pickle.loads(self.data.data)[1]
        _arrived[self.digest] = value
        for digest in [*_arrived][:-_MOST_KEPT]:
            del _arrived[digest]
        return value
