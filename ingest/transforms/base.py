"""What every transform is."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from actors.kinds import Settings
from actors.operations import Canvas, Operation
from actors.schema import Schema
from ingest.errors import ConfigError
from ingest.transforms.chance import Chance

ANY_SAMPLES = ("images", "volumes", "features")


@dataclass
class Batch:
    """A finished batch without its padding, for steps that change it in place."""

    images: Any
    """A B,H,W,C view of an array or a tensor."""
    labels: np.ndarray | None
    send: Callable[[np.ndarray], Any]
    """To where the images are."""
    blend: Callable[[float], None]
    """Keeps this share of each image, and takes the rest from the one before."""
    chances: Callable[[], Iterable[Chance]]
    """Each sample's own, for the current step."""


class Transform:
    """The type of a recipe's steps. Write your own with `Map`, not as a subclass.

    >>> isinstance(T.Resize(64), T.Transform)
    True
    """

    takes: tuple[str, ...] = ("images",)
    erases = mixes = forks = False
    takes_partners = False
    """Whether it brings in other samples, which its method `partners` chooses."""
    is_single = False
    """Whether a recipe can hold only one of its type."""
    is_sequence = False
    """Whether it only runs its `inner` steps in turn."""

    @property
    def inner(self) -> Sequence[Any]:
        """The steps inside it."""
        return ()

    @property
    def is_random(self) -> bool:
        """Whether it is known to treat a sample differently in each epoch."""
        return any(step.is_random for step in self.inner)

    def bound(self, schema: Schema, classes: int) -> Self:
        """With the arguments that default from a source of so many classes, or 0."""
        return self

    def extended(self, schema: Schema) -> Schema:
        """With the fields that it adds."""
        return schema

    def configure(self, settings: Settings) -> Settings:
        """Says how fields are to be opened and finished."""
        return settings

    def on_batch(self, batch: Batch, chance: Chance) -> None:
        """Erases or mixes. `chance` is the whole batch's."""

    def replace_inner(self, replace: Callable[[Sequence[Any]], Sequence["Transform"]]) -> None:
        """Each chain of steps inside it."""

    def __repr__(self) -> str:
        settings = ", ".join(f"{n}={value!r}" for n, value in vars(self).items() if n[0] != "_")
        return f"{type(self).__name__}({settings})"


class SampleTransform(Transform, ABC):
    """Works on one sample, in the decode worker."""

    @abstractmethod
    def draw(self, canvas: Canvas, chance: Chance) -> Iterator[Operation]:
        """This sample's operations. `canvas` follows each one as it is yielded."""


class TrainerTransform(Transform):
    """Works on a batch, in the trainer. These are a recipe's last steps."""


def is_foreign(step: Any) -> bool:
    """A bare function is not, since nothing says what type of image it takes."""
    is_object = not (isinstance(step, Transform | type) or inspect.isroutine(step))
    return is_object and callable(step)


def all_steps(steps: Iterable[Any]) -> Iterator[Any]:
    """These steps, and those inside them at any depth."""
    for step in steps:
        yield step
        if isinstance(step, Transform):
            yield from all_steps(step.inner)


def any_foreign(steps: Iterable[Any]) -> bool:
    return any(map(is_foreign, all_steps(steps)))


def flattened(steps: Iterable[Any]) -> Iterator[Any]:
    """These steps, with each `Compose` replaced by its own."""
    for step in steps:
        if isinstance(step, Transform) and step.is_sequence:
            yield from flattened(step.inner)
        else:
            yield step


def sample_steps(owner: str, steps: Any) -> tuple[SampleTransform, ...]:
    """Other libraries' transforms pass, and are translated when the recipe is made."""
    steps = [steps] if is_foreign(steps) else steps
    if not isinstance(steps, list | tuple):
        raise ConfigError(f"{owner} takes a list of transforms, not {steps!r:.80}")
    for step in flattened(steps):
        if is_foreign(step):
            continue
        if not isinstance(step, SampleTransform) or step.mixes:
            raise ConfigError(
                f"{owner} takes a list of transforms that work on one image, not {step!r:.80}"
            )
        if step.forks:
            raise ConfigError(f"Views cannot be inside {owner}")
        if step.takes_partners:
            raise ConfigError(
                f"Mosaic must be a recipe's first step, and not inside {owner}; use its p="
            )
    return tuple(steps)


def draw_all(
    steps: Iterable[SampleTransform], chance: Chance, canvas: Canvas
) -> Iterator[Operation]:
    for step in steps:
        yield from step.draw(canvas, chance)
