"""A recipe that is fitted to a source, split between the workers and the trainer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from actors.kinds import Library, Settings
from actors.operations import Canvas, Operation
from actors.schema import Schema
from actors.worker import Worker
from ingest.batches.finishing import Finisher
from ingest.batches.numpy import NumpyLibrary
from ingest.transforms.base import SampleTransform, Transform, draw_all
from ingest.transforms.chance import Chance


@dataclass(frozen=True)
class BoundRecipe:
    schema: Schema
    settings: Settings
    in_worker: Sequence[SampleTransform]
    on_batches: Sequence[Transform]

    def draw(self, key: int, canvas: Canvas) -> Iterator[Operation]:
        return draw_all(self.in_worker, Chance(key), canvas)

    def worker(self, backend: str = "cpu", device: str = "cpu", optional: bool = False) -> Worker:
        return Worker(self.schema, self.draw, self.settings, backend, device, optional)

    def finisher(self, library: Library | None = None) -> Finisher:
        return Finisher(self.settings, self.on_batches, library or NumpyLibrary())
