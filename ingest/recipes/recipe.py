"""A list of transforms, and how it splits between the workers and the trainer."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Literal, TypeVar, cast, get_args

from actors.operations import Canvas, Operation
from actors.worker import Worker
from ingest import arguments
from ingest.errors import ConfigError
from ingest.sources import Source
from ingest.transforms import ConvertLabelMap, Normalize, OneHot, Transform
from ingest.transforms.base import SampleTransform, TrainerTransform, draw_all
from ingest.transforms.chance import Chance

Layout = Literal["channels_first", "channels_last"]
T = TypeVar("T")
_RECIPE_FOR = {
    "images": "a recipe for images, or prepare volumes with `ingest prepare`",
    "volumes": "ingest.recipes.nnunet()",
    "features": "ingest.Recipe([])",
}


class Recipe:
    """What happens to each sample. Without `Normalize`, images arrive as uint8.

    `train` sets a loader's defaults: shuffle and drop the last step, or neither.
    `exif=False` ignores the orientation that a photograph records.
    `cache=True` keeps the encoded samples that a rank has read in its memory.
    `reduced_decode=True` decodes a JPEG at 1/2, 1/4 or 1/8 where the first resize shrinks it that
    much: faster for large photographs, but with other pixels, and on the CPU alone.
    """

    def __init__(
        self,
        steps: Iterable[Transform],
        *,
        train: bool = True,
        exif: bool = True,
        layout: Layout = "channels_first",
        cache: bool = False,
        reduced_decode: bool = False,
    ) -> None:
        if not isinstance(steps, Iterable):
            raise ConfigError(f"steps must be a list of ingest.transforms, not {steps!r:.80}")
        self.steps = tuple(steps)
        self.train = arguments.flag("train", train)
        self.exif = arguments.flag("exif", exif)
        self.layout = arguments.choice("layout", layout, get_args(Layout))
        self.cache = arguments.flag("cache", cache)
        self.reduced_decode = arguments.flag("reduced_decode", reduced_decode)
        _check_order(self.steps)
        self._last: Literal["drop", "short", "pad"] = "drop" if train else "short"
        self._steps_per_epoch: int | None = None
        self._takes = "images"
        self._sort_steps()

    def _sort_steps(self) -> None:
        early = takewhile(lambda step: not _runs_in_trainer(step), self.steps)
        self._in_worker = cast(list[SampleTransform], [*early])
        late = self.steps[len(self._in_worker) :]
        self._on_batches = [step for step in late if step._erases or step._mixes]
        self._normalize = self._only(Normalize)
        self._one_hot = self._only(OneHot) or next((s._mixes for s in late if s._mixes), None)
        self._label_maps = self._only(ConvertLabelMap) or ConvertLabelMap()

    def __repr__(self) -> str:
        return (
            f"Recipe({list(self.steps)}, train={self.train}, exif={self.exif}, "
            f"layout={self.layout!r})"
        )

    def _only(self, kind: type[T]) -> T | None:
        found = [step for step in self.steps if isinstance(step, kind)]
        if len(found) > 1:
            raise ConfigError(f"{kind.__name__} cannot follow {kind.__name__}")
        return found[0] if found else None

    def _for(self, source: Source) -> "Recipe":
        """With the settings that default from the source, whose samples the steps must fit."""
        recipe = copy.copy(self)
        recipe._takes = source._arrays.kind if source._arrays else "images"
        self._check_takes(recipe._takes)
        recipe.steps = tuple(step._for(source) for step in self.steps)
        recipe._sort_steps()
        return recipe

    def _check_takes(self, kind: str) -> None:
        for step in self.steps:
            if kind not in step._takes:
                raise ConfigError(
                    f"{type(step).__name__} works on {step._takes[0]}, but the source holds "
                    f"{kind}; use {_RECIPE_FOR[kind]}"
                )

    @property
    def _channel_axis(self) -> int:
        """Where the layout puts the channels of a batch."""
        if self.layout == "channels_last":
            return -1
        return next((s._channel_axis for s in self.steps if hasattr(s, "_channel_axis")), 1)

    def _worker(self, backend: str = "cpu", device: str = "cpu", optional: bool = False) -> Worker:
        if self.reduced_decode:
            return Worker(self._draw, self.exif, label_fill=self._label_maps._fill, reduced=True)
        return Worker(self._draw, self.exif, backend, device, optional, self._label_maps._fill)

    def _draw(self, key: int, canvas: Canvas) -> Iterator[Operation]:
        return draw_all(self._in_worker, Chance(key), canvas)


def _runs_in_trainer(step: Transform) -> bool:
    return isinstance(step, TrainerTransform) or step._mixes is not None


def _check_order(steps: Sequence[Transform]) -> None:
    for at, step in enumerate(steps):
        if not isinstance(step, SampleTransform | TrainerTransform):
            raise ConfigError(
                f"{step!r} is not one of ingest.transforms; use the transform of the same "
                "name from there, or wrap a function in ingest.transforms.Map"
            )
        name, last = type(step).__name__, next(filter(_runs_in_trainer, steps[:at]), None)
        is_early = any(isinstance(later, Normalize) for later in steps[at:])
        if last and not _runs_in_trainer(step) and (is_early or not step._erases):
            raise ConfigError(
                f"{name} cannot follow {type(last).__name__}, which runs last, "
                "on the trainer's device; move it before"
            )
        if any(getattr(before, "_forks", False) for before in steps[:at]):
            if step._mixes:
                raise ConfigError(f"{name} cannot follow Views")
            if isinstance(step, SampleTransform):
                raise ConfigError(f"{name} cannot follow Views; put it into each view")
