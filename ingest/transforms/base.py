"""What every transform is."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Self

from actors.operations import Canvas, Operation
from ingest.errors import ConfigError
from ingest.transforms.chance import Chance

if TYPE_CHECKING:
    from ingest.sources import Source

ANY_SAMPLES = ("images", "volumes", "features")


class Transform:
    """The type of a recipe's steps. Write your own with `Map`, not as a subclass."""

    _takes: tuple[str, ...] = ("images",)

    def _for(self, source: "Source") -> Self:
        """With the settings that default from the source."""
        return self

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({settings})"


class SampleTransform(Transform, ABC):
    """Works on one sample, in the decode worker."""

    _forks = False

    @abstractmethod
    def _draw(self, canvas: Canvas, chance: Chance) -> Iterator[Operation]:
        """This sample's operations. `canvas` follows each one as it is yielded."""


class TrainerTransform(Transform):
    """Works on a batch, in the trainer. These are a recipe's last steps."""


def sample_steps(owner: str, steps: Any) -> tuple[SampleTransform, ...]:
    if not isinstance(steps, list | tuple) or not all(
        isinstance(s, SampleTransform) for s in steps
    ):
        raise ConfigError(
            f"{owner} takes a list of ingest.transforms that work on one image, not {steps!r:.80}"
        )
    if any(step._forks for step in steps):
        raise ConfigError(f"Views cannot be inside {owner}")
    return tuple(steps)


def draw_all(
    steps: Iterable[SampleTransform], chance: Chance, canvas: Canvas
) -> Iterator[Operation]:
    for step in steps:
        yield from step._draw(canvas, chance)
