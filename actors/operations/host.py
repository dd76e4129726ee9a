"""Operations that stop the drawing, since what follows depends on their result."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from actors.operations.base import Canvas, Operation
from actors.operations.levels import MapRange

MAIN_VIEW = "image"
"""The view that keeps the name of its media field."""


@dataclass(slots=True)
class Fork(Operation):
    """The last operation: several views go on from here, each with operations of its own."""

    views: Mapping[str, Sequence[Callable[[Canvas], Iterator[Operation]]]]
    """The views of one name are joined along the channels."""


@dataclass(slots=True)
class UserFunction(Operation):
    """Runs a user's function on the host. The size of its result is known only afterwards."""

    function: Callable[[dict[str, Any]], Any]
    name: str = "Map"
    is_foreign: bool = False
    """Whether it is another library's transform, whose floats run from 0 to 1."""
    range: MapRange | None = None
