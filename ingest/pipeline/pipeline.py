"""The one way from a ticket to a batch."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import pyarrow as pa

from actors.core import library
from actors.kinds import ArrayLibrary
from actors.process import memory
from actors.worker import pieces
from actors.worker.worker import Worker
from ingest.errors import error_for
from ingest.pipeline import collate, tickets
from ingest.pipeline.block import Block, Rows
from ingest.pipeline.bound import BoundRecipe
from ingest.pipeline.collate import RawBatch
from ingest.pipeline.finish import Finisher
from ingest.pipeline.numpy import NumpyLibrary
from ingest.pipeline.partners import PartnerReader
from ingest.sources.catalog import Catalog, Reader


def _already_read(encoded: pa.Table) -> pa.Table:
    return encoded


@dataclass(frozen=True)
class Pipeline:
    """Reads, decodes, collates and finishes the samples that a ticket names.

    It holds no listing, so it is cheap to send to workers. They run `make`, or its halves `plan`
    and `decode`. The process that wants the batch runs `open`, `collate` and a `finisher`.
    """

    recipe: BoundRecipe
    read: Reader = _already_read
    backend: str = "cpu"
    device: str = "cpu"
    optional: bool = False
    """Whether another back end may stand in for one that cannot start."""
    why_trainer_has_no_core: str | None = field(default_factory=library.why_not)
    users_process: int = field(default_factory=os.getpid)

    @classmethod
    def of(cls, catalog: Catalog, recipe: BoundRecipe) -> Self:
        if recipe.partners:
            return cls(recipe, tickets.BucketReader(PartnerReader(catalog.reader())))
        return cls(recipe, tickets.BucketReader(catalog.reader_for(recipe.draw)))

    @property
    def worker(self) -> Worker:
        library.check_same_as_trainer(self.why_trainer_has_no_core)
        recipe = self.recipe
        backend = "cpu" if self.recipe.needs_host else self.backend
        where = backend, self.device, self.optional
        return Worker(
            recipe.schema,
            recipe.draw,
            recipe.settings,
            *where,
            recipe.draw_block,
            self.users_process,
        )

    def make(self, ticket: pa.Table) -> pa.Table:
        """Reads and decodes, in pieces that fit in memory."""

        def make_piece(rows: slice) -> pa.Table:
            if budget.is_spent:
                return pieces.postponed(ticket[rows])
            return self.decode(self.read(ticket[rows]))

        with memory.BlockBudget(tickets.required_rows(ticket)) as budget:
            return pieces.joined([*memory.in_pieces(len(ticket), make_piece)])

    def plan(self, ticket: pa.Table) -> pa.Table:
        """Reads and draws, so that `decode` has next to no Python left to run."""
        return self.worker.plan(self.read(ticket), tickets.checked_rows(ticket))

    def decode(self, block: pa.Table) -> pa.Table:
        """Decodes an encoded or a planned block."""
        return self.worker.decode(block, keep_on_device=False)[0]

    def open(self, decoded: pa.Table) -> Block:
        return Block(decoded, self.recipe.kinds)

    def run(self, ticket: pa.Table) -> Block:
        """Makes the ticket's block in this thread."""
        return self.open(self.make(ticket))

    def stand_in(self, ticket: pa.Table) -> Block:
        """Makes the block of a ticket for one sample, with black images in place of its files."""
        encoded = self.read(ticket)
        black = pa.array([b"P6 512 512 255 " + bytes(512 * 512 * 3)], pa.large_binary())
        for name in self.recipe.schema.media:
            if encoded[name].type == black.type:
                encoded = encoded.set_column(encoded.column_names.index(name), name, black)
        return self.open(replace(self, backend="cpu", device="cpu").decode(encoded))

    def collate(self, rows: Rows, size: int, name_of: Callable[[int], str]) -> RawBatch:
        """Makes a batch of `size` rows. At least one of `rows` must be good."""
        return collate.collate(rows, size, name_of, self.recipe.ragged)

    def finisher(self, library: ArrayLibrary | None = None) -> Finisher:
        """Returns the function that finishes a batch. Keep it, since it reuses its buffers."""
        recipe, media = self.recipe, [*self.recipe.schema.media]
        return Finisher(recipe.settings, recipe.on_batches, library or NumpyLibrary(), media)

    def sample(self, ticket: pa.Table, name: str) -> dict[str, Any]:
        """Returns the finished row of a ticket for one sample, which is mixed with no other."""
        block = self.run(ticket)
        if block.failures:
            raise error_for(block.failures[0], name)
        batch = self.finisher()(self.collate(Rows(block, range(1)), 1, str), mixes=False)
        return {field: values[0] for field, values in batch.items()}
