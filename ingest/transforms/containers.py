"""Transforms made of other transforms."""

import copy
from abc import abstractmethod
from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, Self

import numpy as np

from actors.kinds import Settings
from actors.kinds.schema import Schema
from actors.operations import Canvas, Fork, Operation
from ingest import arguments
from ingest.errors import ConfigError
from ingest.transforms.base import (
    Batch,
    SampleTransform,
    Size,
    Transform,
    common_size,
    draw_all,
    is_foreign,
    sample_steps,
    size_after,
)
from ingest.transforms.rng import Rng

_MOST_VIEWS = 32


class _Container(SampleTransform):
    """Holds steps that work on one image, or steps that all mix a batch."""

    def __init__(self, transforms: Sequence[Transform]) -> None:
        self._hold(transforms)

    def _hold(self, transforms: Sequence[Transform]) -> None:
        is_list = isinstance(transforms, list | tuple) and transforms
        self._all_mix = bool(is_list) and all(getattr(s, "mixes", False) for s in transforms)
        self.transforms = tuple(transforms) if self._all_mix else self._checked(transforms)

    def _checked(self, transforms: Sequence[Transform]) -> tuple[Transform, ...]:
        return sample_steps(type(self).__name__, transforms)

    @property
    def mixes(self) -> bool:  # type: ignore[override]
        return self._all_mix

    @abstractmethod
    def _chosen(self, rng: Rng) -> Sequence[Any]: ...

    def bound(self, schema: Schema, classes: int) -> Self:
        bound = copy.copy(self)
        bound.transforms = tuple(step.bound(schema, classes) for step in self.transforms)
        return bound

    @property
    def inner(self) -> Sequence[Any]:
        return self.transforms

    @property
    def keeps_size(self) -> bool:
        return all(step.keeps_size for step in self.transforms)

    def replace_inner(self, replace: Callable[[Sequence[Any]], Sequence[Transform]]) -> None:
        if isinstance(self, Compose | RandomApply):
            self._hold(replace(self.transforms))
        else:
            self._hold([Compose(replace([step])) for step in self.transforms])

    def configure(self, settings: Settings) -> Settings:
        return self.transforms[0].configure(settings) if self.mixes else settings

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        return draw_all(self._chosen(rng), rng, canvas)

    def on_batch(self, batch: Batch, rng: Rng) -> None:
        for step in self._chosen(rng):
            step.on_batch(batch, rng)


class Compose(_Container):
    """Runs several transforms as one, such as a whole recipe or a branch of `RandomChoice`.

    Args:
        transforms: The steps inside it.

    >>> zoomed = T.Compose([T.Resize(128), T.CenterCrop(64)])
    >>> ingest.Recipe([T.RandomChoice([zoomed, T.Resize((64, 64))])])(source[0])["image"].shape
    (3, 64, 64)
    """

    is_sequence = True

    def _checked(self, transforms: Sequence[Transform]) -> tuple[Transform, ...]:
        """Accepts any steps. Whatever holds this one checks that they may stand there."""
        is_list = isinstance(transforms, list | tuple)
        if is_list and all(isinstance(s, Transform) or is_foreign(s) for s in transforms):
            return tuple(transforms)
        return super()._checked(transforms)

    def size_after(self, size: Size) -> Size:
        return size_after(self.transforms, size)

    def _chosen(self, rng: Rng) -> Sequence[Any]:
        return self.transforms


class RandomApply(_Container):
    """Runs either all of its transforms or none.

    Args:
        transforms: The steps inside it.
        p: The probability that they run.

    >>> steps = [T.CenterCrop(64), T.RandomApply([T.GaussianBlur(5)], p=0.2)]
    >>> ingest.Recipe(steps)(source[0])["image"].shape
    (3, 64, 64)
    """

    def __init__(self, transforms: Sequence[Transform], p: float = 0.5) -> None:
        super().__init__(transforms)
        self.p = arguments.number("p", p, 0, 1)

    @property
    def is_random(self) -> bool:
        return 0 < self.p < 1 or super().is_random

    def size_after(self, size: Size) -> Size:
        applied = size_after(self.transforms, size)
        if self.p in (0, 1):
            return applied if self.p else size
        return common_size([applied, size])

    def _chosen(self, rng: Rng) -> Sequence[Any]:
        return self.transforms if rng.happens(self.p) else ()


class RandomOrder(_Container):
    """Runs all of its transforms, in random order.

    Args:
        transforms: The steps inside it.

    >>> steps = [T.CenterCrop(64), T.RandomOrder([T.GaussianBlur(5), T.JPEG(50)])]
    >>> ingest.Recipe(steps)(source[0])["image"].shape
    (3, 64, 64)
    """

    @property
    def is_random(self) -> bool:
        return len(self.transforms) > 1 or super().is_random

    def size_after(self, size: Size) -> Size:
        # The order does not matter if each step either keeps the size or leads to the last one.
        last = size_after(self.transforms, size)
        is_same = all(
            step.keeps_size or step.size_after(size) == step.size_after(last) == last
            for step in self.transforms
        )
        return last if is_same else (None,) * len(size)

    def _chosen(self, rng: Rng) -> Sequence[Any]:
        rng.shuffle(steps := list(self.transforms))
        return steps


class RandomChoice(_Container):
    """Runs one of its transforms.

    Args:
        transforms: The steps inside it.
        p: A weight for each. By default they are equally likely.

    >>> steps = [T.RandomChoice([T.CenterCrop(64), T.RandomCrop(64)], p=[3, 1])]
    >>> ingest.Recipe(steps)(source[0])["image"].shape
    (3, 64, 64)
    """

    def __init__(self, transforms: Sequence[Transform], p: Sequence[float] | None = None) -> None:
        super().__init__(transforms)
        weights = [1] * len(transforms) if p is None else np.ravel(p).tolist()
        self.p = [arguments.number("p", weight, 0) for weight in weights]
        if len(self.p) != len(transforms) or not sum(self.p):
            raise ConfigError("RandomChoice needs a transform, and in p a weight for each")

    @property
    def is_random(self) -> bool:
        return len(self.transforms) > 1 or super().is_random

    def size_after(self, size: Size) -> Size:
        return common_size(step.size_after(size) for step in self.transforms)

    def _chosen(self, rng: Rng) -> Sequence[Any]:
        ends = [*accumulate(self.p)]
        return [self.transforms[bisect(ends, rng.uniform(0, ends[-1]), hi=len(ends) - 1)]]


class Views(SampleTransform):
    """Makes several views of one decoded image, each with random numbers of its own.

    Args:
        image: The views, each a list of transforms. They are joined along the channels, so two of
            RGB give six.
        **others: Further lists of views, perhaps of another size. Each is another key in the batch.

    >>> large, small = [T.RandomResizedCrop(64)], [T.RandomResizedCrop(32)]
    >>> row = ingest.Recipe([T.Views([large] * 2, local=[small] * 4)])(source[0])
    >>> row["image"].shape, row["local"].shape
    ((6, 64, 64), (12, 32, 32))
    """

    forks = keeps_size = True

    def __init__(
        self, image: Sequence[Sequence[Transform]], **others: Sequence[Sequence[Transform]]
    ) -> None:
        self.views = {}
        for name, views in {"image": image, **others}.items():
            if name in ("label", "index", "mask"):
                raise ConfigError(f"Views cannot make {name!r}; choose another name")
            if not isinstance(views, list | tuple) or not 0 < len(views) <= _MOST_VIEWS:
                raise ConfigError(f"{name} must be a list of 1 to {_MOST_VIEWS} views")
            self.views[name] = [sample_steps("a view", view) for view in views]

    @property
    def inner(self) -> Sequence[Any]:
        return [step for views in self.views.values() for view in views for step in view]

    def replace_inner(self, replace: Callable[[Sequence[Any]], Sequence[Transform]]) -> None:
        self.views = {
            name: [sample_steps("a view", replace(view)) for view in views]
            for name, views in self.views.items()
        }

    def sizes(self, size: Size) -> dict[str, Size]:
        """Returns each view's size, given that of the image from which all start."""
        return {
            name: common_size(size_after(view, size) for view in views)
            for name, views in self.views.items()
        }

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        yield Fork(
            {
                name: [partial(draw_all, view, rng.fork()) for view in views]
                for name, views in self.views.items()
            }
        )
