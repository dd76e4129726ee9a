"""Back ends execute concrete operations: `cpu` sample by sample, the others a planned block."""

from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any, NamedTuple, Protocol

import numpy as np

from actors.backends.plans.device_plan import DevicePlan
from actors.backends.plans.results import Results


class Entry(NamedTuple):
    backend: str
    """The back end's class, as `module:name`."""
    needs: tuple[str, ...]
    needs_on_gpu: tuple[str, ...] = ()


BATCH_BACKENDS = {
    "torch": Entry("actors.backends.torch:TorchBackend", ("torch",), ("nvidia.nvimgcodec",)),
    "dali": Entry("actors.backends.dali:DaliBackend", ("nvidia.dali", "torch")),
}
"""The back ends that decode whole batches, in order of preference."""


class BatchBackend(Protocol):
    """A back end that decodes whole batches, on "cpu" or "cuda:N". Each thread has its own."""

    def __init__(self, device: str, *, regions: bool, fuses: bool) -> None: ...

    def run(self, plan: DevicePlan) -> Results: ...

    def fetch(self, arrays: Any) -> np.ndarray: ...


def create(name: str, device: str, *, regions: bool = True, fuses: bool = False) -> BatchBackend:
    """Makes a back end.

    With `regions` it decodes only what is needed, and with `fuses` it uses Triton.
    """
    kind: type[BatchBackend] = resolve_name(BATCH_BACKENDS[name].backend)
    return kind(device, regions=regions, fuses=fuses)


def installed(*, on_gpu: bool = False) -> list[str]:
    def has(module: str) -> bool:
        return bool(find_spec(module.partition(".")[0]) and find_spec(module))

    return [
        name
        for name, entry in BATCH_BACKENDS.items()
        if all(map(has, entry.needs + (entry.needs_on_gpu if on_gpu else ())))
    ]
