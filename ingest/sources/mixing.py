"""Sources that draw from several others by weight, or equally from each class."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

import numpy as np
import pyarrow as pa

from actors import blocks
from actors.operations import Draw
from ingest import arguments
from ingest.errors import ConfigError
from ingest.order.blends import Balanced, Mixture
from ingest.order.stream import Order
from ingest.sources.base import Load, Reader, Selection, Source, load_now
from ingest.sources.labels import renumbering
from ingest.sources.splits import summarise
from ingest.sources.storage.cache import key_of

_log = logging.getLogger("ingest")


def mix(sources: Sequence[Source], *, weights: Sequence[float]) -> Source:
    """One source whose shuffled epochs draw from each of these in proportion to its weight.

    Its ids are the parts' ids laid end to end. Classes are joined by name.
    """
    if not isinstance(sources, Sequence) or not sources:
        raise ConfigError(f"mix takes a list of sources, not {sources!r:.80}")
    if not hasattr(weights, "__len__") or len(weights) != len(sources):
        raise ConfigError(f"weights must be {len(sources)} numbers, not {weights!r:.80}")
    exact = [Fraction(str(arguments.number("a weight", weight, 0))) for weight in weights]
    if not any(exact):
        raise ConfigError("at least one weight must be above zero")
    for number, source in enumerate(sources):
        if not len(arguments.instance("each source", source, Source, "ingest.open")):
            raise ConfigError(f"source {number} of the mix has no samples")
    return _Mix(list(sources), [weight / sum(exact) for weight in exact])


def balance(source: Source) -> Source:
    """The same samples, drawn equally often from each class that has any."""
    arguments.instance("source", source, Source, "ingest.open")
    if source._chunk_bytes > source._setup.shuffle_memory:
        raise ConfigError(
            f"balance draws from all shards at once, and these can only be read whole: "
            f"{source._chunk_bytes:,} bytes. Open them with at least that shuffle_memory, "
            "or store them uncompressed as MDS, TFRecord or tar"
        )
    ids = source._class_ids() if len(source) else None
    if ids is None or not (ids >= 0).any():
        raise ConfigError("balance needs a source whose labels are classes")
    if classless := int((ids < 0).sum()):
        _log.warning("balance leaves out %d samples that are damaged or have no class", classless)
    members = np.argsort(ids, kind="stable")[classless:]
    sizes = np.unique(ids[members], return_counts=True)[1]
    return _Balance(source, Balanced(len(source), sizes, members))


class _Balance(Selection):
    def __init__(self, parent: Source, order: Balanced) -> None:
        super().__init__(parent, np.arange(len(parent)))
        self._order = order
        self._members = order.members

    def _identify(self) -> Iterable[bytes | memoryview]:
        return b"balance", self._parent._fingerprint.encode(), self._members.astype("<i8").data


class _Mix(Source):
    def __init__(self, parts: list[Source], shares: list[Fraction]) -> None:
        self._parts, self._shares = parts, shares
        self._starts = np.cumsum([0, *map(len, parts)])
        self._first_chunks = np.cumsum([0, *(len(part._chunks) for part in parts)])
        self._chunks = [chunk for part in parts for chunk in part._chunks]
        self._waits = any(part._waits for part in parts)
        memory = sum(part._setup.shuffle_memory for part in parts if part._chunks)
        self._setup = replace(parts[0]._setup, shuffle_memory=max(1, memory))
        self.ignored = dict(sum((Counter(part.ignored) for part in parts), Counter()))
        self._types, self._arrays = _common_types(parts), parts[0]._arrays
        self.classes = _joined_classes(parts)
        self._renumberings = [
            None
            if part.classes == self.classes
            else renumbering(part.classes or (), self.classes or ())
            for part in parts
        ]

    def __len__(self) -> int:
        return int(self._starts[-1])

    @cached_property
    def _order(self) -> Order:
        return Mixture(len(self), [part._order for part in self._parts], self._shares)

    def _split(self, ids: np.ndarray) -> Iterable[tuple[int, np.ndarray, np.ndarray]]:
        """Each part's number, its rows among these, and its own ids for them."""
        part_of = np.searchsorted(self._starts, ids, side="right") - 1
        for number in range(len(self._parts)):
            rows = np.flatnonzero(part_of == number)
            yield number, rows, ids[rows] - self._starts[number]

    def _name(self, i: int) -> str:
        number = int(np.searchsorted(self._starts, i, side="right")) - 1
        return self._parts[number]._name(i - int(self._starts[number]))

    def _chunk_of(self, ids: np.ndarray) -> np.ndarray:
        chunks = np.empty(len(ids), np.int64)
        for number, rows, own in self._split(ids):
            found = self._parts[number]._chunk_of(own)
            chunks[rows] = np.where(found < 0, -1, found + self._first_chunks[number])
        return chunks

    def _locate(self, ids: np.ndarray, load: Load = load_now) -> pa.Table:
        """Each part's ticket is a list column, which has an entry in that part's rows."""
        columns = {}
        for number, rows, own in self._split(ids):
            ticket = blocks.whole(self._parts[number]._locate(own, load).to_struct_array())
            offsets = np.searchsorted(rows, np.arange(len(ids) + 1))
            columns[f"__part{number}"] = pa.LargeListArray.from_arrays(offsets, ticket)
        return pa.table(columns)

    def _reader(self) -> Reader:
        readers = [part._reader() for part in self._parts]
        return _MixReader(readers, self._renumberings, self._types)

    def _reader_for(self, draw: Draw) -> Reader:
        readers = [part._reader_for(draw) for part in self._parts]
        return _MixReader(readers, self._renumberings, self._types)

    def _identify(self) -> Iterable[bytes | memoryview]:
        yield repr([str(share) for share in self._shares]).encode()
        yield from (part._fingerprint.encode() for part in self._parts)

    def _version(self) -> str:
        return key_of(*(part._version() for part in self._parts))

    def _listed_labels(self) -> np.ndarray | None:
        found = []
        for part, renumbered in zip(self._parts, self._renumberings, strict=True):
            if (labels := part._listed_labels()) is None:
                return None
            found.append(_renumber(labels, renumbered))
        return np.concatenate(found)


def _common_types(parts: list[Source]) -> pa.Schema:
    def fields(part: Source) -> set[str]:
        return {f"{f.name} ({f.type})" for f in part._schema if f.name != blocks.MAP_NAME}

    for number, part in enumerate(parts):
        if differing := fields(part) ^ fields(parts[0]):
            raise ConfigError(
                f"sources 0 and {number} of the mix differ in {summarise(differing)}. "
                "Open them with the same kind of label and the same columns="
            )
    shared = (field for field in parts[0]._schema if all(field in part._schema for part in parts))
    return pa.schema(shared)


def _joined_classes(parts: list[Source]) -> list[str] | None:
    named = [part.classes for part in parts if part.classes is not None]
    if named and len(named) < len(parts):
        raise ConfigError(
            "some sources of the mix have class names and others only ids; "
            "open those with classes=, so that the classes can be matched"
        )
    return [*dict.fromkeys(name for names in named for name in names)] if named else None


def _renumber(labels: np.ndarray, renumbered: np.ndarray | None) -> np.ndarray:
    if renumbered is None or labels.dtype.kind != "i":
        return labels
    return np.where(labels < 0, labels, renumbered[labels.clip(0)])


@dataclass(frozen=True)
class _MixReader:
    readers: Sequence[Reader]
    renumberings: Sequence[np.ndarray | None]
    types: pa.Schema

    def __call__(self, ticket: pa.Table) -> pa.Table:
        found, rows = [], []
        for number, (read, renumbered) in enumerate(
            zip(self.readers, self.renumberings, strict=True)
        ):
            column = blocks.whole(ticket[f"__part{number}"])
            rows.append(np.flatnonzero(column.value_lengths()))
            own = pa.Table.from_struct_array(column.flatten())
            if blocks.KEY in ticket.column_names:
                own = own.append_column(blocks.KEY, ticket[blocks.KEY].take(rows[-1]))
            block = read(own)
            block = block.select([*self.types.names, blocks.FAILURE, blocks.SECONDS])
            if "label" in self.types.names and block["label"].type == pa.int64():
                labels = _renumber(block["label"].to_numpy(), renumbered)
                block = block.set_column(self.types.get_field_index("label"), "label", [labels])
            found.append(block)
        block = pa.concat_tables(found).take(np.argsort(np.concatenate(rows)))
        for name in ticket.column_names:
            if not name.startswith("__part"):
                block = block.append_column(name, ticket[name])
        return block
