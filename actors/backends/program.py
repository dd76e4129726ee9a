"""The one fixed chain that batch back ends run: crop, resize, crop, flips, three colour steps."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from actors import operations as op
from actors.media import Jpeg

COLOUR_SLOTS = 3
MAX_BATCH = 128
"""The most programs that a back end is given at once."""
_UNCHANGED = (1.0, 0.0, 0.0)

Window = tuple[int, int, int, int]
"""Top, left, height, width."""


@dataclass(slots=True)
class Program:
    jpeg: Jpeg
    region: Window
    resized: tuple[int, int]
    antialias: bool
    window: Window
    flips: list[bool]
    """Vertical, horizontal."""
    colours: list[tuple[float, float, float]]
    """Each is (a, b, c) of a * x + b * grey + c * round(mean grey)."""

    @property
    def form(self) -> tuple[int, int, bool]:
        """What programs must share to run as one batch."""
        return self.window[2], self.window[3], self.antialias


def compile_program(
    jpeg: Jpeg, operations: Sequence[op.Operation], *, antialiases: bool
) -> tuple[Program, Sequence[op.Operation]] | None:
    """The leading operations as a program, and the rest, which the host must run after it.

    None if the resize is among the rest: a full-size image would cross to the host for nothing.
    """
    rest = list(reversed(operations))
    region = _crops(rest, jpeg.height, jpeg.width)
    resized, antialias = region[2:], False
    if rest and isinstance(resize := rest[-1], op.Resize):
        resized, antialias = (resize.height, resize.width), resize.antialias
        if resize.kernel != "bilinear" or not resize.half_pixel or (antialias and not antialiases):
            return None
        rest.pop()
    elif any(isinstance(operation, op.Resize) for operation in rest):
        return None
    program = Program(jpeg, region, resized, antialias, _crops(rest, *resized), [False, False], [])
    while rest:  # flips and colour steps commute
        if isinstance(operation := rest[-1], op.Flip):
            program.flips[operation.horizontal] ^= True
        elif len(program.colours) < COLOUR_SLOTS and (colour := _colour(operation)):
            program.colours.append(colour)
        else:
            break
        rest.pop()
    return program, rest[::-1]


def colour_table(programs: Sequence[Program]) -> np.ndarray:
    """float32 of B, `COLOUR_SLOTS`, 3."""
    rows = [p.colours + [_UNCHANGED] * (COLOUR_SLOTS - len(p.colours)) for p in programs]
    return np.array(rows, np.float32)


def _crops(rest: list[op.Operation], height: int, width: int) -> Window:
    top = left = 0
    while rest and isinstance(crop := rest[-1], op.Crop):
        top, left, height, width = top + crop.top, left + crop.left, crop.height, crop.width
        rest.pop()
    return top, left, height, width


def _colour(operation: op.Operation) -> tuple[float, float, float] | None:
    match operation:
        case op.Brightness(factor):
            return factor, 0.0, 0.0
        case op.Saturation(factor):
            return factor, 1 - factor, 0.0
        case op.Contrast(factor):
            return factor, 0.0, 1 - factor
    return None
