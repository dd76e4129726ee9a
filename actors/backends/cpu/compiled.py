"""The table from operation to compiled kernel, for uint8 RGB. Each equals a library's call.

How a library rounds depends on its version and the processor, so a kernel is used only once it
has agreed with this process's library on examples that are full of ties.
"""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from math import ceil, remainder
from typing import Any

import numpy as np
import PIL

from actors import operations as op
from actors.backends.cpu import geometry
from actors.backends.cpu.kernels import execute
from actors.core import tasks
from actors.operations import Sides
from actors.operations.mappings import MOST_WARPED_SIDE

Call = tuple[str | None, Sequence[float]]
"""A kernel's name, or None for a crop, and its arguments."""
Plan = Callable[[Any, Sides], Call | None]
"""Turns an operation and its input's sides into a call, or into None if the core lacks it."""

_MOST_FACTOR = 16  # OpenCV's arithmetic changes beyond 32
_PILLOW_MAY_START_DOWN = int(PIL.__version__.split(".")[0]) >= 13
_VECTOR = 32  # pixels. In what is left of a row after these, OpenCV may round another way
_EXAMPLE_SIDES = 320, 352
_UNCHANGED = None, (0, 0)


def _by_factor(kernel: str) -> Plan:
    return lambda one, _: (kernel, (one.factor,)) if 0 <= one.factor <= _MOST_FACTOR else None


def _resize(resize: op.ResizeTo, sides: Sides) -> Call | None:
    (height, width), method = sides, geometry.resize_method(resize, sides)
    if resize.partial or resize.kernel not in ("bilinear", "bicubic"):
        return None
    if method == "none":
        return _UNCHANGED
    if method == "antialiased":
        if not _PILLOW_MAY_START_DOWN and height > 100 * width:  # it depends on the release
            return None
        lost_rows, lost_columns = height - resize.height, width - resize.width
        down_first = _PILLOW_MAY_START_DOWN and lost_rows > max(0, 2 * lost_columns)
        return "resize_antialiased", (1 if resize.kernel == "bilinear" else 2, down_first)
    if resize.kernel == "bilinear":
        return ("resize_linear", ()) if method == "plain" else None
    down, across = height / resize.height, width / resize.width
    if method == "plain" or max(*sides, resize.height, resize.width) > MOST_WARPED_SIDE // 2:
        return None
    if method == "sampled":
        return "cubic_warp", (down, 0, 0, 0, across, 0, 0, 0)
    rows, columns = _ipp_axis(height, resize.height), _ipp_axis(width, resize.width)
    if not rows or not columns:
        return None
    if max(down, across) > 1.5:
        return ("cubic_steep", rows + columns) if min(down, across) > 1.05 else None
    is_large = min(sides) >= 64 and min(resize.height, resize.width) >= 96
    return ("cubic_gentle", rows + columns) if is_large else None


@lru_cache(maxsize=4096)
def _ipp_axis(before: int, after: int) -> tuple[float, ...] | None:
    """None where IPP takes yet another way, or where an error in the last bit would choose it."""
    border, dropped = geometry.lead(before, after) or (0, 0)
    bordered = border + before + ceil(2 / (after / before))
    if bordered * after % before == 0 or before / after in (1.5, 3):
        return None
    return before / after, border, dropped, bordered


def _affine(affine: op.Affine, sides: Sides) -> Call | None:
    a, b, across, c, d, down = matrix = affine.matrix.ravel().tolist()
    only_shifts = (a, b, c, d, across % 1, down % 1) == (1, 0, 0, 1, 0, 0)
    if (affine.bilinear and not only_shifts) or len(affine.fill) not in (1, 3):
        return None
    if max(*sides, affine.height, affine.width) > MOST_WARPED_SIDE:
        return None
    return "affine_nearest", (*matrix, *(affine.fill * 3)[:3])


def _rotate(rotate: op.Rotate, sides: Sides) -> Call | None:
    return _affine(rotate.as_affine(*sides), sides)


def _pad(pad: op.PadBy, _: Sides) -> Call | None:
    is_plain = pad.border == "constant" and len(pad.fill) in (1, 3)
    return ("pad", (pad.top, pad.left, *(pad.fill * 3)[:3])) if is_plain else None


def _hue(hue: op.Hue, sides: Sides) -> Call | None:
    return None if sides[1] % _VECTOR else ("hue", (hue.turns - round(hue.turns),))


def _blur(blur: op.Blur, sides: Sides) -> Call | None:
    across, down = (w[len(w) // 2 :, 0].tolist() for w in geometry.blur_weights(blur))
    if min(across[0], down[0]) > 0.9995:  # no level moves by a half
        return _UNCHANGED
    if sides[1] % _VECTOR:
        return None
    # OpenCV takes to integers where the weights are near multiples of 1/256.
    if max(abs(remainder(256 * across[0], 1)), abs(remainder(256 * down[0], 1))) < 1e-3:
        return None
    return "blur", (blur.mirrored, len(across) - 1, len(down) - 1, *across, *down)


def _solarize(solarize: op.Solarize, _: Sides) -> Call:
    return "invert_and_mask", (ceil(solarize.threshold), 255)


_TIES = 0.3, 0.8, 1.1, 1.2, 1.7
_RESIZES = [
    *(op.ResizeTo(*sides, "bilinear", False) for sides in ((131, 67), (290, 410))),
    *(op.ResizeTo(*sides, "bicubic", True) for sides in ((131, 97), (131, 410))),
    # Another order of sums shows in about one value of 150,000.
    *(op.ResizeTo(*sides, "bicubic", False, False) for sides in ((384, 448), (448, 512))),
    *(op.ResizeTo(rows, 299, "bicubic", False, False) for rows in range(191, 213, 2)),
    *(op.ResizeTo(rows, 401, "bicubic", False, False) for rows in range(391, 401, 2)),
]
_SLANTS = [[0.9, 0.3, -4.1], [-0.1, 1.1, 0.7]], [[1.1, 0, 0.3], [0, 0.7, 0.1]]

COMPILED: dict[type[op.Operation], tuple[Plan, Sequence[op.Operation]]] = {
    op.Crop: (lambda crop, _: (None, (crop.top, crop.left)), []),
    op.Flip: (lambda flip, _: ("flip", (flip.horizontal,)), []),
    op.PadBy: (_pad, []),
    op.ResizeTo: (_resize, _RESIZES),
    op.Affine: (_affine, [op.Affine(np.array(m), 96, 93, False) for m in _SLANTS]),
    op.Rotate: (_rotate, [op.Rotate(degrees, False) for degrees in (30, 45)]),
    op.Brightness: (_by_factor("brightness"), [*map(op.Brightness, _TIES)]),
    op.Contrast: (_by_factor("contrast"), [*map(op.Contrast, _TIES)]),
    op.ChannelContrast: (_by_factor("channel_contrast"), [*map(op.ChannelContrast, _TIES)]),
    op.Saturation: (_by_factor("saturation"), [*map(op.Saturation, _TIES)]),
    op.HsvSaturation: (_by_factor("hsv_saturation"), [*map(op.HsvSaturation, _TIES)]),
    op.Sharpness: (_by_factor("sharpness"), [op.Sharpness(0.35), op.Sharpness(2.3)]),
    op.Hue: (_hue, [op.Hue(1 / 12), op.Hue(-0.25)]),
    op.Blur: (_blur, [op.Blur(1.9, 17, 17, False), op.Blur(1.6, 15, 13, True)]),
    op.Grey: (lambda grey, _: ("grey", ()) if grey.channels == 3 else None, [op.Grey()]),
    op.Solarize: (_solarize, []),
    op.Posterize: (lambda one, _: ("invert_and_mask", (256, 0xFF00 >> one.bits & 0xFF)), []),
    op.Autocontrast: (lambda *_: ("autocontrast", ()), []),
    op.Equalize: (lambda *_: ("equalize", ()), []),
}
"""Each with its examples, where the library's rounding matters."""


def leading_steps(operations: Sequence[op.Operation], sides: Sides) -> tuple[list[bytes], Sides]:
    """Returns a step for each operation up to the first that the core lacks, and the sides
    after them."""
    steps = []
    for operation in operations:
        kind: type = type(operation)
        if kind not in COMPILED or not (call := COMPILED[kind][0](operation, sides)):
            break
        kernel, arguments = call
        if not agrees(kind, kernel):  # type: ignore[arg-type]  # mypy finds no class hashable
            break
        if isinstance(operation, op.Geometry):
            sides = operation.sides_after(sides)
        steps.append(tasks.step(kernel, sides, arguments))
    return steps, sides


@cache
def agrees(kind: type[op.Operation], kernel: str | None) -> bool:
    plan, examples = COMPILED[kind]
    for example in examples:
        if (call := plan(example, _EXAMPLE_SIDES)) and call[0] == kernel:
            expected = execute(example, _example())
            sides = expected.shape[:2]
            ours = tasks.transform(_example(), [tasks.step(kernel, sides, call[1])], sides)
            if ours is not None and not np.array_equal(ours, expected):
                return False
    return True


def _example() -> np.ndarray:
    return _example_with_gaps().copy()[:, : _EXAMPLE_SIDES[1]]  # so that each row has an end


@cache
def _example_with_gaps() -> np.ndarray:
    """Makes a test image of noise, stripes and a chessboard above their negative, so its mean
    is 127.5."""
    height, width = _EXAMPLE_SIDES
    top = np.random.default_rng(0).integers(256, size=(height // 2, width + 1, 3), dtype=np.uint8)
    top[:, :24] = top[0, :24]
    top[:, 24:48] = top[:, 24:25]
    top[:, 48:72] = 10, 100, 200
    top[::2, 48:72:2] = top[1::2, 49:72:2] = 51, 103, 1
    return np.concatenate([top, 255 - top])
