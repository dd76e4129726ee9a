"""Checks of users' arguments, so that a mistake is reported where it is made."""

import math
from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any, TypeVar

from ingest.errors import ConfigError

T = TypeVar("T")


def integer(name: str, value: Any, *, least: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ConfigError(f"{name} must be an integer, not {value!r}")
    if least is not None and int(value) < least:
        raise ConfigError(f"{name} must be at least {least}, not {value}")
    return int(value)


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise ConfigError(f"{name} must be a finite number, not {value!r}")
    if not low <= float(value) <= high:
        raise ConfigError(f"{name} must lie between {low} and {high}, not {value}")
    return float(value)


def interval(
    name: str, value: Any, low: float = -math.inf, high: float = math.inf
) -> tuple[float, float]:
    if not isinstance(value, Sequence) or len(value) != 2:
        raise ConfigError(f"{name} must be a pair (min, max), not {value!r}")
    least, most = (number(name, end, low, high) for end in value)
    if least > most:
        raise ConfigError(f"{name} must be (min, max) in that order, not {value!r}")
    return least, most


def size(name: str, value: Any) -> tuple[int, int]:
    """Returns (height, width), from a pair or from the side of a square."""
    sides = list(value) if isinstance(value, list | tuple) else [value]
    if len(sides) not in (1, 2):
        raise ConfigError(f"{name} must be a side or (height, width), not {value!r}")
    return integer(name, sides[0], least=1), integer(name, sides[-1], least=1)


def choice(name: str, value: T, allowed: Collection[Any]) -> T:
    if value not in list(allowed):
        raise ConfigError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")
    return value


def flag(name: str, value: Any) -> bool:
    return bool(choice(name, value, (True, False)))


def instance(name: str, value: T, kind: type, origin: str) -> T:
    if not isinstance(value, kind):
        raise ConfigError(f"{name} must come from {origin}, not be {value!r:.80}")
    return value
