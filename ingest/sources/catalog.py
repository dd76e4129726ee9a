"""What a format or a wrapper provides: a schema, a length, locating samples and reading them."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from actors.kinds.schema import Schema
from actors.operations import Draw
from ingest.order.lanes import Lanes, choose_lanes
from ingest.order.stream import Order, Permutations
from ingest.sources.request import SourceSettings
from ingest.storage import Span, Storage

Reader = Callable[[pa.Table], pa.Table]
"""A function that a worker runs to turn a ticket into an encoded block, row for row."""


@dataclass(frozen=True, eq=False)
class Chunk:
    """Samples that can only be read together: a compressed shard, or a row group."""

    size: int
    load: Callable[[], Any]


Load = Callable[[Chunk], Any]


def load_now(chunk: Chunk) -> Any:
    return chunk.load()


class MediaSpans(NamedTuple):
    """Where each sample's file lies, so that a part of it can be read alone."""

    storage: Storage
    spans: Sequence[Span]
    checksums: np.ndarray | None = None
    """The CRC-32C of each file, if the format has them."""


WITHOUT_MEDIA = "__without_media"
"""With this column in its ticket, a reader leaves out the files of `media_spans`."""


class Catalog(ABC):
    """Samples with the ids 0 to len - 1. The abstract methods are all that a format must write."""

    setup: SourceSettings
    classes: list[str] | None = None
    """The names of the classes, in the order of their ids."""
    has_gathered_classes = False
    """Whether the classes are just the names in its labels, so that other splits may have more."""
    ignored: Mapping[str, int] = {}
    """How many files and folders the listing left out, by reason."""
    field_names: Sequence[str] = ()
    """The fields that `label=` could choose, in a format of records."""
    waits = False
    """Whether the reader spends its time waiting for a network."""
    chunks: Sequence[Chunk] = ()
    holds_videos = False
    """Whether its `image` files are videos, which `open` then indexes."""
    segments: np.ndarray | None = None
    """The seconds at which each sample starts and ends in its video."""
    read_sizes: Callable[[], np.ndarray | None] | None = None
    """Reads the sizes that the data states, once they are needed."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, i: int) -> str:
        """Returns the name of sample `i`, which says where it lies."""

    @abstractmethod
    def locate(self, ids: np.ndarray, load: Load = load_now) -> pa.Table:
        """Returns all that the reader needs for these samples, so that workers hold no listing.

        Samples of a chunk cannot be pointed to, so their bytes travel in the ticket.
        """

    @abstractmethod
    def reader(self) -> Reader: ...

    @abstractmethod
    def identify(self) -> Iterable[bytes | memoryview]:
        """Returns what makes this listing differ from others. Its location is no part of that."""

    @abstractmethod
    def version(self) -> str:
        """Returns a digest that changes with the files, and with what is read of them."""

    @property
    def is_staged(self) -> bool:
        """Whether `locate` reads, and so may take long."""
        return bool(self.chunks)

    def neighbours(self, ids: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """Turns each sample's row of random integers into the ids of other samples.

        They come from its own chunk, if it has one: another would be read whole for one image.
        """
        if not self.chunks:
            return numbers % len(self)
        members, chunks = self._by_chunk
        own = self.chunk_of(ids)[:, None]
        start, stop = np.searchsorted(chunks, own), np.searchsorted(chunks, own, "right")
        return np.asarray(members[start + numbers % (stop - start)])

    @cached_property
    def _by_chunk(self) -> tuple[np.ndarray, np.ndarray]:
        chunks = self.chunk_of(np.arange(len(self)))
        return (members := np.argsort(chunks, kind="stable")), chunks[members]

    def reader_for(self, draw: Draw) -> Reader:
        """Returns a reader that may leave out what these operations would cut away."""
        return self.reader()

    def files(self) -> Iterable[str]:
        """Returns the files that its samples are read from, perhaps with repeats."""
        return (self.name(i).rpartition("#")[0] or self.name(i) for i in range(len(self)))

    def without_images(self) -> "Catalog":
        """Returns the same labels, perhaps cheaper to read."""
        return self

    def media_spans(self, ids: np.ndarray) -> MediaSpans | None:
        """Returns where these samples' files lie, if they can be read in ranges."""
        return None

    def listed_labels(self) -> np.ndarray | None:
        """Returns the labels, if they are known without reading the samples."""
        return None

    def listed_sizes(self) -> np.ndarray | None:
        """Returns a row of height and width for each sample, if the data states them."""
        sizes = self.read_sizes() if self.read_sizes else None
        return sizes if sizes is not None and len(sizes) == len(self) else None

    def chunk_of(self, ids: np.ndarray) -> np.ndarray:
        """Returns each sample's index into `chunks`, or -1 if it can be read alone."""
        return np.full(len(ids), -1)

    def read(self, ids: Sequence[int] | np.ndarray, load: Load = load_now) -> pa.Table:
        """Reads these samples in this thread, and returns an encoded block."""
        ids = np.asarray(ids, np.int64)
        return self.reader()(self.locate(ids, load).append_column("index", [ids]))

    @cached_property
    def schema(self) -> Schema:
        return Schema.usual(self.read([]))

    @cached_property
    def chunk_bytes(self) -> int:
        """The size of the chunks that hold any of the samples."""
        return int(self._sizes_of(np.unique(self.chunk_of(np.arange(len(self))))).sum())

    def _sizes_of(self, chunks: np.ndarray) -> np.ndarray:
        return np.array([*(chunk.size for chunk in self.chunks), 0], np.int64)[chunks]

    @cached_property
    def order(self) -> Order:
        if not self.chunks or not len(self):
            return Permutations(len(self))
        chunk_of = self.chunk_of(np.arange(len(self)))
        used, sizes = np.unique(chunk_of, return_counts=True)
        members = np.argsort(chunk_of, kind="stable") if (np.diff(chunk_of) < 0).any() else None
        shape = choose_lanes(self._sizes_of(used), self.setup.shuffle_memory, self.setup.lanes)
        return Lanes(len(self), sizes, members, *shape)

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for part in self.identify():
            digest.update(part)
        if isinstance(order := self.order, Lanes):
            digest.update(np.array([order.lanes, order.window, *order.sizes], "<i8").data)
        return digest.hexdigest()[:32]
