"""Finds the random generators that a user's function or object keeps for itself.

Each worker gets a copy of them, in the state that they had when the loader started.
"""

import random
import sys
from collections import deque
from collections.abc import Iterator
from functools import partial
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from actors.user_code.modules import is_installed

_MOST_OBJECTS, _LONGEST = 5000, 100
"""The search's limits. A dataset may hold millions of objects, but not in short containers."""


def generators_in(user_code: object, without: object = None) -> list[Any]:
    """Returns the random generators that `reachable` finds in the user's code."""
    kinds = (random.Random, np.random.RandomState, np.random.Generator)
    kinds += (getattr(sys.modules.get("torch"), "Generator", random.Random),)  # type: ignore[assignment]
    found = (value for value in reachable(user_code, without) if isinstance(value, kinds))
    return [value for value in found if not isinstance(value, random.SystemRandom)]


def reachable(user_code: object, without: object = None) -> Iterator[Any]:
    """Yields what a value can reach through attributes, closures and globals, nearest first.

    It does not look into `without`.
    """
    seen = {id(user_code): user_code, id(without): without}
    # Each value waits with the number of its like. Those among many are mostly data, and come last.
    waiting = deque([(user_code, 1)])
    crowded = deque[tuple[Any, int]]()
    for _ in range(_MOST_OBJECTS):
        if not (waiting or crowded):
            return
        value, crowd = (waiting or crowded).popleft()
        yield value
        crowd *= len(value) if isinstance(value, list | tuple | dict) else 1
        for part in _parts(value):
            if id(part) not in seen and not isinstance(part, str | bytes | int | float | None):
                seen[id(part)] = part
                (waiting if crowd <= _LONGEST else crowded).append((part, crowd))


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | dict):
        if len(value) <= _LONGEST:
            yield from value.values() if isinstance(value, dict) else value
    elif isinstance(value, FunctionType):
        if not is_installed(value.__code__.co_filename):
            yield from map(value.__globals__.get, names_used_by(value.__code__))
        yield from (value.__defaults__, value.__kwdefaults__)
        yield from (cell.cell_contents for cell in value.__closure__ or () if _is_filled(cell))
    elif isinstance(value, MethodType | BuiltinMethodType):
        yield from (value.__self__, getattr(value, "__func__", None))
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, type):
        file = getattr(sys.modules.get(value.__module__), "__file__", None) or ""
        if value.__module__ != "builtins" and not is_installed(file):
            # Sorted, since a class that travels by value comes back in another order.
            yield from (part for _, part in sorted(vars(value).items()))
            yield from value.__bases__
    elif not isinstance(value, ModuleType) and isinstance(getattr(value, "__dict__", 0), dict):
        yield from (*vars(value).values(), type(value))


def names_used_by(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from names_used_by(inner)


def _is_filled(cell: Any) -> bool:
    return not repr(cell).endswith(": empty>")


def reseed(generator: Any, key: int) -> Any:
    """Seeds the generator with this key, and returns a function that restores its state."""
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        undo = partial(setattr, bits, "state", bits.state)
        bits.state = type(bits)(key).state
    elif isinstance(generator, np.random.RandomState):
        undo = partial(generator.set_state, generator.get_state(legacy=False))
        generator.seed([key & 0xFFFFFFFF, key >> 32, 1])
    elif isinstance(generator, random.Random):
        undo = partial(generator.setstate, generator.getstate())
        generator.seed(key)
    else:
        undo = partial(generator.set_state, generator.get_state())
        generator.manual_seed(key ^ key >> 32)
    return undo
