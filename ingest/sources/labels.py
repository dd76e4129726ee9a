"""Turns the label columns of a listing into class ids or numbers."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ingest.errors import ConfigError, SourceError
from ingest.sources.splits import summarise

# Only the plain way of writing a number is one: "007" and "1e3" are names.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_DECIMAL = re.compile(r"[-+]?([0-9]*\.[0-9]+([eE][-+]?[0-9]+)?|[0-9]+[eE][-+][0-9]+)")

NameRow = Callable[[int], str]


@dataclass(frozen=True)
class Labels:
    values: np.ndarray | None = None
    """Class ids, float32 numbers, or float32 rows of them."""
    classes: list[str] | None = None

    def column(self, ids: np.ndarray) -> dict[str, pa.Array]:
        if self.values is None:
            return {}
        chosen = self.values[ids]
        if chosen.ndim == 2:
            return {"label": pa.FixedSizeListArray.from_arrays(chosen.ravel(), chosen.shape[1])}
        return {"label": pa.array(chosen.astype(np.int64) if chosen.dtype.kind == "i" else chosen)}

    def identify(self) -> Iterator[memoryview]:
        if self.values is not None:
            yield self.values.astype("<i4" if self.values.dtype.kind == "i" else "<f4").ravel().data


def make_labels(
    columns: Mapping[str, pa.Array],
    classes: list[str] | None,
    name_row: NameRow,
    *,
    stored_classes: list[str] | None = None,
) -> Labels:
    """`stored_classes` names the ids in the data; `classes` is the order that the user wants."""
    if all(column.null_count == len(column) for column in columns.values()):
        return Labels(None, classes or stored_classes)
    for name, column in columns.items():
        if column.null_count:
            row = pc.index(column.is_null(), True).as_py()
            raise SourceError(
                f"{name_row(row)} has no value for {name!r}, though other samples do. "
                "Mend it, or open the data without labels with label=False"
            )
    name, column = next(iter(columns.items()))
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    kind = column.type
    if len(columns) == 1 and (pa.types.is_string(kind) or pa.types.is_large_string(kind)):
        return _named(column, classes, name_row)
    if len(columns) == 1 and (pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
        return _numbered(column.cast(pa.int64()).to_numpy(), classes, stored_classes, name_row)
    numbers = [_numbers(name, column, name_row) for name, column in columns.items()]
    return Labels(numbers[0] if len(numbers) == 1 else np.column_stack(numbers), classes)


def renumbering(stored: Sequence[str], wanted: Sequence[str]) -> np.ndarray:
    label_of = {name: label for label, name in enumerate(wanted)}
    if unknown := [name for name in stored if name not in label_of]:
        raise ConfigError(f"the data has classes that classes= does not name: {summarise(unknown)}")
    return np.array([label_of[name] for name in stored], np.int64)


def typed(
    name: str, texts: Sequence[str | None], classes: list[str] | None, name_row: NameRow
) -> pa.Array:
    """A label column of a text file: integers or numbers if it holds nothing else, else names."""
    distinct = {text for text in texts if text}
    others = {text for text in distinct if not _INTEGER.fullmatch(text)}
    decimals = {text for text in others if _DECIMAL.fullmatch(text)}
    column = pa.array((text or None for text in texts), pa.large_string())
    if (classes is not None and distinct <= set(classes)) or (others and not decimals):
        return column
    if others == decimals:
        return pa.array([(float if decimals else int)(text) if text else None for text in texts])
    row = next(row for row, text in enumerate(texts) if text in others - decimals)
    raise SourceError(
        f"{name_row(row)}: {name!r} is {texts[row]!r} here, but a number like {min(decimals)} "
        "elsewhere. Mend it, or if these are names, list them in classes="
    )


def sorted_names(names: Iterable[str]) -> list[str]:
    return sorted(set(names), key=str.encode)


def _named(column: pa.Array, classes: list[str] | None, name_row: NameRow) -> Labels:
    classes = classes or sorted_names(column.unique().to_pylist())
    ids = pc.index_in(column, pa.array(classes, column.type))
    if ids.null_count:
        row = pc.index(ids.is_null(), True).as_py()
        raise ConfigError(f"{name_row(row)} has the class {column[row].as_py()!r}, not in classes=")
    return Labels(ids.to_numpy(), classes)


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
                    f"first sample has {lengths[0]}; a label of several numbers needs one length"
                )
            shape, column = (len(column), int(lengths[0])), column.flatten()
        return np.asarray(column.cast(pa.float32(), safe=False), np.float32).reshape(shape)
    except (pa.ArrowException, ValueError) as error:
        raise SourceError(
            f"{name_row(0)}: the label {name!r} must hold one class or numbers: {error}"
        ) from None
