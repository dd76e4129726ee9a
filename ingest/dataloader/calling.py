"""Runs a dataset's own `__getitem__`, and `collate_fn`, on the steps of a ticket."""

import ctypes
import pickle
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from actors import blocks, trails, user_functions
from actors.failures import BadRecipe, BadSample
from actors.generators import generators_in
from actors.schema import IMAGE
from actors.seeding import borrowed, seeded
from ingest.dataloader import packing
from ingest.order import hashing
from ingest.runtime.tickets import POSITION
from ingest.sources import known_datasets
from ingest.sources.rows import encoded_block
from ingest.sources.shipping import Shipment

ENTRY = "__entry"
"""The sampler's, pickled, where it is no index."""
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@dataclass
class UsersCode:
    dataset: Any
    collate: Callable[[Any], Any]
    is_batched: bool
    draws: bool = False
    """Whether `__getitems__` was seen to use a global generator."""

    def fetch(
        self, entries: Sequence[Any], keys: Sequence[int], rows: Sequence[int], own: list[Any]
    ) -> Any:
        """For each entry an item, or the `BadSample` in its place. `rows` are the ticket's keys."""
        inner = self.dataset
        while type(inner) is torch.utils.data.Subset:
            inner = inner.dataset
        if self.is_batched and hasattr(inner, "__getitems__") and not self.draws:
            # Only Hugging Face's is known to give the same items one by one, as chance needs.
            can_be_split = known_datasets.is_hugging_face(inner)
            with seeded(keys[0], own):
                before = can_be_split and _states(own)
                found = _called(rows[0], "__getitems__", self.dataset.__getitems__, [*entries])
                self.draws = can_be_split and before != _states(own)
            if not (self.draws or isinstance(found, BadSample)):
                return found
            if not can_be_split:
                return [found] * len(entries)
        found = []
        for entry, key, row in zip(entries, keys, rows, strict=True):
            with seeded(key, own):
                found.append(_called(row, "__getitem__", self.dataset.__getitem__, entry))
        return found


def _called(row: int, name: str, function: Callable[[Any], Any], argument: Any) -> Any:
    try:
        return trails.current().run(row, name, function, argument)
    except BadSample as failure:
        return failure
    except Exception as error:
        return user_functions.failure(name, error)


@cache
def _keep_freed_memory() -> None:
    """glibc would return each batch's tensors to the system, and fresh pages cost a fifth."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def _states(own: list[Any]) -> bytes:
    torchs = (g for g in (torch.default_generator, *own) if isinstance(g, torch.Generator))
    others = [generator for generator in own if not isinstance(generator, torch.Generator)]
    states = random.getstate(), np.random.get_state(), [g.get_state().numpy() for g in torchs]
    return pickle.dumps((states, others))


@dataclass(frozen=True)
class Caller:
    """A step's batch lies in its first good row."""

    code: Shipment
    batch_size: int
    epoch_length: int
    gives_batches: bool
    made: list[Any] | None = None
    """In the rank's own process, the batch is put here instead."""

    def __call__(self, ticket: pa.Table) -> pa.Table:
        started, code = time.perf_counter(), self.code.open()
        if not isinstance(self.code, Shipment):  # it has travelled, so this process is ours
            _keep_freed_memory()
        keys, entries = ticket[blocks.KEY].to_pylist(), ticket["index"].to_pylist()
        if ENTRY in ticket.column_names:
            entries = [*map(pickle.loads, ticket[ENTRY].to_pylist())]
        batches = blocks.ArrayWriter(len(ticket))
        failures: list[blocks.Failure | None] = []
        own = generators_in(code)
        with borrowed:
            for step in self._steps(ticket):
                failures += self._step(code, own, entries[step], keys[step], batches)
        block = encoded_block(ticket, {IMAGE: batches.finish()}, failures, started)
        return block.append_column(blocks.READ_SECONDS, [np.zeros(len(block))])

    def _steps(self, ticket: pa.Table) -> Iterator[slice]:
        """Only an epoch's last is short."""
        end = 0
        for _, rows in groupby(ticket[POSITION].to_numpy() // self.epoch_length):
            start, end = end, end + len([*rows])
            for first in range(start, end, self.batch_size):
                yield slice(first, min(end, first + self.batch_size))

    def _step(
        self,
        code: UsersCode,
        own: list[Any],
        entries: list[Any],
        rows: list[int],
        batches: blocks.ArrayWriter,
    ) -> list[blocks.Failure | None]:
        keys = rows
        if self.gives_batches:
            entries, keys = entries[0], hashing.keys(rows[0], np.arange(len(entries[0]))).tolist()
        found = code.fetch(entries, keys, rows * len(keys) if self.gives_batches else rows, own)
        listed = found if type(found) is list else []  # `__getitems__` may give any form
        bad = {at: item for at, item in enumerate(listed) if isinstance(item, BadSample)}
        good = next((at for at in range(len(entries)) if at not in bad), None)
        if bad and good is not None:
            found = [found[good] if at in bad else item for at, item in enumerate(found)]
        if bad and self.gives_batches:
            bad = {0: BadSample("\n".join(f"sample {entries[at]!r}: {bad[at]}" for at in bad))}
        failures = [blocks.describe(bad[at]) if at in bad else None for at in range(len(rows))]
        is_usual = self.made is None and code.collate is torch.utils.data.default_collate
        collate = packing.collate_lazily if is_usual else code.collate
        for at in range(len(rows)):
            if good is None or at != (0 if self.gives_batches else good):
                batches.append(None)
                continue
            try:
                with seeded(hashing.key(rows[0]), own):
                    batch = collate(found if code.is_batched else found[0])
                if self.made is not None:
                    self.made[:], batch = [batch], None
                packing.write(batch, batches, len(rows) - at)
            except Exception as error:
                batches.append(None)
                reason = str(user_functions.failure("making its batch", error))
                failures[at] = blocks.describe(BadRecipe(reason))
        return failures
