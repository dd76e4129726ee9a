"""The table from operation to compiled kernel, for uint8 RGB.

The core's arithmetic defines these operations. What has no kernel here only copies or looks up
bytes, which every library does alike.
"""

from collections.abc import Callable, Sequence
from math import ceil
from typing import Any

from actors import operations as op
from actors.backends.cpu import geometry
from actors.core.tasks import step, step_with
from actors.operations import Sides
from actors.operations.mappings import check_warpable, pillow_starts_down

MakeStep = Callable[[Any, Sides], bytes | None]
"""Makes the step from an operation and its input's sides. None leaves it to the library."""

REMAPS = op.Deform, op.Displace, op.Perspective
"""The operations whose step holds a map of eight bytes for each pixel."""
BY_FACTOR: dict[type[op.Operation], str] = {
    op.Brightness: "brightness",
    op.Contrast: "contrast",
    op.ChannelContrast: "channel_contrast",
    op.Saturation: "saturation",
    op.HsvSaturation: "hsv_saturation",
    op.Sharpness: "sharpness",
}
"""The kernels whose only argument is the operation's factor."""
MOST_FACTOR = 1000  # beyond it, the core's sums could overflow
_NEAREST, _BILINEAR, _BICUBIC = 1, 2, 4


def _plain(kernel: str) -> MakeStep:
    return lambda _, sides: step(kernel, sides, ())


def _by_factor(kernel: str) -> MakeStep:
    return lambda one, sides: (
        step(kernel, sides, (one.factor,)) if 0 <= one.factor <= MOST_FACTOR else None
    )


def _unchanged(sides: Sides) -> bytes:
    return step(None, sides, (0, 0))


def _resize(resize: op.ResizeTo, sides: Sides) -> bytes | None:
    method = geometry.resize_method(resize, sides)
    after = resize.height, resize.width
    if method == "none":
        return _unchanged(sides)
    if method == "antialiased":
        return antialiased(resize.kernel, sides, after)
    if resize.kernel == "bicubic":
        return step("resize_cubic", after, (resize.half_pixel / 2,))
    is_linear = resize.kernel == "bilinear" and method == "plain"
    return step("resize_linear", after, ()) if is_linear else None


def antialiased(kernel: str, sides: Sides, after: Sides) -> bytes | None:
    """Makes the step that equals the installed Pillow's "bilinear" or "bicubic" `resize`."""
    if (down_first := pillow_starts_down(sides, after)) is None:
        return None
    return step("resize_antialiased", after, (1 if kernel == "bilinear" else 2, down_first))


def _rgb(fill: op.Colour) -> op.Colour | None:
    return (fill * 3)[:3] if len(fill) in (1, 3) else None


def _affine(affine: op.Affine, sides: Sides) -> bytes | None:
    check_warpable(*sides, affine.height, affine.width)
    a, b, across, c, d, down = matrix = affine.matrix.ravel().tolist()
    taps = _BICUBIC if type(affine) is op.BicubicAffine else _BILINEAR
    if not affine.bilinear or (a, b, c, d, across % 1, down % 1) == (1, 0, 0, 1, 0, 0):
        taps = _NEAREST
    if not (fill := _rgb(affine.fill)):
        return None
    return step("affine", (affine.height, affine.width), (taps, False, *fill, *matrix))


def _remap(warp: op.Displace | op.Perspective, sides: Sides) -> bytes | None:
    if not (fill := _rgb(warp.fill)):
        return None
    taps = _BILINEAR if warp.bilinear else _NEAREST
    return step_with(warp.mapping(sides).sources, "remap", sides, (taps, False, *fill))


def _deform(deform: op.Deform, sides: Sides) -> bytes:
    return step_with(deform.mapping(sides).sources, "remap", sides, (_BILINEAR, True, 0, 0, 0))


def _pad(pad: op.PadBy, sides: Sides) -> bytes | None:
    if pad.border != "constant" or not (fill := _rgb(pad.fill)):
        return None
    return step("pad", pad.sides_after(sides), (pad.top, pad.left, *fill))


def _blur(blur: op.Blur, sides: Sides) -> bytes:
    across, down = (w[len(w) // 2 :, 0].tolist() for w in geometry.blur_weights(blur))
    if min(across[0], down[0]) > 0.9995:  # no level moves by a half
        return _unchanged(sides)
    return step("blur", sides, (blur.mirrored, len(across) - 1, len(down) - 1, *across, *down))


COMPILED: dict[type[op.Operation], MakeStep] = {
    op.Crop: lambda crop, _: step(None, (crop.height, crop.width), (crop.top, crop.left)),
    op.Flip: lambda flip, sides: step("flip", sides, (flip.horizontal,)),
    op.PadBy: _pad,
    op.ResizeTo: _resize,
    op.Affine: _affine,
    op.BicubicAffine: _affine,
    op.Rotate: lambda rotate, sides: _affine(rotate.as_affine(*sides), sides),
    op.Deform: _deform,
    op.Displace: _remap,
    op.Perspective: _remap,
    **{kind: _by_factor(kernel) for kind, kernel in BY_FACTOR.items()},
    op.Hue: lambda hue, sides: step("hue", sides, (hue.turns % 1,)),
    op.Blur: _blur,
    op.Grey: lambda grey, sides: step("grey", sides, ()) if grey.channels == 3 else None,
    op.Solarize: lambda one, sides: step("invert_and_mask", sides, (ceil(one.threshold), 255)),
    op.Posterize: lambda one, sides: step(
        "invert_and_mask", sides, (256, 0xFF00 >> one.bits & 255)
    ),
    op.Autocontrast: _plain("autocontrast"),
    op.Equalize: _plain("equalize"),
    op.EqualizeGrey: _plain("equalize_grey"),
}


def leading_steps(operations: Sequence[op.Operation], sides: Sides) -> tuple[list[bytes], Sides]:
    """Returns the steps up to the first operation that the core lacks, and the sides after them."""
    steps = []
    for operation in operations:
        if not (plan := COMPILED.get(type(operation))) or not (made := plan(operation, sides)):
            break
        steps.append(made)
        if isinstance(operation, op.Geometry):
            sides = operation.sides_after(sides)
    return steps, sides
