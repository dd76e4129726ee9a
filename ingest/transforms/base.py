"""What every transform is."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from actors.kinds import Settings
from actors.kinds.schema import Schema
from actors.operations import Canvas, Operation
from ingest import arguments
from ingest.errors import ConfigError
from ingest.transforms.rng import Rng

ANY_SAMPLES = ("images", "volumes", "features", "videos")
Size = tuple[int | None, ...]
"""The sides of a sample, with None for one that differs from sample to sample."""


@dataclass
class Batch:
    """A finished batch without its padding, for steps that change it in place."""

    images: Any
    """A B,H,W,C view of an array or a tensor, or B,T,H,W,C for videos."""
    labels: np.ndarray | None
    send: Callable[[np.ndarray], Any]
    """Sends an array to where the images are."""
    blend: Callable[[float], None]
    """Keeps this share of each image, and takes the rest from the one before."""
    rngs: Callable[[], Iterable[Rng]]
    """Returns each sample's own generator for the current step."""


class Transform:
    """A step of a recipe. It declares what it does, so that nothing has to be tried out.

    For a step of your own, use `Map`, or subclass one of the bases in `ingest.extend`.

    >>> step = T.RandomResizedCrop(64)
    >>> step.is_random, step.moves_pixels, step.fixed_size, step.calls_user_code
    (True, True, (64, 64), False)
    """

    takes: tuple[str, ...] = ("images",)
    """The kinds of sample that it works on."""
    erases = mixes = forks = False
    takes_partners = False
    """Whether it brings in other samples, which its method `partners` chooses."""
    is_single = False
    """Whether a recipe can hold only one step of its type."""
    works_on_frames = True
    """Whether a step for images can also run on each frame of a clip."""
    picks_frames = False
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

    @property
    def moves_pixels(self) -> bool:
        """Whether it yields geometry, which label maps and boxes must follow."""
        return any(step.moves_pixels for step in self.inner)

    @property
    def calls_user_code(self) -> bool:
        """Whether it runs a function of the user's or of another library."""
        return any(step.calls_user_code for step in self.inner)

    @property
    def keeps_size(self) -> bool:
        """Whether its result always has the size of its input."""
        return not (self.moves_pixels or self.calls_user_code)

    @property
    def fixed_size(self) -> Size | None:
        """The size of its result, if that is the same for every input."""
        return None

    def size_after(self, size: Size) -> Size:
        """Returns what is known of the result's size, given what is known of the input's."""
        return self.fixed_size or (size if self.keeps_size else (None,) * len(size))

    def works_on(self, samples: str) -> bool:
        by_frames = samples == "videos" and "images" in self.takes and self.works_on_frames
        return by_frames or self.takes == ANY_SAMPLES or samples in self.takes

    def bound(self, schema: Schema, classes: int) -> Self:
        """Returns the step as it runs on a source with this schema and this many classes, or 0."""
        return self

    def extended(self, schema: Schema) -> Schema:
        """Returns the schema with the fields that this step adds."""
        return schema

    def configure(self, settings: Settings) -> Settings:
        """Returns the settings by which fields are opened and finished, as this step needs them."""
        return settings

    def on_batch(self, batch: Batch, rng: Rng) -> None:
        """Erases or mixes a batch in place. `rng` is the whole batch's generator."""

    def replace_inner(self, replace: Callable[[Sequence[Any]], Sequence["Transform"]]) -> None:
        """Replaces each chain of steps inside it by the result of `replace`."""

    def __repr__(self) -> str:
        settings = ", ".join(f"{n}={value!r}" for n, value in vars(self).items() if n[0] != "_")
        return f"{type(self).__name__}({settings})"


class SampleTransform(Transform, ABC):
    """A transform that works on one sample, in the worker that decodes it."""

    @abstractmethod
    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        """Yields this sample's operations. It sees no pixels.

        Args:
            canvas: The sample's size and followers. It follows each operation as that is yielded.
            rng: The sample's random numbers, which are fixed by seed, epoch and id.
        """


class GeometryTransform(SampleTransform):
    """A transform that moves pixels. Declare `keeps_size` or `fixed_size` if either holds."""

    moves_pixels = True


class ProbabilisticTransform(SampleTransform):
    """A transform that applies with the probability `p`, and draws nothing else."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = arguments.number("p", p, 0, 1)

    @property
    def is_random(self) -> bool:
        return 0 < self.p < 1


class TrainerTransform(Transform):
    """Works on a batch, in the trainer. These are a recipe's last steps."""


def is_foreign(step: Any) -> bool:
    """Whether a step is another library's transform.

    A bare function is not, as its input type is unknown.
    """
    is_object = not (isinstance(step, Transform | type) or inspect.isroutine(step))
    return is_object and callable(step)


def all_steps(steps: Iterable[Any]) -> Iterator[Any]:
    """Yields these steps, and those inside them at any depth."""
    for step in steps:
        yield step
        if isinstance(step, Transform):
            yield from all_steps(step.inner)


def any_foreign(steps: Iterable[Any]) -> bool:
    return any(map(is_foreign, all_steps(steps)))


def flattened(steps: Iterable[Any]) -> Iterator[Any]:
    """Returns these steps, with each `Compose` replaced by its own."""
    for step in steps:
        if isinstance(step, Transform) and step.is_sequence:
            yield from flattened(step.inner)
        else:
            yield step


def sample_steps(owner: str, steps: Any) -> tuple[SampleTransform, ...]:
    """Checks a container's steps.

    Other libraries' transforms pass, and are translated with the recipe.
    """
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
        if step.picks_frames:
            raise ConfigError(f"{step!r} must be a recipe's first step, and not inside {owner}")
        if step.takes_partners:
            raise ConfigError(
                f"Mosaic must be a recipe's first step, and not inside {owner}; use its p="
            )
    return tuple(steps)


def draw_all(steps: Iterable[SampleTransform], rng: Rng, canvas: Canvas) -> Iterator[Operation]:
    for step in steps:
        yield from step.draw(canvas, rng)


def size_after(steps: Iterable[Transform], size: Size) -> Size:
    for step in steps:
        size = step.size_after(size)
    return size


def common_size(sizes: Iterable[Size]) -> Size:
    """Returns the sides on which all these sizes agree."""
    return tuple(side[0] if len({*side}) == 1 else None for side in zip(*sizes, strict=True))
