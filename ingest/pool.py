"""Where, and with what, samples are decoded."""

from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import ClassVar

from actors.backends import BATCH_BACKENDS, installed
from ingest import arguments
from ingest.errors import ConfigError


@dataclass(frozen=True)
class Pool:
    """Says where samples are decoded. Every pool gives the same samples, crops and colours.

    Args:
        backend: "cpu", "dali" or "torch".
        device: "cpu" or "cuda".
        placement: "cluster" for Ray workers, or "trainer" for the rank's own process and GPU.
        workers: A count or (min, max), for each rank. With 0, all work is done in the rank's own
            thread.
        gpus_per_worker: The share of a GPU that each worker reserves.

    Raises:
        ConfigError: The arguments contradict each other, or the back end is not installed.

    >>> here = ingest.Pool(workers=0)
    >>> with ingest.Loader(source, recipe, batch_size=4, pool=here) as loader:
    ...     next(iter(loader))["image"].shape
    (4, 3, 32, 32)
    """

    BACKENDS: ClassVar = "auto", "cpu", *BATCH_BACKENDS

    backend: str = "auto"
    _: KW_ONLY
    device: str = "auto"
    placement: str = "auto"
    workers: int | tuple[int, int] | None = None
    gpus_per_worker: float | None = None

    def __post_init__(self) -> None:
        arguments.choice("backend", self.backend, self.BACKENDS)
        arguments.choice("device", self.device, ("auto", "cpu", "cuda"))
        arguments.choice("placement", self.placement, ("auto", "cluster", "trainer"))
        if (
            self.worker_range is None
            and self.is_in_process
            and (self.placement == "cluster" or self.gpus_per_worker)
        ):
            raise ConfigError("workers=0 uses no cluster; drop placement and gpus_per_worker")
        if self.backend == "cpu" and (self.device == "cuda" or self.gpus_per_worker):
            raise ConfigError("the cpu back end uses no GPU; choose the back end 'dali' or 'torch'")
        if self.gpus_per_worker is not None:
            gpus = arguments.number("gpus_per_worker", self.gpus_per_worker, 0, 1)
            if gpus and self.placement == "trainer":
                raise ConfigError("placement='trainer' uses the rank's GPU; drop gpus_per_worker")
            if not gpus and self.device == "cuda" and self.placement != "trainer":
                raise ConfigError("a worker with gpus_per_worker=0 cannot use device='cuda'")
        if self.backend in BATCH_BACKENDS and self.backend not in installed():
            raise ConfigError(
                f"the {self.backend} back end is not installed: "
                f"pip install 'ray-ingest[{self.backend}]'"
            )

    @property
    def is_in_process(self) -> bool:
        return (
            isinstance(self.workers, Integral) and arguments.integer("workers", self.workers) == 0
        )

    def needs_ray(self, *, has_own_gpu: bool) -> bool:
        """Whether it asks for Ray's workers, even where no cluster is connected."""
        lacks_gpu = self.device == "cuda" and self.placement == "auto" and not has_own_gpu
        return self.placement == "cluster" or bool(self.gpus_per_worker) or lacks_gpu

    @property
    def worker_range(self) -> tuple[int, int] | None:
        if self.workers is None or self.is_in_process:
            return None
        ends = self.workers if isinstance(self.workers, tuple | list) else (self.workers,) * 2
        arguments.interval("workers", ends)
        least, most = (arguments.integer("workers", end, least=1) for end in ends)
        return least, most
