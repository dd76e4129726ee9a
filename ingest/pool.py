"""Where, and with what, samples are decoded."""

from dataclasses import KW_ONLY, dataclass

from ingest import arguments
from ingest.errors import ConfigError


@dataclass(frozen=True)
class Pool:
    """`workers` is per rank: a count or (min, max). The default shares what is free."""

    backend: str = "auto"
    _: KW_ONLY
    device: str = "auto"
    placement: str = "auto"
    workers: int | tuple[int, int] | None = None
    gpus_per_worker: float | None = None

    def __post_init__(self) -> None:
        arguments.choice("backend", self.backend, ("auto", "cpu"))
        arguments.choice("device", self.device, ("auto", "cpu"))
        arguments.choice("placement", self.placement, ("auto", "cluster"))
        if self.gpus_per_worker is not None:
            raise ConfigError("the cpu back end holds no GPU; leave out gpus_per_worker")
        self._worker_range()

    def _worker_range(self) -> tuple[int, int] | None:
        if self.workers is None:
            return None
        ends = self.workers if isinstance(self.workers, tuple | list) else (self.workers,) * 2
        arguments.interval("workers", ends)
        least, most = (arguments.integer("workers", end, least=1) for end in ends)
        return least, most
