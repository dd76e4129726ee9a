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
from ray.data import Dataset, TaskPoolStrategy

from actors import blocks
from ingest.batches import Block, Rows, assemble
from ingest.errors import ConfigError
from ingest.frameworks.numpy import NumpyFinisher
from ingest.order import hashing
from ingest.order.schedule import Pieces, Place
from ingest.pool import Pool
from ingest.recipes import Recipe
from ingest.runtime import capacity, cluster
from ingest.runtime.plan import InRayWorker, actor_stage, choose_for
from ingest.runtime.ranks import ALONE
from ingest.skipping import ErrorBudget
from ingest.sources import Source
from ingest.staging import Stager
from ingest.tickets import TicketWriter

_BLOCK_ROWS = 64
# Ray Data plans every task before it runs the first, at about 2 ms each.
_MOST_TASKS = 4096
_ENCODED_BLOCK_BYTES = 16 << 20


def stream_dataset(
    tickets: TicketWriter, spans: Sequence[range], recipe: Recipe, pool: Pool, max_errors: int
) -> Dataset:
    cluster.connect()
    if tickets.source._chunks:
        return _chunked_dataset(tickets, spans, recipe, pool, max_errors)
    rows = 1 if tickets.source._are_volumes else _BLOCK_ROWS
    starts = [(at, span.stop) for span in spans for at in span[::rows]]
    bounds = np.array([(at, min(at + rows, stop)) for at, stop in starts]).reshape(-1, 2)
    parts = np.array_split(bounds, min(max(len(bounds), 1), _MOST_TASKS))
    dataset = ray.data.from_arrow([pa.table({"start": p[:, 0], "stop": p[:, 1]}) for p in parts])
    dataset.context.execution_options.preserve_order = True
    function = partial(_ReadStream, tickets=tickets, max_errors=max_errors)
    return _map(dataset, function, recipe, pool, batch_size=1)


def _chunked_dataset(
    tickets: TicketWriter, spans: Sequence[range], recipe: Recipe, pool: Pool, max_errors: int
) -> Dataset:
    """One task holds the windows and reads, since each of several would read every chunk."""

    def read(_: pa.Table) -> Iterator[pa.Table]:
        schedule, reader = Pieces(_BLOCK_ROWS, 1), tickets.source._reader()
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
    encoded = start.map_batches(read, batch_size=None, batch_format="pyarrow", num_cpus=0.25)
    function = partial(_DecodeStream, source=tickets.source, max_errors=max_errors)
    return _map(encoded, function, recipe, pool, batch_size=_BLOCK_ROWS)


def decode_dataset(dataset: Dataset, recipe: Recipe, pool: Pool, **options: Any) -> Dataset:
    if not isinstance(dataset, Dataset):
        raise ConfigError(f"apply takes a ray.data.Dataset, not {dataset!r:.80}")
    return _map(dataset, partial(_ApplyRecipe, **options), recipe, pool, batch_size=_BLOCK_ROWS)


def _map(
    dataset: Dataset, make: Callable[..., Any], recipe: Recipe, pool: Pool, batch_size: int
) -> Dataset:
    if pool.placement == "trainer":
        raise ConfigError(
            "a Ray dataset runs in the cluster, so it cannot take placement='trainer'"
        )
    if pool.backend == pool.device == "auto":
        # GPUs that are free now may be meant for trainers that start before the dataset does.
        pool = replace(pool, device="cpu")
    found = capacity.survey()
    choice = choose_for(pool, recipe, None, found, in_trainer=False)
    decode = InRayWorker(choice.worker(recipe))
    function, limits = make(recipe=recipe, decode=decode), pool._worker_range()
    options: dict[str, Any] = {"compute": TaskPoolStrategy(limits[1] if limits else None)}
    if choice.backend != "cpu":
        stage = actor_stage(decode, pool, choice, 1, found)
        options = {"compute": stage.compute(), "fn_constructor_args": [function]}
        options |= {"num_cpus": stage.cpus, "num_gpus": stage.gpus}
        function = _Actor
    mapped = dataset.map_batches(
        function, batch_size=batch_size, batch_format="pyarrow", zero_copy_batch=True, **options
    )
    mapped.context.raise_original_map_exception = True
    return mapped


class _Actor:
    """Ray Data builds actor pools only from classes."""

    def __init__(self, function: Callable[[pa.Table], Iterator[dict[str, Any]]]) -> None:
        self._function = function

    def __call__(self, table: pa.Table) -> Iterator[dict[str, Any]]:
        yield from self._function(table)


@dataclass(frozen=True)
class _ReadStream:
    tickets: TicketWriter
    recipe: Recipe
    decode: InRayWorker
    max_errors: int

    def __call__(self, bounds: pa.Table) -> Iterator[dict[str, Any]]:
        source = self.tickets.source
        ticket = self.tickets(np.arange(bounds["start"][0].as_py(), bounds["stop"][0].as_py()))
        decoded = self.decode(source._reader_for(self.recipe._draw)(ticket))
        yield from _finish(Block(decoded), self.recipe, source.name, self.max_errors)


@dataclass(frozen=True)
class _DecodeStream:
    source: Source
    recipe: Recipe
    decode: InRayWorker
    max_errors: int

    def __call__(self, encoded: pa.Table) -> Iterator[dict[str, Any]]:
        block = Block(self.decode(encoded))
        yield from _finish(block, self.recipe, self.source.name, self.max_errors)


@dataclass(frozen=True)
class _ApplyRecipe:
    recipe: Recipe
    decode: InRayWorker
    id_column: str
    image_column: str | None
    seed: int
    epoch: int

    def __call__(self, table: pa.Table) -> Iterator[dict[str, Any]]:
        names = table.column_names
        image_column = self.image_column or ("image" if "image" in names else "bytes")
        for name in (self.id_column, image_column):
            if name not in names:
                raise ConfigError(
                    f"the dataset has no column {name!r}, only {names}; "
                    "choose with id_column= and image_column="
                )
        ids = table[self.id_column].to_pylist()
        keys = hashing.augmentation_keys(self.seed, self.epoch, self._numbers(ids))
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
        block = Block(self.decode(pa.table(encoded)))
        for batch in _finish(block, self.recipe, lambda row: f"{self.id_column}={ids[row]}", 0):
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


def _finish(
    block: Block, recipe: Recipe, name_of: Callable[[int], str], max_errors: int
) -> Iterator[dict[str, Any]]:
    """Runs of good rows with equal shapes, since a dataset's rows need not stack."""
    ErrorBudget(max_errors, name_of).charge(Rows(block, range(len(block.ids))))
    finish = NumpyFinisher(recipe)
    for span in block.uniform_runs():
        yield finish(assemble(Rows(block, span), len(span), name_of))
