"""Learns what a Hugging Face dataset's transform does, by calling it with stand-ins.

The stand-ins allow only moving values about, so a function that does more fails on them.
"""

import builtins
import pickle
from collections.abc import Callable, Collection
from functools import partial
from types import CellType, FunctionType
from typing import Any, NamedTuple, NoReturn

from actors.user_code.generators import names_used_by

_BUILTINS = {n: getattr(builtins, n) for n in ("dict", "enumerate", "list", "map", "tuple", "zip")}
_ROWS = 2


class Obstacle(Exception):
    """What keeps a dataset from the fast path."""


class Trace(NamedTuple):
    column: str
    """The name of the column of images."""
    is_converted: bool
    transform: Any
    fields: dict[str, str | None]
    """For each key of an item, the column that it passes on, or None for the new image."""


class StandIn:
    """Stands in for one cell, or for what a transform made of it."""

    def __init__(self, column: str, row: int, is_rgb: bool = False, made_by: Any = None) -> None:
        self.column, self.row, self.is_rgb, self.made_by = column, row, is_rgb, made_by

    def convert(self, mode: str) -> "StandIn":
        if mode != "RGB" or self.made_by is not None:
            self._refuse()
        return StandIn(self.column, self.row, is_rgb=True)

    def _refuse(self, *arguments: object) -> NoReturn:
        raise TypeError(f"it looks at the values of {self.column!r}")

    __bool__ = __eq__ = __hash__ = __repr__ = __format__ = __reduce_ex__ = _refuse


def trace(function: Any, columns: Collection[str]) -> Trace:
    name = getattr(function, "__name__", type(function).__name__)
    try:
        batch = {column: [StandIn(column, row) for row in range(_ROWS)] for column in columns}
        cells = {key: [*values] for key, values in _confined(function)(batch).items()}
        for values in cells.values():
            if [value.row for value in values] != [*range(_ROWS)]:
                raise TypeError("it moves rows")
    except Exception as error:
        raise Obstacle(
            f"{name} does more than apply one transform to each image: {error}"
        ) from None
    made = [values[0] for values in cells.values() if values[0].made_by is not None]
    if len(made) != 1:
        raise Obstacle(f"{name} makes {len(made)} images of a row, not one")
    fields = {k: None if v[0].made_by is not None else v[0].column for k, v in cells.items()}
    return Trace(made[0].column, made[0].is_rgb, made[0].made_by, fields)


def ignores(collate: Callable[[Any], Any], item: dict[str, Any]) -> bool:
    """Whether `collate` neither looks at the stand-ins in this item, nor hands them on."""
    try:
        pickle.dumps(collate([item, dict(item)]))
    except Exception:
        return False
    return True


def _confined(function: Any) -> Callable[..., Any]:
    """Returns a copy of the function in which all that it can reach is replaced by recorders."""
    if isinstance(function, partial):
        keywords = {name: _replaced(value) for name, value in function.keywords.items()}
        return partial(_confined(function.func), *map(_replaced, function.args), **keywords)
    if not isinstance(function, FunctionType):
        raise TypeError("it is no plain function")
    used = {*names_used_by(function.__code__)} & function.__globals__.keys()
    names = {name: _replaced(function.__globals__[name]) for name in used}
    confined = FunctionType(
        function.__code__,
        {**names, "__builtins__": _BUILTINS},
        argdefs=tuple(map(_replaced, function.__defaults__ or ())),
        closure=tuple(CellType(_replaced(c.cell_contents)) for c in function.__closure__ or ()),
    )
    confined.__kwdefaults__ = {n: _replaced(v) for n, v in (function.__kwdefaults__ or {}).items()}
    return confined


def _replaced(value: Any) -> Any:
    return value if isinstance(value, str | int | None) else _Recorder(value)


class _Recorder:
    def __init__(self, value: Any) -> None:
        self._value = value

    def __call__(self, image: StandIn) -> StandIn:
        if image.made_by is not None:
            raise TypeError("it applies several, one after the other")
        return StandIn(image.column, image.row, image.is_rgb, self._value)

    def __getattr__(self, name: str) -> NoReturn:
        owner = getattr(self._value, "__name__", type(self._value).__name__)
        raise TypeError(f"it uses {owner}.{name}")

    def __bool__(self) -> bool:
        return bool(self._value)
