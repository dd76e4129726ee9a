"""What a recipe does to images in general, learnt by drawing for a few imaginary ones."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import product

from actors.backends.program import compile_program
from actors.failures import RowFailure
from actors.images import Jpeg
from actors.operations import Canvas, Fork, Operation, UserFunction
from ingest.recipes.recipe import Recipe

_SIZES = ((375, 500), (1531, 1103), (29, 41), (600, 2900))
_KEYS = range(16)

Size = tuple[int | None, int | None]


def fixed_sizes(recipe: Recipe) -> dict[str, Size]:
    """The height and width of each image in a batch, or None where they depend on the sample."""
    found: dict[str, set[tuple[int, int]]] = {}
    for (height, width), key in product(_SIZES, _KEYS):
        canvas = Canvas(height, width)
        with suppress(RowFailure):
            for name, size in _sizes("image", recipe._draw(key, canvas), canvas, key):
                found.setdefault(name, set()).add(size)
    return {name: (_only(sizes, 0), _only(sizes, 1)) for name, sizes in found.items()}


def _only(sizes: set[tuple[int, int]], axis: int) -> int | None:
    sides = {size[axis] for size in sizes}
    return sides.pop() if len(sides) == 1 else None


def _sizes(
    name: str, drawn: Iterator[Operation], canvas: Canvas, key: int
) -> Iterator[tuple[str, tuple[int, int]]]:
    for operation in drawn:
        if isinstance(operation, Fork):
            for view_name, (draw, *_) in operation.views.items():
                view = Canvas(canvas.height, canvas.width)
                yield from _sizes(view_name, draw(view), view, key)
            return
        if isinstance(operation, UserFunction):  # it may return any size
            canvas.height, canvas.width = canvas.height + key, canvas.width + key
        operation.reshape(canvas)
    yield name, (canvas.height, canvas.width)


def suits_a_gpu(recipe: Recipe, *, antialiases: bool) -> bool:
    """Whether a batch back end would run all of it. What is left has only a few host threads."""
    height, width = _SIZES[0]
    jpeg = Jpeg(bytearray(), height, width, 1, 3, 0, False)
    for key in _KEYS:
        canvas, operations = Canvas(height, width), []
        with suppress(RowFailure):
            for operation in recipe._draw(key, canvas):
                operation.reshape(canvas)
                operations.append(operation)
        compiled = compile_program(jpeg, operations, antialiases=antialiases)
        if compiled is None or compiled[1]:
            return False
    return True
