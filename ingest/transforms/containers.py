"""Transforms made of other transforms."""

from collections.abc import Iterator, Sequence
from functools import partial

from actors.operations import Canvas, Fork, Operation
from ingest import arguments
from ingest.errors import ConfigError
from ingest.transforms.base import SampleTransform, Transform, draw_all, sample_steps
from ingest.transforms.chance import Chance

_MOST_VIEWS = 32


class RandomApply(SampleTransform):
    """All of `transforms` with probability `p`, or none."""

    def __init__(self, transforms: Sequence[Transform], p: float = 0.5) -> None:
        self.transforms = sample_steps("RandomApply", transforms)
        self.p = arguments.number("p", p, 0, 1)

    def _draw(self, canvas: Canvas, chance: Chance) -> Iterator[Operation]:
        if chance.happens(self.p):
            yield from draw_all(self.transforms, chance, canvas)


class Views(SampleTransform):
    """Several views of one decoded image, each a list of transforms with chance of its own.

    The views in `image` are joined along the channels, so two of RGB give six. Each further
    keyword is another list of views, perhaps of another size, and another key in the batch.
    """

    _forks = True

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

    def _draw(self, canvas: Canvas, chance: Chance) -> Iterator[Operation]:
        yield Fork(
            {
                name: [partial(draw_all, view, chance.fork()) for view in views]
                for name, views in self.views.items()
            }
        )
