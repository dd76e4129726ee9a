"""Back ends execute concrete operations: `cpu` sample by sample, the others a planned block."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple, Protocol

import numpy as np

from actors.backends.plans.planning import Plan
from actors.backends.plans.results import Results


class Entry(NamedTuple):
    module: str
    """That holds its `Backend`."""
    needs: tuple[str, ...]
    needs_on_gpu: tuple[str, ...] = ()


BATCH_BACKENDS = {
    "dali": Entry("actors.backends.dali", ("nvidia.dali", "torch")),
    "torch": Entry("actors.backends.torch", ("torch",), ("nvidia.nvimgcodec",)),
}
"""In order of preference."""


class BatchBackend(Protocol):
    """One thread's instance. The device is "cpu" or "cuda:N", and the code is the same for both."""

    def __init__(self, device: str, *, regions: bool, fuses: bool) -> None: ...

    def run(self, plan: Plan) -> Results: ...

    def fetch(self, arrays: Any) -> np.ndarray: ...


def create(name: str, device: str, *, regions: bool = True, fuses: bool = False) -> BatchBackend:
    """With `regions` it decodes only what is needed, and with `fuses` it uses Triton."""
    kind: type[BatchBackend] = import_module(BATCH_BACKENDS[name].module).Backend
    return kind(device, regions=regions, fuses=fuses)


def installed(*, on_gpu: bool = False) -> list[str]:
    """Best first."""

    def has(module: str) -> bool:
        return bool(find_spec(module.partition(".")[0]) and find_spec(module))

    return [
        name
        for name, entry in BATCH_BACKENDS.items()
        if all(map(has, entry.needs + entry.needs_on_gpu * on_gpu))
    ]
