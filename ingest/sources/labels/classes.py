"""Turns the label columns of a listing into class ids or numbers."""

import logging
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ingest.errors import ConfigError, SourceError
from ingest.sources.split_names import match_split, summarise

_MOST_TAG_CELLS = 1 << 29
_CELLS_AT_ONCE = 1 << 20
_UNSEEN = "[\u200b\u2060\ufeff]"
_log = logging.getLogger("ingest")

NameRow = Callable[[int], str]


@dataclass(frozen=True)
class Labels:
    values: np.ndarray | None = None
    """Class ids, float32 numbers, or rows of them; for tags, rows of booleans."""
    classes: list[str] | None = None
    are_gathered: bool = False
    """Whether the classes are just the names that occur, so that other splits may have more."""

    def column(self, ids: np.ndarray) -> dict[str, pa.Array]:
        if self.values is None:
            return {}
        chosen = self.values[ids]
        if chosen.ndim == 2:
            numbers = chosen.astype(np.float32, copy=False).ravel()
            return {"label": pa.FixedSizeListArray.from_arrays(numbers, chosen.shape[1])}
        return {"label": pa.array(chosen.astype(np.int64) if chosen.dtype.kind == "i" else chosen)}

    def identify(self) -> Iterator[memoryview]:
        if self.values is not None:
            flat = self.values.ravel()
            kind = "<i4" if self.values.dtype.kind == "i" else "<f4"
            for start in range(0, len(flat), _CELLS_AT_ONCE):
                yield flat[start : start + _CELLS_AT_ONCE].astype(kind).data


def make_labels(
    columns: Mapping[str, pa.Array],
    classes: list[str] | None,
    name_row: NameRow,
    *,
    stored_classes: list[str] | None = None,
    tags: str | None = None,
) -> Labels:
    """Turns columns into labels.

    `stored_classes` names the ids in the data, and `classes` is the order that the user wants.
    """
    if all(column.null_count == len(column) for column in columns.values()):
        return Labels(None, classes or stored_classes)
    name, column = next(iter(columns.items()))
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if len(columns) == 1 and (
        tags or _lists_names(column) or (stored_classes and pa.types.is_list(column.type))
    ):
        return _tagged(*_tags_of(column, tags), classes, stored_classes, name_row)
    for name, values in columns.items():
        if values.null_count:
            row = pc.index(values.is_null(), True).as_py()
            raise SourceError(
                f"{name_row(row)} has no value for {name!r}, though other samples do. "
                "Mend it, or open the data without labels with label=False"
            )
    kind = column.type
    if len(columns) == 1 and _is_text(kind):
        return _named(column, classes, name_row)
    if len(columns) == 1 and (pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
        return _numbered(column.cast(pa.int64()).to_numpy(), classes, stored_classes, name_row)
    numbers = [_numbers(name, column, name_row) for name, column in columns.items()]
    rows = numbers[0] if len(numbers) == 1 else np.column_stack(numbers)
    if classes and stored_classes and rows.shape[1:] == (len(stored_classes),):  # a pack's tags
        rows, packed = np.zeros((len(rows), len(classes)), np.float32), rows
        rows[:, renumbering(stored_classes, classes)] = packed
    return Labels(rows, classes or stored_classes)


def distinct(column: pa.Array) -> tuple[list[Any], np.ndarray]:
    """Returns a column's distinct values, and which of them each row has."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    encoded = column.dictionary_encode("encode")
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def renumbering(stored: Sequence[str], wanted: Sequence[str]) -> np.ndarray:
    ids = ids_among(stored, wanted)
    if unknown := [name for name, label in zip(stored, ids, strict=True) if label < 0]:
        raise ConfigError(f"the data has classes that classes= does not name: {summarise(unknown)}")
    return ids


def ids_among(names: Iterable[str], classes: Sequence[str]) -> np.ndarray:
    """Returns each name's id, or -1 if it is no class."""
    known = _ids_of(classes)
    return np.array([known.get(n, known.get(plain_name(n), -1)) for n in names], np.int64)


def sorted_names(
    names: Iterable[str], numerically: bool = False, *, as_written: bool = False
) -> list[str]:
    """Sorts in byte order. Spellings that look the same are one name.

    That is the `plain_name`, unless it must stay `as_written`, like a folder's.
    """
    spellings = sorted({*names}, key=lambda name: (name == plain_name(name), name))
    found = {plain_name(name): name for name in spellings}.values()
    if numerically and all(name.isdecimal() for name in found):
        return sorted(found, key=lambda name: (len(name.lstrip("0")), name.lstrip("0"), name))
    spaced = found if as_written else (name.replace("\xa0", " ") for name in found)
    ordered = sorted(spaced, key=lambda name: name.encode(errors="surrogateescape"))
    return ordered if as_written else [*map(plain_name, ordered)]


def plain_name(name: str) -> str:
    """Joins accents to their letters, and makes all spaces plain ones."""
    if name.isascii():
        return name
    return re.sub(r"\s", " ", unicodedata.normalize("NFC", re.sub(_UNSEEN, "", name))).strip()


def shared_names(
    where: str,
    by_split: Mapping[str, Collection[str]],
    numerically: bool = False,
    *,
    as_written: bool = False,
) -> list[str]:
    """Returns one class map for all splits, so that a class missing from one shifts no label."""
    names = sorted_names(
        (name for own in by_split.values() for name in own), numerically, as_written=as_written
    )
    trained = {plain_name(n) for split in match_split("train", by_split) for n in by_split[split]}
    if trained and (unseen := {name for name in names if plain_name(name) not in trained}):
        _check_spellings(where, names, unseen)
        _log.warning("%s: training lacks classes of other splits: %s", where, summarise(unseen))
    return names


def joined_lists(where: str, lists: Sequence[list[str]]) -> list[str]:
    """Returns one class map for splits that each list their own. The first list keeps its ids."""
    first = lists[0]
    names = [*dict.fromkeys(name for own in lists[1:] for name in own)]
    more = [name for name, label in zip(names, ids_among(names, first), strict=True) if label < 0]
    if more:
        _check_spellings(where, [*first, *more], more)
    return [*first, *more]


def names_in(column: pa.Array, tags: str | None) -> set[str] | None:
    """Returns the classes that a label column names; None if it holds numbers."""
    if tags or _lists_names(column):
        return {str(tag) for row in _tags_of(column, tags)[0] for tag in row}
    return {*column.unique().drop_null().to_pylist()} if _is_text(column.type) else None


def _is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def _lists_names(column: pa.Array) -> bool:
    return hasattr(column.type, "value_field") and _is_text(column.type.value_type)


def _ids_of(classes: Sequence[str]) -> dict[str, int]:
    """Maps names to ids. Where two classes share a name, the first has it."""
    listed = [*enumerate(classes)][::-1]
    return {plain_name(name): label for label, name in listed} | {n: label for label, n in listed}


def _named(column: pa.Array, classes: list[str] | None, name_row: NameRow) -> Labels:
    found, rows = distinct(column)
    names = classes or sorted_names(found)
    ids = ids_among(found, names).astype(np.int32)[rows]
    for row in np.flatnonzero(ids < 0)[:1].tolist():
        raise ConfigError(f"{name_row(row)} has the class {column[row].as_py()!r}, not in classes=")
    if classes is None:
        check_gathered(name_row(0), names)
    return Labels(ids, names, classes is None)


def check_gathered(where: str, names: Sequence[str]) -> None:
    """Refuses class names that the user has not confirmed, if they seem misspelt or to be tags."""
    _check_spellings(where, names)
    for separator in "|;, ":
        parts = {name: {*map(str.strip, name.split(separator))} - {""} for name in names}
        several = [name for name in names if len(parts[name]) > 1]
        recurring = [name for name in several if parts[name] <= parts.keys()]
        # "red car", "red bus" and "blue car" have few words too, but always two of them.
        is_uneven = separator != " " or len({*map(len, parts.values())}) > 1
        if recurring or (several and is_uneven and len(set().union(*parts.values())) < len(names)):
            raise SourceError(
                f"{where}: {(recurring or several)[0]!r} could be one class or several. For "
                f"several, pass tags={separator!r}; for one, list all names in classes="
            )


def _check_spellings(where: str, names: Iterable[str], suspects: Collection[str] = ()) -> None:
    """Refuses names that differ only in spelling.

    With `suspects`, a pair must include one of them.
    """
    by_look: dict[str, str] = {}
    for name in names:
        look = re.sub(r"[\s\0]+", " ", unicodedata.normalize("NFKC", name)).casefold().strip(". ")
        twin = by_look.setdefault(look, name)
        if (
            twin != name
            and len(look) > 1
            and (not suspects or name in suspects or twin in suspects)
        ):
            raise SourceError(
                f"{where}: {twin!r} and {name!r} differ only in case or spacing. Mend one, or if "
                "they are two classes, list all names in classes="
            )


def _tags_of(column: pa.Array, separator: str | None) -> tuple[list[list[Any]], np.ndarray]:
    """Returns the distinct lists of tags, and which of them each row has."""

    def tags(cell: Any) -> list[Any]:
        if isinstance(cell, str):
            return [*filter(None, map(str.strip, cell.split(separator)))]
        return cell if isinstance(cell, list) else [] if cell is None else [cell]

    is_nested = pa.types.is_nested(column.type)
    cells, rows = (column.to_pylist(), np.arange(len(column))) if is_nested else distinct(column)
    return [*map(tags, cells)], rows


def _tagged(
    cells: list[list[Any]],
    rows: np.ndarray,
    classes: list[str] | None,
    stored: list[str] | None,
    name_row: NameRow,
) -> Labels:
    """Returns a 1 for each of a row's tags, which are names, or else indices into the classes."""
    names = classes or stored or sorted_names((str(t) for cell in cells for t in cell), True)
    if len(rows) * len(names) > _MOST_TAG_CELLS:
        raise SourceError(
            f"{name_row(0)} on: {len(rows):,} samples times {len(names):,} tags are over the "
            f"limit of {_MOST_TAG_CELLS:,}"
        )
    known = _ids_of(names)
    if stored or not any(str(tag) in known for cell in cells for tag in cell):
        ids = renumbering(stored, classes) if stored and classes else range(len(names))
        known = {str(number): int(label) for number, label in enumerate(ids)}
    values = np.zeros((len(cells), len(names)), bool)
    for at, tags in enumerate(cells):
        for tag in map(str, tags):
            if (label := known.get(tag, known.get(plain_name(tag)))) is None:
                row = int((rows == at).argmax())
                raise ConfigError(f"{name_row(row)} has the class {tag!r}, not in classes=")
            values[at, label] = True
    values = values if len(cells) == len(rows) else values[rows]
    return Labels(values, names, not (classes or stored))


def _numbered(
    ids: np.ndarray, classes: list[str] | None, stored: list[str] | None, name_row: NameRow
) -> Labels:
    if (names := stored or classes) and (beyond := np.flatnonzero(ids >= len(names))).size:
        raise SourceError(
            f"{name_row(int(beyond[0]))} has the class id {ids[beyond[0]]}, "
            f"but there are only {len(names)} classes"
        )
    if stored and classes:
        ids = np.where(ids < 0, ids, renumbering(stored, classes)[ids.clip(0)])
    return Labels(ids, classes or stored)


def _numbers(name: str, column: pa.Array, name_row: NameRow) -> np.ndarray:
    shape: tuple[int, ...] = (len(column),)
    try:
        if pa.types.is_nested(column.type):
            lengths = pc.list_value_length(column).to_numpy()
            if (odd := np.flatnonzero(lengths != lengths[0])).size:
                raise SourceError(
                    f"{name_row(int(odd[0]))} has {lengths[odd[0]]} values in {name!r}, and the "
                    f"first sample has {lengths[0]}; a label of several numbers needs one length. "
                    "If they are several classes, pass tags=' '"
                )
            shape = len(column), int(lengths[0])
            column = column.flatten()
        return np.asarray(column.cast(pa.float32(), safe=False), np.float32).reshape(shape)
    except (pa.ArrowException, ValueError) as error:
        raise SourceError(
            f"{name_row(0)}: the label {name!r} must hold one class or numbers: {error}"
        ) from None
