"""One rank's iterator."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal, Self

from ingest import arguments
from ingest.batches import ragged as ragged_batches
from ingest.batches.skipping import ErrorBudget
from ingest.errors import ConfigError, SampleError
from ingest.frameworks.lazy import tensorflow_face
from ingest.order.stream import Stream
from ingest.pool import Pool
from ingest.recipes import Recipe
from ingest.runtime import ranks
from ingest.runtime.tickets import TicketWriter
from ingest.sources.source import Source
from ingest.sources.wrappers.partnered import with_partners
from ingest.stats import Stats
from ingest.stepper import Stepper

if TYPE_CHECKING:
    import ray.data

    from ingest.frameworks.torch import TorchView


class Loader:
    """This rank's batches. Every rank builds the same loader, and none talks to another.

    `batch_size` is per rank. `last` says what becomes of a final step that is not full: "drop",
    "short" or "pad". By default it is dropped only in shuffled training: with a recipe that has a
    random step or `train=True`. `shuffle` defaults from the recipe. Up to `max_errors` bad samples
    become filler rows. `rank` and `world_size` default to the launcher's.

    The fields named in `ragged` come as lists, with one array for each row. `collate` makes the
    batch itself, from a list of the finished rows. A sample that takes longer than
    `sample_timeout` seconds counts as a bad one. `max_boxes` pads each row's objects to so many,
    with the label -1, in place of lists.

    >>> with ingest.Loader(source, recipe, batch_size=32) as loader:
    ...     [batch["image"].shape for batch in loader]
    [(32, 3, 32, 32), (32, 3, 32, 32), (32, 3, 32, 32)]
    """

    def __init__(
        self,
        source: Source,
        recipe: Recipe,
        *,
        batch_size: int,
        seed: int = 0,
        shuffle: bool | None = None,
        last: Literal["drop", "short", "pad"] | None = None,
        steps_per_epoch: int | None = None,
        max_errors: int = 0,
        pool: Pool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        ragged: Sequence[str] = (),
        collate: Callable[[list[dict[str, Any]]], Any] | None = None,
        sample_timeout: float | None = None,
        max_boxes: int | None = None,
    ) -> None:
        self.source = arguments.instance("source", source, Source, "ingest.open")
        self.recipe = arguments.instance("recipe", recipe, Recipe, "ingest.recipes or Recipe")
        bound = recipe.bind(source.catalog.schema, len(source.classes or ()), max_boxes)
        mixes = any(step.mixes for step in bound.on_batches)
        bound = replace(bound, ragged=ragged_batches.fields_asked_for(ragged, collate, mixes))
        self._collate = collate
        self.batch_size = arguments.integer("batch_size", batch_size, least=1)
        if not len(source):
            raise ConfigError("the source has no samples")
        arguments.choice("shuffle", shuffle, (None, True, False))
        shuffle = recipe.train if shuffle is None else bool(shuffle)
        arguments.choice("last", last, (None, "drop", "short", "pad"))
        if steps_per_epoch is not None:
            steps_per_epoch = arguments.integer("steps_per_epoch", steps_per_epoch, least=1)
        if sample_timeout is not None:
            sample_timeout = arguments.number("sample_timeout", sample_timeout, 0.001)
        self.stepper = Stepper(
            source,
            bound,
            Stream(len(source), arguments.integer("seed", seed), shuffle, source.catalog.order),
            self.batch_size,
            last or ("drop" if shuffle and recipe.drops_last else recipe.usual_last),
            steps_per_epoch or recipe.usual_steps,
            arguments.instance("pool", Pool() if pool is None else pool, Pool, "Pool"),
            ErrorBudget(arguments.integer("max_errors", max_errors, least=0), source.name),
            ranks.given(rank, world_size),
            keeps_samples=recipe.cache,
            sample_timeout=sample_timeout,
        )
        self._finish = bound.finisher()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """One epoch, as dicts of NumPy arrays."""
        return self.stepper.iterate(partial(_chained, self._finish, self._shaper(None)))

    def torch(
        self, device: Any = None, *, map: Callable[[dict[str, Any]], Any] | None = None
    ) -> "TorchView":
        """A re-iterable view with tensors, on this rank's GPU if it has one.

        `map` reshapes each batch, for example into a tuple.

        >>> pairs = loader.torch("cpu", map=lambda batch: (batch["image"], batch["label"]))
        >>> [part.dtype for part in next(iter(pairs))]
        [torch.float32, torch.int64]
        """
        if find_spec("torch") is None:
            raise ConfigError("torch is not installed: pip install 'ray-ingest[torch]'")
        from ingest.frameworks.torch import TorchView

        return TorchView(self.stepper, device, self._shaper(map))

    def tensorflow(self, *, map: Callable[[dict[str, Any]], Any] | None = None) -> Any:
        """A `tf.data.Dataset` of this rank's batches. Each iteration is the next epoch.

        `map` reshapes each batch; `ingest.for_keras` suits `fit`, `evaluate` and `predict`.
        """
        return tensorflow_face().make_dataset(self._stepper_of_stacks(), map)

    def distribute(
        self, strategy: Any, *, map: Callable[[dict[str, Any]], Any] | None = None
    ) -> Any:
        """The same batches for a `tf.distribute.Strategy`, dealt to this worker's replicas."""
        return tensorflow_face().distribute(self._stepper_of_stacks(), strategy, map)

    def to_ray_dataset(self, epochs: int = 1) -> "ray.data.Dataset":
        """All ranks' samples in order, from where the next iteration would start."""
        from ingest.runtime.datasets import stream_dataset

        stepper, cursor = self.stepper, self.stepper.cursor
        place, spans = cursor.upcoming(), []
        for _ in range(arguments.integer("epochs", epochs, least=1)):
            spans.append(cursor.schedule.rest_of_epoch(place))
            place = cursor.schedule.next_epoch(place)
        tickets = TicketWriter(
            with_partners(self.source.catalog, stepper.recipe.partners), stepper.stream
        )
        recipe = replace(stepper.recipe, ragged=())
        return stream_dataset(tickets, spans, recipe, stepper.pool, stepper.budget.limit)

    def __len__(self) -> int:
        """The steps of a whole epoch, also after a resume."""
        return self.stepper.cursor.schedule.steps

    @property
    def epoch(self) -> int:
        """The current epoch, counted from 0."""
        return self.stepper.cursor.place.epoch

    @property
    def step(self) -> int:
        """How many of this epoch's steps have been handed out."""
        return self.stepper.cursor.place.step

    @property
    def errors(self) -> list[SampleError]:
        """The samples that this rank has skipped."""
        return list(self.stepper.budget.skipped.values())

    def set_epoch(self, epoch: int, *, step: int | None = None) -> None:
        """Start the next iteration here. The current epoch without a step moves nothing.

        >>> loader.set_epoch(5, step=1)
        >>> len(loader), len(list(loader)), loader.epoch
        (3, 2, 6)
        """
        self.stepper.set_epoch(epoch, step=step)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out: plain JSON data, equal on all ranks."""
        return self.stepper.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume at a saved position, on any number of ranks and with any batch size.

        >>> loader.set_epoch(0, step=2)
        >>> resumed = ingest.Loader(source, recipe, batch_size=16)
        >>> resumed.load_state_dict(loader.state_dict())
        >>> resumed.step
        4
        """
        self.stepper.load_state_dict(state)

    def stats(self) -> Stats:
        """A dict of this rank's speed and times. It ends in `diagnosis`, and prints as a report."""
        return self.stepper.stats()

    def close(self) -> None:
        """Free the workers and prefetched blocks. The position stays, and iterating reopens."""
        self.stepper.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _shaper(self, map: Callable[[Any], Any] | None) -> Callable[[Any], Any] | None:
        if self._collate is None:
            return map
        return partial(_chained, partial(_chained, ragged_batches.rows_of, self._collate), map)

    def _stepper_of_stacks(self) -> Stepper:
        if self._collate or self.stepper.recipe.ragged:
            raise ConfigError(
                "TensorFlow takes no ragged= or collate=; give all rows one shape, and use map="
            )
        return self.stepper


def _chained(first: Callable[[Any], Any], then: Callable[[Any], Any] | None, value: Any) -> Any:
    return first(value) if then is None else then(first(value))
