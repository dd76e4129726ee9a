"""A recipe that is fitted to a source, split between the workers and the trainer."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from actors.failures import BadRecipe
from actors.kinds import Library, Settings
from actors.operations import Canvas, Fork, Geometry, Operation
from actors.schema import Schema
from actors.several_images import worker_class
from actors.worker import Worker
from ingest.batches.assembly import RawBatch, Rows, assemble, blank
from ingest.batches.finishing import Finisher
from ingest.batches.numpy import NumpyLibrary
from ingest.batches.ragged import RaggedFinisher, assemble_ragged, blank_ragged
from ingest.transforms.base import SampleTransform, Transform, all_steps, draw_all
from ingest.transforms.chance import Chance
from ingest.transforms.map import UserStep
from ingest.transforms.mosaic import Mosaic


@dataclass(frozen=True)
class BoundRecipe:
    schema: Schema
    settings: Settings
    in_worker: Sequence[SampleTransform]
    on_batches: Sequence[Transform]
    ragged: Collection[str] = ()
    """The fields that a batch holds as lists."""

    @property
    def partners(self) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]] | None:
        """What chooses the partners of a mosaic, if it makes any."""
        return next((step.partners for step in self.in_worker if isinstance(step, Mosaic)), None)

    @property
    def calls_the_user(self) -> bool:
        """Whether a sample may meet a function of the user's, which keeps it on the host."""
        return any(isinstance(step, UserStep) for step in all_steps(self.in_worker))

    def draw(self, key: int, canvas: Canvas) -> Iterator[Operation]:
        drawn = draw_all(self.in_worker, Chance(key), canvas)
        return map(self._unless_it_moves, drawn) if self.schema.unmovable else drawn

    def _unless_it_moves(self, operation: Operation) -> Operation:
        if isinstance(operation, Geometry | Fork):
            raise BadRecipe(
                f"the recipe moves pixels, and {self.schema.unmovable[0]!r} cannot follow them. "
                "Open the data with box_format= if these are a dataset object's boxes, or with "
                "label= if it is a label map of integers. Otherwise leave it out with columns= or "
                "label=False, or let one Map move both it and the image"
            )
        return operation

    def worker(self, backend: str = "cpu", device: str = "cpu", optional: bool = False) -> Worker:
        kind = worker_class(self.schema)
        return kind(self.schema, self.draw, self.settings, backend, device, optional)

    def assemble(
        self, rows: Rows, size: int, name_of: Callable[[int], str], example: Callable[[], RawBatch]
    ) -> RawBatch:
        """`example` gives its shapes to a batch that has no good row."""
        if not rows.good():
            return (
                blank_ragged(example(), size, self.ragged)
                if self.ragged
                else blank(example(), size)
            )
        if self.ragged:
            return assemble_ragged(rows, size, name_of, self.ragged)
        return assemble(rows, size, name_of)

    def finisher(self, library: Library | None = None) -> Finisher:
        kind = RaggedFinisher if self.ragged else Finisher
        return kind(self.settings, self.on_batches, library or NumpyLibrary())
