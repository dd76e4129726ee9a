"""`Loader`, the iterator of one rank."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

from ingest import arguments, extras
from ingest.errors import ConfigError, IngestError, SampleError
from ingest.frameworks.lazy import tensorflow_face
from ingest.loader.error_budget import ErrorBudget
from ingest.loader.stepper import Stepper
from ingest.order.batcher import Batching
from ingest.order.bucket_batcher import BucketBatching
from ingest.order.buckets import Queues, checked_shapes, nearest
from ingest.order.stream import Stream
from ingest.pipeline.collate import ragged_fields, rows_of
from ingest.pool import Pool
from ingest.recipes import Recipe
from ingest.runtime import ranks
from ingest.sources.image_sizes import image_sizes
from ingest.sources.source import Source
from ingest.sources.video.clip_rows import ClipRows
from ingest.stats import Stats

if TYPE_CHECKING:
    import ray.data

    from ingest.frameworks.torch.view import TorchView


class Loader:
    """Gives one rank its batches. Every rank builds the same loader, and none talks to another.

    Args:
        source: The samples, from `ingest.open`.
        recipe: What happens to each sample.
        batch_size: The rows of each rank's batch.
        global_batch_size: The rows of a step over all ranks, in place of `batch_size`. Steps then
            stay the same when the number of ranks changes.
        seed: It fixes the order and the augmentations.
        shuffle: The default is true unless the recipe has `train=False`.
        last: What becomes of a final step that is not full: "drop", "short" or "pad". By default
            it is dropped only in shuffled training, with a random step or `train=True`.
        steps_per_epoch: Makes each epoch this many full steps, wherever a pass ends.
        max_errors: How many bad samples may become filler rows on this rank.
        pool: Where samples are decoded.
        rank: This process's rank. The default is the launcher's.
        world_size: The number of ranks. Pass it together with `rank`.
        ragged: Fields that come as lists, with one array for each row.
        collate: Makes the batch itself, from a list of the finished rows.
        sample_timeout: A sample that takes longer than so many seconds counts as a bad one.
        max_boxes: Pads each row's objects to so many, with the label -1, in place of lists.
        buckets: Shapes as (height, width), such as `ingest.buckets` gives. Each step has one of
            them on all ranks, and holds the samples whose aspect ratio is nearest to it. `last`
            then applies to each bucket. One that fills no step is not dropped: its samples are
            repeated as filler rows. The recipe needs `FitBucket`.

    Raises:
        ConfigError: The arguments do not fit each other or the source.
        SampleError: While iterating, a sample is bad and `max_errors` is used up.
        SourceError: While iterating, the storage fails for longer than it is retried.
        ClusterError: While iterating, the cluster cannot run the work.

    >>> with ingest.Loader(source, recipe, batch_size=32) as loader:
    ...     [batch["image"].shape for batch in loader]
    [(32, 3, 32, 32), (32, 3, 32, 32), (32, 3, 32, 32)]
    """

    def __init__(
        self,
        source: Source,
        recipe: Recipe,
        *,
        batch_size: int | None = None,
        global_batch_size: int | None = None,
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
        buckets: Sequence[tuple[int, int]] | None = None,
    ) -> None:
        self.source = arguments.instance("source", source, Source, "ingest.open")
        self.recipe = arguments.instance("recipe", recipe, Recipe, "ingest.recipes or Recipe")
        shapes = checked_shapes(buckets)
        bound = recipe.bind(source.schema, len(source.classes or ()), max_boxes, shapes)
        mixed = [*bound.schema.media] if any(step.mixes for step in bound.on_batches) else []
        bound = replace(bound, ragged=ragged_fields(ragged, collate, mixed))
        self._collate = collate
        if bound.settings.clips > 1:
            source = Source(ClipRows(source.catalog, bound.settings.clips))
        if (batch_size is None) == (global_batch_size is None):
            raise ConfigError("pass either batch_size, for each rank, or global_batch_size")
        if batch_size is None:
            global_batch_size = arguments.integer("global_batch_size", global_batch_size, least=1)
        else:
            batch_size = arguments.integer("batch_size", batch_size, least=1)
        if not len(source):
            raise ConfigError("the source has no samples")
        arguments.choice("shuffle", shuffle, (None, True, False))
        shuffle = recipe.train if shuffle is None else bool(shuffle)
        arguments.choice("last", last, (None, "drop", "short", "pad"))
        if steps_per_epoch is not None:
            steps_per_epoch = arguments.integer("steps_per_epoch", steps_per_epoch, least=1)
        if sample_timeout is not None:
            sample_timeout = arguments.number("sample_timeout", sample_timeout, 0.001)
        batching = Batching(
            Stream(len(source), arguments.integer("seed", seed), shuffle, source.catalog.order),
            batch_size,
            global_batch_size,
            last or ("drop" if shuffle and recipe.drops_last else recipe.usual_last),
            steps_per_epoch or recipe.usual_steps,
        )
        if shapes:
            bucket_of = nearest(shapes, image_sizes(source.catalog, bound.settings))
            in_turn = not shuffle or bool(source.catalog.chunks)
            queues = Queues(batching.stream, shapes, bucket_of, in_turn)
            batching = BucketBatching(**vars(batching), queues=queues)
        self.stepper = Stepper(
            source,
            bound,
            batching,
            arguments.instance("pool", Pool() if pool is None else pool, Pool, "Pool"),
            ErrorBudget(arguments.integer("max_errors", max_errors, least=0), source.name),
            ranks.given(rank, world_size),
            keeps_samples=recipe.cache,
            sample_timeout=sample_timeout,
        )
        self._finish = self.stepper.pipeline.finisher()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Yields one epoch, as dicts of NumPy arrays."""
        return self.stepper.iterate(self._shaper(None) or dict, self._finish)

    def torch(
        self, device: Any = None, *, map: Callable[[dict[str, Any]], Any] | None = None
    ) -> "TorchView":
        """Returns a view that gives the same batches as tensors, and can be iterated again.

        Args:
            device: Where the tensors go. The default is this rank's GPU, if it has one.
            map: It reshapes each batch, for example into a tuple.

        Raises:
            ConfigError: torch is not installed.

        >>> pairs = loader.torch("cpu", map=lambda batch: (batch["image"], batch["label"]))
        >>> [part.dtype for part in next(iter(pairs))]
        [torch.float32, torch.int64]
        """
        extras.require("torch", "giving batches to torch")
        from ingest.frameworks.torch.view import TorchView

        return TorchView(self.stepper, device, self._shaper(map))

    def tensorflow(self, *, map: Callable[[dict[str, Any]], Any] | None = None) -> Any:
        """Returns a `tf.data.Dataset` of this rank's batches. Each iteration is the next epoch.

        Args:
            map: It reshapes each batch. `ingest.for_keras` suits `fit`, `evaluate` and `predict`.

        Raises:
            ConfigError: TensorFlow is not installed, or the loader has `ragged` or `collate`.
        """
        return tensorflow_face().make_dataset(self._stepper_of_stacks(), map)

    def distribute(
        self, strategy: Any, *, map: Callable[[dict[str, Any]], Any] | None = None
    ) -> Any:
        """Returns the same batches as a distributed dataset, dealt to this worker's replicas.

        Args:
            strategy: The `tf.distribute.Strategy` that trains on them.
            map: It reshapes each batch, for example into a tuple.

        Raises:
            ConfigError: TensorFlow is not installed, or the loader has `ragged` or `collate`.
        """
        return tensorflow_face().distribute(self._stepper_of_stacks(), strategy, map)

    def to_ray_dataset(self, epochs: int = 1) -> "ray.data.Dataset":
        """Returns all ranks' samples in order, from where the next iteration would start.

        Args:
            epochs: How many epochs the dataset holds.

        Raises:
            ConfigError: The loader has buckets, or decodes in the trainer's process.
        """
        from ingest.loader.ray_datasets import stream_dataset

        stepper, batcher = self.stepper, self.stepper.cursor.batcher
        if isinstance(stepper.batching, BucketBatching):
            raise ConfigError("a Ray dataset has no steps, so it cannot keep buckets apart")
        place, spans = stepper.cursor.upcoming(), []
        for _ in range(arguments.integer("epochs", epochs, least=1)):
            spans.append(batcher.rest_of_epoch(place))
            place = batcher.next_epoch(place)
        recipe = replace(stepper.recipe, ragged=())
        limit = stepper.budget.limit * batcher.world_size
        return stream_dataset(
            stepper.source.catalog, recipe, batcher.stream, spans, stepper.pool, limit
        )

    def __len__(self) -> int:
        """Returns the steps of a whole epoch, also after a resume.

        With buckets, those of a `mix` or `balance` may differ by a few from epoch to epoch.
        """
        return self.stepper.steps

    @property
    def batch_size(self) -> int:
        """The rows of this rank's full batch."""
        return self.stepper.batching.batch_size or self.stepper.cursor.batcher.most_rows

    @property
    def last_error(self) -> IngestError | None:
        """The latest error that iterating has raised. tf.data wraps it in a type of its own."""
        return self.stepper.failure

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
        """Makes the next iteration start here. The current epoch without a step moves nothing.

        Args:
            epoch: The epoch, counted from 0.
            step: How many of that epoch's steps to pass over.

        Raises:
            ConfigError: The epoch has fewer steps.

        >>> loader.set_epoch(5, step=1)
        >>> len(loader), len(list(loader)), loader.epoch
        (3, 2, 6)
        """
        self.stepper.set_epoch(epoch, step=step)

    def state_dict(self) -> dict[str, Any]:
        """Returns the position after the last batch that was handed out.

        It is plain JSON data, and equal on all ranks.
        """
        return self.stepper.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resumes at a saved position, on any number of ranks and with any batch size.

        Args:
            state: What `state_dict` returned.

        Raises:
            ConfigError: The state is damaged, or of another source or seed.

        >>> loader.set_epoch(0, step=2)
        >>> resumed = ingest.Loader(source, recipe, batch_size=16)
        >>> resumed.load_state_dict(loader.state_dict())
        >>> resumed.step
        4
        """
        self.stepper.load_state_dict(state)

    def stats(self) -> Stats:
        """Returns a dict of this rank's speed and times.

        It ends in `diagnosis`, and prints as a report.
        """
        return self.stepper.stats()

    def close(self) -> None:
        """Frees the workers and prefetched blocks.

        The position stays, and iterating starts them again.
        """
        self.stepper.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _shaper(self, map: Callable[[Any], Any] | None) -> Callable[[Any], Any] | None:
        if self._collate is None:
            return map
        return partial(_chained, partial(_chained, rows_of, self._collate), map)

    def _stepper_of_stacks(self) -> Stepper:
        if self._collate or self.stepper.recipe.ragged:
            raise ConfigError(
                "TensorFlow takes no ragged= or collate=; give all rows one shape, and use map="
            )
        return self.stepper


def _chained(first: Callable[[Any], Any], then: Callable[[Any], Any] | None, value: Any) -> Any:
    return first(value) if then is None else then(first(value))
