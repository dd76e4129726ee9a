"""What every source is: a listing, and a way to read some of its ids into an Arrow block."""

import hashlib
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from actors import blocks
from actors.operations import Draw
from ingest.batches import error_for
from ingest.errors import ConfigError
from ingest.order.lanes import Lanes, choose_lanes
from ingest.order.stream import Order, Passwise
from ingest.sources.request import Setup
from ingest.sources.storage.cache import key_of

Reader = Callable[[pa.Table], pa.Table]
"""Runs in a worker: from a ticket to an encoded block (see `actors.blocks`), row for row."""

_SURVEY_ROWS = 128
_LARGE_SURVEY = 4096


@dataclass(frozen=True, eq=False)
class Chunk:
    """Samples that can only be read together: a compressed shard, or a row group."""

    size: int
    """Bytes in memory."""
    load: Callable[[], Any]


Load = Callable[[Chunk], Any]


@dataclass(frozen=True)
class Arrays:
    """What a source holds in place of image files."""

    kind: Literal["volumes", "features"]
    patch: tuple[int, ...] = ()
    """That volumes were prepared for: two sides or three."""
    channels: int = 0


def load_now(chunk: Chunk) -> Any:
    return chunk.load()


class Source(ABC):
    """Samples with the ids 0 to len - 1. It pickles cheaply, so list once and pass it around."""

    classes: list[str] | None
    """Names in label order, or None."""
    ignored: Mapping[str, int]
    """How many files and folders the listing left out, by reason."""

    _setup: Setup
    _waits: bool
    """Whether the reader spends its time waiting for a network."""
    _chunks: Sequence[Chunk] = ()
    _arrays: Arrays | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    def name(self, i: int) -> str:
        """Where sample `i` lies."""
        if not 0 <= operator.index(i) < len(self):
            hint = " (-1 marks a filler row)" if i == -1 else ""
            raise IndexError(f"sample id {i} is not in 0..{len(self) - 1}{hint}")
        return self._name(int(i))

    def select(self, ids: Iterable[int]) -> "Source":
        """These samples, in this order, renumbered from 0."""
        chosen = np.array(ids if hasattr(ids, "__array__") else list(ids))
        if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "iu"):
            raise ConfigError(
                f"select takes a list of integer ids, not {chosen.dtype} of shape {chosen.shape}"
            )
        if (outside := chosen[(chosen < 0) | (chosen >= len(self))]).size:
            raise ConfigError(f"select: sample id {outside[0]} is not in 0..{len(self) - 1}")
        return Selection(self, chosen.astype(np.int64))

    def filter(self, predicate: Callable[[Any], Any], *, key: str | None = None) -> "Source":
        """The samples for whose label `predicate` is true: a class id, numbers, or an H,W map.

        The answers are kept until the files, the predicate's code or values, or `key` change.
        """
        from ingest.sources.filtering import filter_source

        return filter_source(self, predicate, key)

    def __repr__(self) -> str:
        classes = "no classes" if self.classes is None else f"{len(self.classes)} classes"
        return f"<ingest.Source: {len(self)} samples, {classes}>"

    @abstractmethod
    def _name(self, i: int) -> str: ...

    @abstractmethod
    def _locate(self, ids: np.ndarray, load: Load = load_now) -> pa.Table:
        """All that the reader needs for these samples, so that workers hold no listing.

        Samples of a chunk cannot be pointed to, so their bytes travel in the ticket.
        """

    @abstractmethod
    def _reader(self) -> Reader: ...

    @abstractmethod
    def _identify(self) -> Iterable[bytes | memoryview]:
        """What makes this listing differ from others. Its location is no part of that."""

    @abstractmethod
    def _version(self) -> str:
        """Changes with the files, and with what is read of them."""

    @property
    def _staged(self) -> bool:
        """Whether `_locate` reads, and so may take long."""
        return bool(self._chunks)

    @property
    def _are_volumes(self) -> bool:
        """Each may take hundreds of megabytes, so few are read at once."""
        return self._arrays is not None and self._arrays.kind == "volumes"

    def _reader_for(self, draw: Draw) -> Reader:
        """It may leave out what these operations would cut away."""
        return self._reader()

    def _without_images(self) -> "Source":
        """The same labels, perhaps cheaper to read."""
        return self

    def _listed_labels(self) -> np.ndarray | None:
        """The labels, if they are known without reading the samples."""
        return None

    def _chunk_of(self, ids: np.ndarray) -> np.ndarray:
        """Indexes into `_chunks`; -1 for a sample that can be read alone."""
        return np.full(len(ids), -1)

    @cached_property
    def _schema(self) -> pa.Schema:
        """Of the encoded samples."""
        block = self._reader()(self._locate(np.empty(0, np.int64)))
        return pa.schema(f for f in block.schema if f.name not in blocks.BOOKKEEPING)

    @cached_property
    def _chunk_bytes(self) -> int:
        """Of the chunks that hold any of the samples."""
        return int(self._sizes_of(np.unique(self._chunk_of(np.arange(len(self))))).sum())

    def _sizes_of(self, chunks: np.ndarray) -> np.ndarray:
        return np.array([*(chunk.size for chunk in self._chunks), 0], np.int64)[chunks]

    @cached_property
    def _order(self) -> Order:
        if not self._chunks or not len(self):
            return Passwise(len(self))
        chunk_of = self._chunk_of(np.arange(len(self)))
        used, sizes = np.unique(chunk_of, return_counts=True)
        members = np.argsort(chunk_of, kind="stable") if (np.diff(chunk_of) < 0).any() else None
        shape = choose_lanes(self._sizes_of(used), self._setup.shuffle_memory, self._setup.lanes)
        return Lanes(len(self), sizes, members, *shape)

    @cached_property
    def _fingerprint(self) -> str:
        digest = hashlib.sha256()
        for part in self._identify():
            digest.update(part)
        if isinstance(order := self._order, Lanes):
            digest.update(np.array([order.lanes, order.window, *order.sizes], "<i8").data)
        return digest.hexdigest()[:32]

    def _survey(self, title: str, question: str, ask: Callable[[pa.Table], pa.Table]) -> pa.Table:
        """A `_scan` that is made once. `question` names it."""

        def ask_readable(block: pa.Table) -> pa.Table:
            for sample, failure in zip(block["index"], block[blocks.FAILURE], strict=True):
                if failure.is_valid and failure["kind"].as_py() != "sample":
                    raise error_for(failure.as_py(), self._name(sample.as_py()))
            return ask(block)

        scan = partial(self._scan, title, ask_readable, large=len(self) > _LARGE_SURVEY)
        return self._setup.workshop.remembered(key_of(question, self._version()), scan)

    def _scan(self, title: str, ask: Callable[[pa.Table], pa.Table], *, large: bool) -> pa.Table:
        """One pass over all encoded samples; `ask` gives a row for each."""
        ids, step = np.arange(len(self)), 1 if self._are_volumes else _SURVEY_ROWS
        chunk_of = self._chunk_of(ids)
        groups = np.where(chunk_of < 0, -1 - ids // step, chunk_of)
        ids = np.argsort(groups, kind="stable")
        pieces = np.split(ids, np.flatnonzero(np.diff(groups[ids])) + 1)

        def answer(piece: np.ndarray) -> pa.Table:
            load, starts = cache(load_now), range(0, len(piece), step)
            return pa.concat_tables(
                ask(self._encoded(piece[at : at + step], load)) for at in starts
            )

        answers = self._setup.workshop.spread(answer, pieces, title=title, large=large)
        return pa.concat_tables(answers).take(np.argsort(ids))

    def _encoded(self, ids: np.ndarray, load: Load = load_now) -> pa.Table:
        """An encoded block, here and now."""
        return self._reader()(self._locate(ids, load).append_column("index", [ids]))

    def _class_ids(self) -> np.ndarray | None:
        """None if the labels are no classes. A sample that cannot be parsed has the id -1."""
        if "label" not in self._schema.names or self._schema.field("label").type != pa.int64():
            return None
        if (listed := self._listed_labels()) is not None:
            return listed
        found = self._survey("reading labels", "labels", only_labels)
        return np.where(found[blocks.FAILURE].is_valid(), -1, found["label"])


def only_labels(block: pa.Table) -> pa.Table:
    return block.select(["label", blocks.FAILURE])


class Selection(Source):
    def __init__(self, parent: Source, ids: np.ndarray) -> None:
        self._parent = parent
        self._ids = ids
        self.classes = parent.classes
        self.ignored = parent.ignored
        self._setup, self._waits, self._chunks = parent._setup, parent._waits, parent._chunks
        self._arrays = parent._arrays

    def __len__(self) -> int:
        return len(self._ids)

    def _name(self, i: int) -> str:
        return self._parent._name(int(self._ids[i]))

    def _locate(self, ids: np.ndarray, load: Load = load_now) -> pa.Table:
        return self._parent._locate(self._ids[ids], load)

    def _reader(self) -> Reader:
        return self._parent._reader()

    def _reader_for(self, draw: Draw) -> Reader:
        return self._parent._reader_for(draw)

    def _identify(self) -> Iterable[bytes | memoryview]:
        return self._parent._fingerprint.encode(), self._ids.data

    def _version(self) -> str:
        return self._parent._version() + self._fingerprint

    def _without_images(self) -> Source:
        return Selection(self._parent._without_images(), self._ids)

    def _listed_labels(self) -> np.ndarray | None:
        labels = self._parent._listed_labels()
        return None if labels is None else labels[self._ids]

    def _chunk_of(self, ids: np.ndarray) -> np.ndarray:
        return self._parent._chunk_of(self._ids[ids])
