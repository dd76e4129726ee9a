"""A list of transforms, and how it splits between the workers and the trainer."""

from collections.abc import Iterable, Iterator
from typing import Literal, get_args

from actors.operations import Canvas, Operation
from actors.worker import Worker
from ingest import arguments
from ingest.errors import ConfigError
from ingest.transforms import Normalize, Transform
from ingest.transforms.base import SampleTransform
from ingest.transforms.chance import Chance

Layout = Literal["channels_first", "channels_last"]


class Recipe:
    """What happens to each sample. Without `Normalize`, images arrive as uint8.

    `train` sets a loader's defaults: shuffle and drop the last step, or neither.
    `exif=False` ignores the orientation that a photograph records.
    """

    def __init__(
        self,
        steps: Iterable[Transform],
        *,
        train: bool = True,
        exif: bool = True,
        layout: Layout = "channels_first",
    ) -> None:
        if not isinstance(steps, Iterable):
            raise ConfigError(f"steps must be a list of ingest.transforms, not {steps!r:.80}")
        self.steps = tuple(steps)
        self.train = bool(arguments.choice("train", train, (True, False)))
        self.exif = bool(arguments.choice("exif", exif, (True, False)))
        self.layout = arguments.choice("layout", layout, get_args(Layout))
        self._normalize: Normalize | None = None
        self._in_worker: list[SampleTransform] = []
        for step in self.steps:
            if not isinstance(step, SampleTransform | Normalize):
                raise ConfigError(
                    f"{step!r} is not one of ingest.transforms; use the transform of the same "
                    "name from there, or wrap a function in ingest.transforms.Map"
                )
            if self._normalize is not None:
                raise ConfigError(
                    f"{type(step).__name__} cannot follow Normalize, which runs last, "
                    "on the trainer's device; move it before"
                )
            if isinstance(step, Normalize):
                self._normalize = step
            else:
                self._in_worker.append(step)

    def __repr__(self) -> str:
        return (
            f"Recipe({list(self.steps)}, train={self.train}, exif={self.exif}, "
            f"layout={self.layout!r})"
        )

    def _worker(self, backend: str = "cpu", device: str = "cpu", optional: bool = False) -> Worker:
        return Worker(self._draw, self.exif, backend, device, optional)

    def _draw(self, key: int, canvas: Canvas) -> Iterator[Operation]:
        chance = Chance(key)
        for step in self._in_worker:
            yield from step._draw(canvas, chance)
