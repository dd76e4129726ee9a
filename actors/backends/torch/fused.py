"""The heaviest passes as Triton kernels, which read and write each value once.

They do the arithmetic of the torch versions in the same order, and give the same bits.
"""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from actors.operations import GREY_WEIGHTS

BLOCK = 1024
# Fused multiply-adds would round differently.
OPTIONS = {"enable_fp_fusion": False}
_RED, _GREEN, _BLUE = map(tl.constexpr, GREY_WEIGHTS)
# A float this large has no fraction, so adding it rounds halves to even.
_WHOLE = tl.constexpr(float(1 << 23))


def weigh(
    device: Any,
    values: torch.Tensor,
    starts: np.ndarray,
    pitches: np.ndarray,
    spans: np.ndarray,
    taps: Any,
    repeats: tuple[int, int] = (1, 0),
    to_bytes: bool = False,
) -> torch.Tensor:
    """Computes weighted sums along one axis: result[n, r, i, s] sums the taps of place i.

    A sample begins at its start, and has `spans` values in lines that lie `pitches` apart.
    `repeats` is how many such blocks of lines follow each other, and how far apart.
    """
    (count, length, most), span = taps.places.shape, int(spans.max())
    dtype = torch.uint8 if to_bytes else torch.float32
    result = device.empty(count, repeats[0], length, span, dtype=dtype)
    table = device.send(np.column_stack([starts, pitches, spans, taps.counts]), np.int64)
    size = repeats[0] * length * span
    arrays = values.contiguous(), table, taps.places.contiguous(), taps.weights.contiguous()
    grid = triton.cdiv(size, BLOCK), count
    weigh_kernel[grid](*arrays, result, size, length, span, most, repeats[1], BLOCK, **OPTIONS)
    return result


def blend(
    pixels: torch.Tensor, own: torch.Tensor, grey: torch.Tensor, offsets: torch.Tensor
) -> torch.Tensor:
    return _recolour(blend_kernel, pixels, own, grey, offsets)


def hsv(pixels: torch.Tensor, turn: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    return _recolour(hsv_kernel, pixels, turn, factor)


def _recolour(kernel: Any, pixels: torch.Tensor, *numbers: torch.Tensor) -> torch.Tensor:
    pixels, area = pixels.contiguous(), pixels.shape[1] * pixels.shape[2]
    table = torch.cat([some.reshape(len(pixels), -1) for some in numbers], dim=1)
    kernel[triton.cdiv(area, BLOCK), len(pixels)](pixels, table, area, BLOCK, **OPTIONS)
    return pixels


@triton.jit
def _rounded(values):
    return (values + _WHOLE) - _WHOLE


@triton.jit
def _as_bytes(values):
    return _rounded(tl.minimum(tl.maximum(values, 0.0), 255.0)).to(tl.uint8)


# Sizes differ from block to block, and each specialisation would be compiled anew.
@triton.jit(do_not_specialize=["size", "length", "span", "most", "apart"])
def weigh_kernel(
    values, table, places, weights, result, size, length, span, most, apart, block: tl.constexpr
):
    sample = tl.program_id(1).to(tl.int64)
    start, pitch = tl.load(table + 4 * sample), tl.load(table + 4 * sample + 1)
    own_span, count = tl.load(table + 4 * sample + 2), tl.load(table + 4 * sample + 3)
    at = tl.program_id(0).to(size.dtype) * block + tl.arange(0, block)
    line, within = at // span, at % span
    wanted = (at < size) & (within < own_span)
    first = values + start + (line // length).to(tl.int64) * apart + within
    first_tap = (sample * length + line % length) * most
    total = tl.full([block], 0, tl.float32)
    tap = 0
    while tap < count:
        place = tl.load(places + first_tap + tap, wanted, 0)
        weight = tl.load(weights + first_tap + tap, wanted, 0.0)
        total += tl.load(first + place * pitch, wanted, 0).to(tl.float32) * weight
        tap += 1
    if result.dtype.element_ty == tl.uint8:
        tl.store(result + sample * size + at, _as_bytes(total), wanted)
    else:
        tl.store(result + sample * size + at, total, wanted)


@triton.jit
def _colours(pixels, area, block: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    first = pixels + 3 * (tl.program_id(1).to(tl.int64) * area + at)
    wanted = at < area
    red = tl.load(first, wanted, 0).to(tl.float32)
    green = tl.load(first + 1, wanted, 0).to(tl.float32)
    blue = tl.load(first + 2, wanted, 0).to(tl.float32)
    return first, wanted, red, green, blue


@triton.jit(do_not_specialize=["area"])
def blend_kernel(pixels, table, area, block: tl.constexpr):
    first, wanted, red, green, blue = _colours(pixels, area, block)
    numbers = table + 5 * tl.program_id(1)
    own = tl.load(numbers)
    grey = (red * _RED + green * _GREEN + blue * _BLUE) * tl.load(numbers + 1)
    tl.store(first, _as_bytes(red * own + grey + tl.load(numbers + 2)), wanted)
    tl.store(first + 1, _as_bytes(green * own + grey + tl.load(numbers + 3)), wanted)
    tl.store(first + 2, _as_bytes(blue * own + grey + tl.load(numbers + 4)), wanted)


@triton.jit(do_not_specialize=["area"])
def hsv_kernel(pixels, table, area, block: tl.constexpr):
    first, wanted, red, green, blue = _colours(pixels, area, block)
    numbers = table + 2 * tl.program_id(1)
    value = tl.maximum(tl.maximum(red, green), blue)
    spread = value - tl.minimum(tl.minimum(red, green), blue)
    hue = tl.where(green == value, blue - red + 2 * spread, red - green + 4 * spread)
    hue = tl.where(red == value, green - blue + 6 * spread, hue)
    hue = tl.div_rn(hue, tl.maximum(spread, 1.0)) + tl.load(numbers)
    spread = _rounded(tl.minimum(spread * tl.load(numbers + 1), value))
    for channel in tl.static_range(3):
        phase = hue + (5 - 2 * channel)  # below 18
        phase = tl.where(phase >= 12, phase - 12, tl.where(phase >= 6, phase - 6, phase))
        share = tl.minimum(tl.maximum(tl.minimum(phase, 4 - phase), 0.0), 1.0)
        tl.store(first + channel, _as_bytes(value - share * spread), wanted)
