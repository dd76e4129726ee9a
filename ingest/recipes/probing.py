"""What a recipe does to samples in general, learnt by drawing for a few imaginary ones."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import product

from actors.failures import RowFailure
from actors.operations import Canvas, Fork, Operation, Sides, UserFunction
from actors.samples import Chain
from actors.schema import IMAGE
from ingest.recipes.bound import BoundRecipe

_SIDES = ((155, 375, 500), (40, 1531, 1103), (3, 29, 41), (700, 600, 2900))
_KEYS = range(16)


def fixed_sides(recipe: BoundRecipe) -> dict[str, list[int | None]]:
    """Of the image and each further view, with None for a side that depends on the sample."""
    found: dict[str, set[Sides]] = {}
    for sides, key in product(_SIDES, _KEYS):
        canvas = Canvas(*sides[len(sides) - recipe.schema.lead.dimensions :])
        with suppress(RowFailure):
            for name, after in _sides(IMAGE, recipe.draw(key, canvas), canvas, key):
                found.setdefault(name, set()).add(after)
    return {
        name: [axis[0] if len(set(axis)) == 1 else None for axis in zip(*seen, strict=True)]
        for name, seen in found.items()
    }


def _sides(
    name: str, drawn: Iterator[Operation], canvas: Canvas, key: int
) -> Iterator[tuple[str, Sides]]:
    chain = Chain(canvas, drawn)
    while isinstance(chain.pause, UserFunction):  # it may return any size
        canvas.sides = tuple(side + key for side in canvas.sides)
        chain.draw_on()
    if not isinstance(chain.pause, Fork):
        yield name, canvas.sides
        return
    for view_name, (draw, *_) in chain.pause.views.items():
        view = Canvas(*canvas.sides)
        yield from _sides(view_name, draw(view), view, key)
