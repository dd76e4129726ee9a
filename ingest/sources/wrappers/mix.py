"""Several catalogs as one, whose shuffled epochs draw from them by weight."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from itertools import count

import numpy as np
import pyarrow as pa

from actors import blocks
from actors.blocks import choices
from actors.kinds.objects import BOX_LABELS, KEYPOINTS
from actors.kinds.schema import Schema
from actors.kinds.video import CLIP
from actors.operations import Draw
from ingest.errors import ConfigError
from ingest.order.blends import Mixture
from ingest.order.stream import Order
from ingest.sources.catalog import Catalog, Load, Reader, load_now
from ingest.sources.labels.columns import CAPTION
from ingest.sources.split_names import summarise
from ingest.sources.wrappers.palette import Recoding
from ingest.storage.cache import key_of


class Mix(Catalog):
    def __init__(self, parts: list[Catalog], shares: list[Fraction]) -> None:
        self.parts, self._shares = parts, shares
        self._starts = np.cumsum([0, *map(len, parts)])
        self._first_chunks = np.cumsum([0, *(len(part.chunks) for part in parts)])
        self.chunks = [chunk for part in parts for chunk in part.chunks]
        self.waits = any(part.waits for part in parts)
        memory = sum(part.setup.shuffle_memory for part in parts if part.chunks)
        self.setup = replace(
            parts[0].setup,
            shuffle_memory=max(1, memory),
            spills=any(part.setup.spills for part in parts if part.chunks),
        )
        self.ignored = dict(sum((Counter(part.ignored) for part in parts), Counter()))
        self._types = _common_types(parts)
        self.schema = Schema({n: k for n, k in parts[0].schema.items() if n in self._types.names})
        self.classes, self._renumberings = _joined_classes(parts)
        self._recodings: list[Recoding | None] = [None] * len(parts)
        if len({part.schema.get(KEYPOINTS) for part in parts}) > 1:
            raise ConfigError(
                "the sources of the mix pair their left and right keypoints differently"
            )
        if self.schema.has_label_maps:
            self._recodings = [
                None
                if new is None
                else Recoding(None, None, (*new.tolist(),), len(self.classes or ()))
                for new in self._renumberings
            ]
        elif "label" in self.schema and self._types.field("label").type != pa.int64():
            _require_same_numbers(self._renumberings, self.classes)

    def __len__(self) -> int:
        return int(self._starts[-1])

    @cached_property
    def order(self) -> Order:
        return Mixture(len(self), [part.order for part in self.parts], self._shares)

    def _split(self, ids: np.ndarray) -> Iterable[tuple[int, np.ndarray, np.ndarray]]:
        """Returns each part's number, its rows among these, and its own ids for them."""
        part_of = np.searchsorted(self._starts, ids, side="right") - 1
        for number in range(len(self.parts)):
            rows = np.flatnonzero(part_of == number)
            yield number, rows, ids[rows] - self._starts[number]

    def name(self, i: int) -> str:
        number = int(np.searchsorted(self._starts, i, side="right")) - 1
        return self.parts[number].name(i - int(self._starts[number]))

    def chunk_of(self, ids: np.ndarray) -> np.ndarray:
        chunks = np.empty(len(ids), np.int64)
        for number, rows, own in self._split(ids):
            found = self.parts[number].chunk_of(own)
            chunks[rows] = np.where(found < 0, -1, found + self._first_chunks[number])
        return chunks

    def locate(self, ids: np.ndarray, load: Load = load_now) -> pa.Table:
        """Puts each part's ticket into a list column, which has an entry in that part's rows."""
        columns = {}
        for number, rows, own in self._split(ids):
            ticket = blocks.whole(self.parts[number].locate(own, load).to_struct_array())
            offsets = np.searchsorted(rows, np.arange(len(ids) + 1))
            columns[f"__part{number}"] = pa.LargeListArray.from_arrays(offsets, ticket)
        return pa.table(columns)

    def reader(self) -> Reader:
        readers = [part.reader() for part in self.parts]
        return _MixReader(readers, self._renumberings, self._recodings, self._types)

    def reader_for(self, draw: Draw) -> Reader:
        readers = [part.reader_for(draw) for part in self.parts]
        return _MixReader(readers, self._renumberings, self._recodings, self._types)

    def identify(self) -> Iterable[bytes | memoryview]:
        yield repr([str(share) for share in self._shares]).encode()
        yield from (part.fingerprint.encode() for part in self.parts)

    def version(self) -> str:
        return key_of(*(part.version() for part in self.parts))

    def listed_labels(self) -> np.ndarray | None:
        found = []
        for part, renumbered in zip(self.parts, self._renumberings, strict=True):
            if (labels := part.listed_labels()) is None:
                return None
            found.append(_renumber(labels, renumbered))
        return np.concatenate(found)


def _common_types(parts: list[Catalog]) -> pa.Schema:
    found = [
        part.read([]).drop_columns(["index", blocks.FAILURE, blocks.SECONDS]) for part in parts
    ]
    captioned = [CAPTION in part.schema for part in parts]
    if any(captioned) and not all(captioned):
        raise ConfigError(
            f"source {captioned.index(False)} of the mix has no captions, unlike others. To mix "
            "them without, open those with caption=False"
        )
    if all(captioned) and any(block[CAPTION].type == choices.CHOICES for block in found):
        found = [*map(_with_choices, found)]
    fields = [
        {f"{name} ({block[name].type})" for name in part.schema if name in block.column_names}
        for part, block in zip(parts, found, strict=True)
    ]
    for number, own in enumerate(fields):
        if differing := own ^ fields[0]:
            raise ConfigError(
                f"sources 0 and {number} of the mix differ in {summarise(differing)}. "
                "Open them with the same kind of label and the same columns="
            )
    return pa.schema(f for f in found[0].schema if all(f in block.schema for block in found))


def _with_choices(block: pa.Table) -> pa.Table:
    """Makes each single caption a choice of one, as other parts have several."""
    if block[CAPTION].type != pa.large_string():
        return block
    column = choices.column_of(blocks.whole(block[CAPTION]))
    return block.set_column(block.column_names.index(CAPTION), CAPTION, column)


def _joined_classes(parts: list[Catalog]) -> tuple[list[str] | None, list[np.ndarray | None]]:
    """Joins classes by name, and gives each part's new ids. ADE20K has two classes of one name."""
    named = [part.classes for part in parts if part.classes is not None]
    if named and len(named) < len(parts):
        raise ConfigError(
            "some sources of the mix have class names and others only ids; "
            "open those with classes=, so that the classes can be matched"
        )
    ids: dict[tuple[str, int], int] = {}

    def joined(names: list[str]) -> np.ndarray:
        seen = defaultdict[str, Iterator[int]](count)
        keys = ((name, next(seen[name])) for name in names)
        return np.array([ids.setdefault(key, len(ids)) for key in keys], np.int64)

    new_ids = [joined(part.classes or []) for part in parts]
    classes = [name for name, _ in ids] if named else None
    return classes, [
        None if p.classes == classes else n for p, n in zip(parts, new_ids, strict=True)
    ]


def _require_same_numbers(new_ids: list[np.ndarray | None], classes: list[str] | None) -> None:
    """Refuses parts whose classes differ, for volumes and tags, whose labels are not renumbered."""
    for number, ids in enumerate(new_ids):
        if ids is not None and (moved := ids[ids != np.arange(len(ids))]).size:
            raise ConfigError(
                f"sources 0 and {number} of the mix number their classes differently, such as "
                f"{(classes or [])[moved[0]]!r}. Open tags with the same classes=, and prepare "
                "volumes with the same labels"
            )


def _renumber(labels: np.ndarray, renumbered: np.ndarray | None) -> np.ndarray:
    if renumbered is None or labels.dtype.kind != "i":
        return labels
    return np.where(labels < 0, labels, renumbered[labels.clip(0)])


def _with_box_labels(block: pa.Table, renumbered: np.ndarray) -> pa.Table:
    reader = blocks.ArrayReader(blocks.whole(block[BOX_LABELS]))
    rows = (reader[row] for row in range(len(block)))
    labels = [None if row is None else _renumber(row.astype(np.int64), renumbered) for row in rows]
    column = blocks.column_of(labels, blocks.ARRAYS)
    return block.set_column(block.column_names.index(BOX_LABELS), BOX_LABELS, column)


@dataclass(frozen=True)
class _MixReader:
    readers: Sequence[Reader]
    renumberings: Sequence[np.ndarray | None]
    recodings: Sequence[Recoding | None]
    types: pa.Schema

    def __call__(self, ticket: pa.Table) -> pa.Table:
        found, rows = [], []
        for number, (read, renumbered) in enumerate(
            zip(self.readers, self.renumberings, strict=True)
        ):
            column = blocks.whole(ticket[f"__part{number}"])
            rows.append(np.flatnonzero(column.value_lengths()))
            own = pa.Table.from_struct_array(column.flatten())
            for name in {blocks.KEY, CLIP} & {*ticket.column_names}:  # what draws depend on
                own = own.append_column(name, ticket[name].take(rows[-1]))
            block = recode(read(own)) if (recode := self.recodings[number]) else read(own)
            block = block.select([*self.types.names, blocks.FAILURE, blocks.SECONDS])
            if pa.field(CAPTION, choices.CHOICES) in self.types:
                block = _with_choices(block)
            if "label" in self.types.names and block["label"].type == pa.int64():
                labels = _renumber(block["label"].to_numpy(), renumbered)
                block = block.set_column(self.types.get_field_index("label"), "label", [labels])
            if renumbered is not None and BOX_LABELS in self.types.names:
                block = _with_box_labels(block, renumbered)
            found.append(block)
        block = pa.concat_tables(found).take(np.argsort(np.concatenate(rows)))
        for name in ticket.column_names:
            if not name.startswith("__part"):
                block = block.append_column(name, ticket[name])
        return block
