"""Writes chains of operations into an Arrow column, and reads them back as arrays.

An operation is written by its dataclass's annotations, so a new one needs no change here.
"""

import dataclasses
import json
import typing
from collections.abc import Iterator, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from actors import blocks

Batched = Any
"""Operations of one kind, under their fields' names.

A number is an array with an entry for each operation, a tuple of numbers has a row for each, and
an array becomes a list of arrays. Text and flags are the same for all, and stay as they are.
"""


class PlannedView(NamedTuple):
    """The operations that make one view of a sample."""

    name: str
    operations: Sequence[Any]
    largest: tuple[int, int]
    """The largest height and the largest width that the view has after any operation."""


@cache
def _fields(kind: Any) -> list[tuple[str, str]] | None:
    """Returns each field's name and form, or None if one cannot be written into a column."""
    if not dataclasses.is_dataclass(kind):
        return None
    hints, found = typing.get_type_hints(kind), []
    for field in dataclasses.fields(kind):
        hint = hints[field.name]
        origin = typing.get_origin(hint)
        items = {*typing.get_args(hint)} - {...}
        if hint in (bool, str) or origin is Literal:
            form = "setting"
        elif hint in (int, float):
            form = hint.__name__
        elif origin is tuple and items <= {int, float}:
            form = "floats" if float in items else "ints"
        elif np.ndarray in (hint, origin):
            form = "array"
        elif isinstance(hint, type) and _fields(hint) is not None:
            form = "nested"
        else:
            return None
        found.append((field.name, form))
    return found


def can_travel(operation: Any) -> bool:
    return _fields(operation.__class__) is not None


def _take_apart(operation: Any, numbers: list[float], arrays: list[np.ndarray]) -> tuple[Any, ...]:
    """Appends the operation's values to the lists, and returns its kind.

    The kind is all that operations must share to run as one batch.
    """
    kind: list[Any] = [type(operation).__name__]
    for name, form in _fields(operation.__class__) or ():
        value, detail = getattr(operation, name), None
        if form in ("int", "float"):
            numbers.append(value)
        elif form == "setting":
            detail = value.item() if isinstance(value, np.generic) else value
        elif form == "nested":
            detail = _take_apart(value, numbers, arrays)
        elif form == "array":
            numbers += value.shape
            arrays.append(value)
            detail = value.dtype.str, value.ndim
        else:
            numbers += value
            detail = len(value)
        kind.append((name, form, detail))
    return tuple(kind)


_as_text = cache(json.dumps)


def encode(samples: Sequence[Sequence[PlannedView]]) -> pa.Array:
    chains = [chain for sample in samples for chain in sample]
    data = blocks.BytesWriter(1)
    kinds, ends = [], [0]
    numbers: list[float] = []
    arrays: list[list[np.ndarray]] = []
    for chain in chains:
        for operation in chain.operations:
            arrays.append([])
            kinds.append(_as_text(_take_apart(operation, numbers, arrays[-1])))
            ends.append(len(numbers))
    data.reserve(sum(array.nbytes for some in arrays for array in some), for_all=True)
    for some in arrays:
        data.append(*(np.ravel(array).view(np.uint8).data for array in some))
    steps = {
        "kind": pa.array(kinds, pa.string()),
        "numbers": pa.ListArray.from_arrays(ends, np.array(numbers, np.float64)),
        "arrays": data.finish(),
    }
    views = {
        "name": pa.array([chain.name for chain in chains], pa.string()),
        "rows": pa.array([chain.largest[0] for chain in chains], pa.int64()),
        "columns": pa.array([chain.largest[1] for chain in chains], pa.int64()),
        "steps": _lists([len(chain.operations) for chain in chains], steps),
    }
    return _lists([*map(len, samples)], views)


def _lists(lengths: list[int], fields: dict[str, pa.Array]) -> pa.Array:
    items = pa.StructArray.from_arrays([*fields.values()], [*fields])
    return pa.ListArray.from_arrays(np.cumsum([0, *lengths], dtype=np.int32), items)


class PlannedViews:
    """Reads a column of chains into NumPy arrays, without a loop over the samples."""

    def __init__(self, column: pa.Array) -> None:
        views, firsts = column.flatten(), _offsets(column)
        self.counts = np.diff(firsts)
        self.rows = np.repeat(np.arange(len(column)), self.counts)
        self.names, self.name_ids = _dictionary(views.field("name"))
        self.largest = np.column_stack([views.field("rows"), views.field("columns")])
        bounds = _offsets(views.field("steps"))
        steps = views.field("steps").flatten()
        self.starts, self.ends = bounds[:-1], bounds[1:]
        texts, self.kind_ids = _dictionary(steps.field("kind"))
        self._kinds = [json.loads(text) for text in texts]
        self._first_numbers = _offsets(steps.field("numbers"))
        self._numbers = steps.field("numbers").flatten().to_numpy()
        self._arrays = blocks.BytesReader(steps.field("arrays"))

    def name_of(self, step: int) -> str:
        return str(self._kinds[self.kind_ids[step]][0])

    def batched(self, steps: np.ndarray) -> Batched:
        """Returns the fields of these steps as arrays. The steps must be of one kind."""
        first, after = self._first_numbers[steps[0] : steps[0] + 2]
        numbers = self._numbers[self._first_numbers[steps] + np.arange(after - first)[:, None]]
        kind = self._kinds[self.kind_ids[steps[0]]]
        used = np.zeros(len(steps), np.int64)
        return self._put_together(kind, iter(numbers), steps, used)

    def _put_together(
        self, kind: list[Any], numbers: Iterator[np.ndarray], steps: np.ndarray, used: np.ndarray
    ) -> Batched:
        def table(width: int, dtype: type) -> np.ndarray:
            columns = [next(numbers) for _ in range(width)]
            return np.array(columns, dtype).reshape(width, len(steps)).T

        fields: dict[str, Any] = {}
        for name, form, detail in kind[1:]:
            dtype = np.int64 if form.startswith("int") else np.float64
            if form in ("int", "float"):
                fields[name] = next(numbers).astype(dtype)
            elif form == "setting":
                fields[name] = detail
            elif form == "nested":
                fields[name] = self._put_together(detail, numbers, steps, used)
            elif form == "array":
                shapes = table(detail[1], np.int64)
                fields[name] = [
                    np.ndarray(shape, detail[0], self._arrays.span(step, step + 1), at)
                    for step, at, shape in zip(steps, used, shapes.tolist(), strict=True)
                ]
                used += shapes.prod(1) * np.dtype(detail[0]).itemsize
            else:
                fields[name] = table(detail, dtype)
        return SimpleNamespace(**fields)


def one_of(batched: Batched, at: int, kind: type) -> Any:
    """Rebuilds the operation in place `at` of a batch, as it was drawn."""
    values, hints = {}, typing.get_type_hints(kind)
    for name, form in _fields(kind) or ():
        value = getattr(batched, name)
        if form == "nested":
            value = one_of(value, at, hints[name])
        elif form in ("ints", "floats"):
            value = tuple(value[at].tolist())
        elif form != "setting":
            value = value[at] if form == "array" else value[at].item()
        values[name] = value
    return kind(**values)


def _offsets(lists: pa.Array) -> np.ndarray:
    offsets = lists.offsets.to_numpy().astype(np.int64)
    return np.asarray(offsets - offsets[0])


def _dictionary(texts: pa.Array) -> tuple[list[str], np.ndarray]:
    encoded = texts.dictionary_encode()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
