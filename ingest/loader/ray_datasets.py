"""The encoded samples and the decoded ones, as ordinary Ray datasets."""

import hashlib
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import ray
from ray.data import DataContext, Dataset

from actors import blocks
from actors.kinds import Image
from actors.kinds.schema import IMAGE, Schema
from ingest.errors import ConfigError, SampleError, error_for
from ingest.loader.planner import actor_stage
from ingest.loader.shard_prefetcher import ShardPrefetcher
from ingest.order import hashing
from ingest.order.batcher import EndlessBatcher
from ingest.order.state import Place
from ingest.order.stream import Stream
from ingest.pipeline.block import Rows
from ingest.pipeline.bound import BoundRecipe
from ingest.pipeline.pipeline import Pipeline
from ingest.pipeline.placement import Placement, choose_for
from ingest.pipeline.tickets import TicketWriter
from ingest.pool import Pool
from ingest.recipes import Recipe
from ingest.runtime.ray import cluster, compute, internals
from ingest.sources.catalog import Catalog

Batches = Iterator[dict[str, Any]]

_BLOCK_ROWS = 64
# Ray Data plans every task before it runs the first, at about 2 ms each.
_MOST_TASKS = 4096
_ENCODED_BLOCK_BYTES = 16 << 20

_log = logging.getLogger("ingest")


def stream_dataset(
    catalog: Catalog,
    recipe: BoundRecipe,
    stream: Stream,
    spans: Sequence[range],
    pool: Pool,
    max_errors: int,
) -> Dataset:
    """Returns the samples at these positions of the stream, less up to `max_errors` bad ones."""
    placement = _choose(pool, recipe)
    write = TicketWriter(catalog, recipe.partners)
    pipeline = placement.applied_to(Pipeline.of(catalog, recipe))
    skipped = max_errors and ray.remote(num_cpus=0, max_restarts=-1)(_Skipped).remote(max_errors)
    finish = partial(_finished, pipeline, catalog.name, skipped)
    if catalog.chunks:
        return _map(_staged(pipeline, write, stream, spans), finish, pool, placement, _BLOCK_ROWS)

    def make(bounds: pa.Table) -> Batches:
        positions = np.arange(bounds["start"][0].as_py(), bounds["stop"][0].as_py())
        yield from finish(pipeline.read(write(*stream.at(positions))))

    rows = 1 if catalog.schema.lead.is_large else _BLOCK_ROWS
    starts = [(at, span.stop) for span in spans for at in span[::rows]]
    bounds = np.array([(at, min(at + rows, stop)) for at, stop in starts]).reshape(-1, 2)
    parts = np.array_split(bounds, min(max(len(bounds), 1), _MOST_TASKS))
    dataset = ray.data.from_arrow([pa.table({"start": p[:, 0], "stop": p[:, 1]}) for p in parts])
    dataset.context.execution_options.preserve_order = True
    return _map(dataset, make, pool, placement, batch_size=1)


def _staged(
    pipeline: Pipeline, write: TicketWriter, stream: Stream, spans: Sequence[range]
) -> Dataset:
    """Reads in one task that holds the shards, since each of several tasks would read them all."""

    def read(_: pa.Table) -> Iterator[pa.Table]:
        with closing(ShardPrefetcher(write, EndlessBatcher(stream, _BLOCK_ROWS))) as shards:
            for span in spans:
                for at in span[::_BLOCK_ROWS]:
                    place = Place(at // _BLOCK_ROWS, 0, at)
                    positions = np.arange(at, min(at + _BLOCK_ROWS, span.stop))
                    yield pipeline.read(shards.ticket(place, *stream.at(positions)))

    start = ray.data.from_arrow(pa.table({"start": [0]}))
    start.context.execution_options.preserve_order = True
    start.context.target_max_block_size = _ENCODED_BLOCK_BYTES
    # A share of a CPU that differs from the next stage's also keeps Ray from fusing the two.
    return start.map_batches(read, batch_size=None, batch_format="pyarrow", num_cpus=0.25)


def decode_dataset(dataset: Dataset, recipe: Recipe, pool: Pool, **options: Any) -> Dataset:
    if not isinstance(dataset, Dataset):
        raise ConfigError(f"apply takes a ray.data.Dataset, not {dataset!r:.80}")
    placement = _choose(pool, bound := recipe.bind(Schema({IMAGE: Image()})))
    dataset = internals.with_own_context(dataset)
    earlier = internals.finished_executions(dataset.context)
    may_vary = any(step.is_random for step in recipe.steps) or bound.calls_user_code
    if earlier is None and options["epoch"] is None and recipe.train and may_vary:
        raise ConfigError(
            f"Ray {ray.__version__} does not count a dataset's passes, so all would get the same "
            "augmentations. Call apply with epoch= for each pass, or upgrade Ray"
        )
    return _map(
        dataset,
        _ApplyRecipe(recipe, placement, earlier or 0, **options),
        pool,
        placement,
        _BLOCK_ROWS,
    )


def _choose(pool: Pool, recipe: BoundRecipe) -> Placement:
    if pool.placement == "trainer" or pool.is_in_process:
        raise ConfigError(
            "a Ray dataset runs in the cluster, so it cannot take placement='trainer' or workers=0"
        )
    if recipe.settings.float_dtype == "bfloat16":
        raise ConfigError(
            "a Ray dataset cannot hold bfloat16; ask the recipe for float16 or float32, "
            "and convert each batch in the trainer"
        )
    if pool.backend == pool.device == "auto":
        # GPUs that are free now may be meant for trainers that start before the dataset does.
        pool = replace(pool, device="cpu")
    cluster.connect()
    return choose_for(pool, recipe, cluster.survey(), in_trainer=False)


def _concurrency(tasks: int | None, actors: tuple[int, int] | None) -> dict[str, Any]:
    """Returns the arguments of `map_batches` for this Ray: 2.51 replaced `concurrency`."""
    if not hasattr(ray.data, "TaskPoolStrategy"):
        return {"concurrency": actors or tasks}
    return {"compute": compute.strategy(tasks, actors)}


def _map(
    dataset: Dataset, function: Any, pool: Pool, placement: Placement, batch_size: int
) -> Dataset:
    limits = pool.worker_range
    options = _concurrency(limits[1] if limits else None, None)
    if placement.backend != "cpu":
        stage = actor_stage(function, pool, placement, 1, cluster.survey())
        options = {**_concurrency(None, stage.actors), "fn_constructor_args": [function]}
        options |= {"num_cpus": stage.cpus, "num_gpus": stage.gpus}
        function = _Actor
    mapped = dataset.map_batches(
        function, batch_size=batch_size, batch_format="pyarrow", zero_copy_batch=True, **options
    )
    mapped.context.raise_original_map_exception = True
    return mapped


class _Skipped:
    """An actor that counts a dataset's bad samples, whichever tasks meet them."""

    def __init__(self, limit: int) -> None:
        self._limit, self._samples = limit, set[int]()

    def add(self, sample: int) -> str | None:
        """Returns why the sample cannot be skipped, if the limit is reached."""
        if sample not in self._samples and len(self._samples) >= self._limit:
            return f"The dataset has already skipped {self._limit}, as many as max_errors= allows"
        self._samples.add(sample)
        return None


class _Actor:
    """Wraps a function, since Ray Data builds actor pools only from classes."""

    def __init__(self, function: Callable[[pa.Table], Batches]) -> None:
        self._function = function

    def __call__(self, table: pa.Table) -> Batches:
        yield from self._function(table)


@dataclass(frozen=True)
class _ApplyRecipe:
    recipe: Recipe
    placement: Placement
    earlier: int
    """How often the input has been executed before.

    The result's count of epochs goes on from there.
    """
    id_column: str
    image_column: str | None
    seed: int
    epoch: int | None

    def __call__(self, table: pa.Table) -> Batches:
        names = table.column_names
        image_column = self.image_column or ("image" if "image" in names else "bytes")
        for name in (self.id_column, image_column):
            if name not in names:
                raise ConfigError(
                    f"the dataset has no column {name!r}, only {names}; "
                    "choose with id_column= and image_column="
                )
        ids = table[self.id_column].to_pylist()
        if (epoch := self.epoch) is None:
            epoch = (internals.finished_executions(DataContext.get_current()) or 0) - self.earlier
        keys = hashing.augmentation_keys(self.seed, epoch, self._numbers(ids))
        # The user may have columns of the names that batches reserve.
        set_aside = {name: table[name].to_numpy() for name in ("index", "mask") if name in names}
        others = table.drop_columns([image_column, *set_aside])
        encoded = {
            **dict(zip(others.column_names, others.columns, strict=True)),
            "image": _files(table, image_column),
            "index": np.arange(len(table)),
            blocks.KEY: keys,
            blocks.FAILURE: blocks.failure_column([None] * len(table)),
        }
        recipe = self.recipe.bind(Schema.usual(block := pa.table(encoded)))
        pipeline = self.placement.applied_to(Pipeline(recipe))
        for batch in _finished(pipeline, lambda row: f"{self.id_column}={ids[row]}", None, block):
            rows = batch.pop("index")
            del batch["mask"]
            yield {**batch, **{name: values[rows] for name, values in set_aside.items()}}

    def _numbers(self, ids: list[Any]) -> np.ndarray:
        def number(value: Any) -> int:
            if isinstance(value, str):
                value = value.encode()
            if isinstance(value, bytes):
                return int.from_bytes(hashlib.blake2b(value, digest_size=8).digest())
            if not isinstance(value, int):
                raise ConfigError(f"{self.id_column!r} must hold integers or text, not {value!r}")
            return value & hashing.MASK

        return np.array([number(value) for value in ids], np.uint64)


def _files(table: pa.Table, name: str) -> pa.Array:
    column = blocks.whole(table[name])
    if pa.types.is_struct(column.type) and "bytes" in column.type.names:  # Hugging Face's form
        column = column.field("bytes")
    if not (pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type)):
        raise ConfigError(
            f"{name!r} must hold encoded files, as read_binary_files gives them, not {column.type}"
        )
    return column.cast(pa.large_binary())


def _finished(
    pipeline: Pipeline, name_of: Callable[[int], str], skipped: Any, encoded: pa.Table
) -> Batches:
    """Yields runs of good rows with equal shapes, since a dataset's rows need not stack.

    `skipped` is the handle of a `_Skipped`, if any bad sample may be left out.
    """
    block = pipeline.open(pipeline.decode(encoded))
    finish = pipeline.finisher()
    for row, failure in block.failures.items():
        error = error_for(failure, name_of(sample := int(block.ids[row])))
        if not (skipped and isinstance(error, SampleError)):
            raise error
        if remedy := ray.get(skipped.add.remote(sample)):
            raise SampleError(error.name, failure["reason"], remedy)
        _log.warning("skipping %s", error)
    for span in block.uniform_runs():
        yield finish(pipeline.collate(Rows(block, span), len(span), name_of))
