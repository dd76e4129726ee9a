"""A recipe that is fitted to a schema, and split between the workers and the trainer."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from actors.kinds import Image, Kind, Settings, Video
from actors.kinds.schema import Schema
from actors.operations import Canvas, Operation
from actors.operations.host import MAIN_VIEW
from actors.worker.whole_block import DrawBlock
from ingest.transforms import Mosaic, Views, whole_block
from ingest.transforms.base import SampleTransform, Size, Transform, draw_all, size_after
from ingest.transforms.rng import Rng

ChoosePartners = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Given keys, it says which have partners, and gives a random integer for each partner."""


@dataclass(frozen=True)
class BoundRecipe:
    """A recipe that is fitted to a schema. All that it knows comes from what the steps declare."""

    schema: Schema
    settings: Settings
    in_worker: Sequence[SampleTransform]
    on_batches: Sequence[Transform]
    ragged: Collection[str] = ()
    """The fields that a batch holds as lists."""

    def draw(self, key: int, canvas: Canvas) -> Iterator[Operation]:
        return draw_all(self.in_worker, Rng(key), canvas)

    @cached_property
    def draw_block(self) -> DrawBlock | None:
        """The draws for a whole block, if a sample is one RGB image that ends in a fixed size."""
        schema, settings = self.schema, self.settings
        is_plain = [*map(type, schema.media.values())] == [Image] and not schema.followers
        if not is_plain or settings.as_stored or settings.reduced:
            return None
        is_known = whole_block.can_draw_block(self.in_worker) and all(self.sizes[schema.lead_name])
        return partial(whole_block.draw_block, self.in_worker) if is_known else None

    @property
    def partners(self) -> ChoosePartners | None:
        return next((step.partners for step in self.in_worker if isinstance(step, Mosaic)), None)

    @property
    def calls_user_code(self) -> bool:
        return any(step.calls_user_code for step in self.in_worker)

    @property
    def needs_host(self) -> bool:
        """Whether only the `cpu` back end can make its samples."""
        lead = self.schema.lead
        return self.settings.reduced or not lead.dimensions or isinstance(lead, Video)

    @cached_property
    def sizes(self) -> dict[str, Size]:
        """The sides of each media field and view in a batch. None is a side that varies."""
        found: dict[str, Size] = {}
        for name, kind in self.schema.media.items():
            size = size_after(self.in_worker, (None,) * kind.dimensions)
            forks = (step for step in self.in_worker if isinstance(step, Views))
            views = next((step.sizes(size) for step in forks), {MAIN_VIEW: size})
            found |= {self.schema.view_name(name, view): views[view] for view in views}
        return found

    @cached_property
    def kinds(self) -> dict[str, Kind]:
        """The schema's kinds, and those of the views."""
        forks = (step for step in self.in_worker if isinstance(step, Views))
        views = [view for step in forks for view in step.views]
        media = self.schema.media.items()
        return {**self.schema, **{self.schema.view_name(n, v): k for n, k in media for v in views}}
