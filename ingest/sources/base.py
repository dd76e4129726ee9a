"""What every source is: a listing, and a way to read some of its ids into an Arrow block."""

import hashlib
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property

import numpy as np
import pyarrow as pa

from ingest.errors import ConfigError

Reader = Callable[[pa.Table], pa.Table]
"""Runs in a worker: from a ticket to an encoded block (see `actors.blocks`), row for row."""


class Source(ABC):
    """Samples with the ids 0 to len - 1. It pickles cheaply, so list once and pass it around."""

    classes: list[str] | None
    """Names in label order, or None."""
    ignored: Mapping[str, int]
    """How many files and folders the listing left out, by reason."""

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

    def __repr__(self) -> str:
        classes = "no classes" if self.classes is None else f"{len(self.classes)} classes"
        return f"<ingest.Source: {len(self)} samples, {classes}>"

    @abstractmethod
    def _name(self, i: int) -> str: ...

    @abstractmethod
    def _locate(self, ids: np.ndarray) -> pa.Table:
        """All that the reader needs for these samples, so that workers hold no listing."""

    @abstractmethod
    def _reader(self) -> Reader: ...

    @abstractmethod
    def _identify(self) -> Iterable[bytes | memoryview]:
        """What makes this listing differ from others. Its location is no part of that."""

    @cached_property
    def _fingerprint(self) -> str:
        digest = hashlib.sha256()
        for part in self._identify():
            digest.update(part)
        return digest.hexdigest()[:32]


class Selection(Source):
    def __init__(self, parent: Source, ids: np.ndarray) -> None:
        self._parent = parent
        self._ids = ids
        self.classes = parent.classes
        self.ignored = parent.ignored

    def __len__(self) -> int:
        return len(self._ids)

    def _name(self, i: int) -> str:
        return self._parent._name(int(self._ids[i]))

    def _locate(self, ids: np.ndarray) -> pa.Table:
        return self._parent._locate(self._ids[ids])

    def _reader(self) -> Reader:
        return self._parent._reader()

    def _identify(self) -> Iterable[bytes | memoryview]:
        return self._parent._fingerprint.encode(), self._ids.data
