"""What a trainer needs of a framework."""

from collections.abc import Iterable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar, Protocol

import numpy as np

import ingest
from jobs.train.job import Job

_ENGINES = {
    "torch": "jobs.train.torch.engine:TorchEngine",
    "tensorflow": "jobs.train.tensorflow.engine:TensorFlowEngine",
}
FRAMEWORKS = {"torch": ("torch", "torchvision"), "tensorflow": ("tensorflow",)}
"""The modules that each framework needs."""


class Engine(Protocol):
    """One rank's model and optimiser. All ranks call each method together."""

    WEIGHTS: ClassVar[str]
    """The file in a checkpoint that holds the model."""

    def __init__(self, job: Job) -> None: ...

    @staticmethod
    def check(job: Job) -> None:
        """Fails now, and not in every trainer, if the network cannot take these batches."""

    @staticmethod
    def ray_trainer(*arguments: Any, use_gpu: bool, **options: Any) -> Any: ...

    def batches(self, loader: ingest.Loader) -> Iterable[Any]: ...

    def step(self, batch: Any, learning_rate: float, seed: int) -> Any:
        """Trains, and returns the summed loss and the count of real samples, on the device."""

    def start_validation(self) -> None:
        """Gives every rank the model that is saved: rank 0's."""

    def counts(self, batches: Iterable[Any]) -> tuple[np.ndarray, int]:
        """Returns this rank's hits, predictions and true labels by class, and its real samples."""

    def classify(self, batch: Any) -> tuple[np.ndarray, ...]:
        """Returns the rows' sample ids, class ids (or rows of tags) and logits."""

    def predict(self, volumes: np.ndarray) -> np.ndarray:
        """Returns channels-last scores for B,D,H,W,C patches. A rank may call this alone."""

    def summed(self, values: np.ndarray) -> np.ndarray:
        """Returns the sum of these values over all ranks."""

    def save(self, folder: Path) -> None:
        """Writes the model and optimiser. Rank 0 alone calls it."""

    def load(self, folder: Path) -> None: ...

    def load_weights(self, content: bytes) -> None:
        """Loads the model alone, from the content of its `WEIGHTS` file."""

    def is_finite(self) -> bool:
        """Whether no weight is NaN or infinite."""


def engine_of(framework: str) -> type[Engine]:
    engine: type[Engine] = resolve_name(_ENGINES[framework])
    return engine
