"""The loader's two halves as ordinary Ray datasets."""

import hashlib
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
from actors.schema import IMAGE, Schema
from ingest.batches.assembly import Block, Rows, assemble
from ingest.batches.skipping import ErrorBudget
from ingest.errors import ConfigError
from ingest.order import hashing
from ingest.order.schedule import Pieces, Place
from ingest.pool import Pool
from ingest.recipes import Recipe
from ingest.recipes.bound import BoundRecipe
from ingest.runtime import cluster, compute, internals
from ingest.runtime.choice import Choice, choose_for
from ingest.runtime.plan import actor_stage
from ingest.runtime.ranks import ALONE
from ingest.runtime.staging import Stager
from ingest.runtime.tickets import TicketWriter

Batches = Iterator[dict[str, Any]]

_BLOCK_ROWS = 64
# Ray Data plans every task before it runs the first, at about 2 ms each.
_MOST_TASKS = 4096
_ENCODED_BLOCK_BYTES = 16 << 20


def stream_dataset(
    tickets: TicketWriter, spans: Sequence[range], recipe: BoundRecipe, pool: Pool, max_errors: int
) -> Dataset:
    catalog, choice = tickets.catalog, _choose(pool, recipe)
    reader = catalog.reader_for(recipe.draw)
    finish = partial(_finished, recipe, choice, catalog.name, max_errors)
    if catalog.chunks:
        return _map(_staged(tickets, spans), finish, pool, choice, _BLOCK_ROWS)

    def make(bounds: pa.Table) -> Batches:
        positions = np.arange(bounds["start"][0].as_py(), bounds["stop"][0].as_py())
        yield from finish(reader(tickets(positions)))

    rows = 1 if catalog.schema.lead.is_large else _BLOCK_ROWS
    starts = [(at, span.stop) for span in spans for at in span[::rows]]
    bounds = np.array([(at, min(at + rows, stop)) for at, stop in starts]).reshape(-1, 2)
    parts = np.array_split(bounds, min(max(len(bounds), 1), _MOST_TASKS))
    dataset = ray.data.from_arrow([pa.table({"start": p[:, 0], "stop": p[:, 1]}) for p in parts])
    dataset.context.execution_options.preserve_order = True
    return _map(dataset, make, pool, choice, batch_size=1)


def _staged(tickets: TicketWriter, spans: Sequence[range]) -> Dataset:
    """One task holds the windows and reads, since each of several would read every chunk."""

    def read(_: pa.Table) -> Iterator[pa.Table]:
        schedule, reader = Pieces(_BLOCK_ROWS, 1), tickets.catalog.reader()
        with closing(Stager(tickets, schedule, ALONE)) as stager:
            for span in spans:
                for at in span[::_BLOCK_ROWS]:
                    place = Place(at // _BLOCK_ROWS, 0, at)
                    positions = np.arange(at, min(at + _BLOCK_ROWS, span.stop))
                    yield reader(stager.ticket(place, positions))

    start = ray.data.from_arrow(pa.table({"start": [0]}))
    start.context.execution_options.preserve_order = True
    start.context.target_max_block_size = _ENCODED_BLOCK_BYTES
    # A share of a CPU that differs from the next stage's also keeps Ray from fusing the two.
    return start.map_batches(read, batch_size=None, batch_format="pyarrow", num_cpus=0.25)


def decode_dataset(dataset: Dataset, recipe: Recipe, pool: Pool, **options: Any) -> Dataset:
    if not isinstance(dataset, Dataset):
        raise ConfigError(f"apply takes a ray.data.Dataset, not {dataset!r:.80}")
    choice = _choose(pool, bound := recipe.bind(Schema({IMAGE: Image()})))
    dataset = internals.with_own_context(dataset)
    earlier = internals.finished_executions(dataset.context)
    may_vary = any(step.is_random for step in recipe.steps) or bound.calls_the_user
    if earlier is None and options["epoch"] is None and recipe.train and may_vary:
        raise ConfigError(
            f"Ray {ray.__version__} does not count a dataset's passes, so all would get the same "
            "augmentations. Call apply with epoch= for each pass, or upgrade Ray"
        )
    return _map(
        dataset, _ApplyRecipe(recipe, choice, earlier or 0, **options), pool, choice, _BLOCK_ROWS
    )


def _choose(pool: Pool, recipe: BoundRecipe) -> Choice:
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
    """As `map_batches` of this Ray wants it: Ray 2.51 replaced `concurrency` by `compute`."""
    if not hasattr(ray.data, "TaskPoolStrategy"):
        return {"concurrency": actors or tasks}
    return {"compute": compute.strategy(tasks, actors)}


def _map(dataset: Dataset, function: Any, pool: Pool, choice: Choice, batch_size: int) -> Dataset:
    limits = pool.worker_range
    options = _concurrency(limits[1] if limits else None, None)
    if choice.backend != "cpu":
        stage = actor_stage(function, pool, choice, 1, cluster.survey())
        options = {**_concurrency(None, stage.actors), "fn_constructor_args": [function]}
        options |= {"num_cpus": stage.cpus, "num_gpus": stage.gpus}
        function = _Actor
    mapped = dataset.map_batches(
        function, batch_size=batch_size, batch_format="pyarrow", zero_copy_batch=True, **options
    )
    mapped.context.raise_original_map_exception = True
    return mapped


class _Actor:
    """Ray Data builds actor pools only from classes."""

    def __init__(self, function: Callable[[pa.Table], Batches]) -> None:
        self._function = function

    def __call__(self, table: pa.Table) -> Batches:
        yield from self._function(table)


@dataclass(frozen=True)
class _ApplyRecipe:
    recipe: Recipe
    choice: Choice
    earlier: int
    """Executions of the input, from which the result's count goes on."""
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
        for batch in _finished(
            recipe, self.choice, lambda r: f"{self.id_column}={ids[r]}", 0, block
        ):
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
    recipe: BoundRecipe,
    choice: Choice,
    name_of: Callable[[int], str],
    max_errors: int,
    encoded: pa.Table,
) -> Batches:
    """Runs of good rows with equal shapes, since a dataset's rows need not stack."""
    block, finish = Block(choice.worker(recipe)(encoded)), recipe.finisher()
    ErrorBudget(max_errors, name_of).charge(Rows(block, range(len(block.ids))))
    for span in block.uniform_runs():
        yield finish(assemble(Rows(block, span), len(span), name_of))
