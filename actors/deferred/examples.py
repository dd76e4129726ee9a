"""Images on which a kernel must agree with the installed library before it is used."""

import io
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from PIL import Image

from actors.deferred.kernels import Surface
from actors.deferred.patches import Check, Function
from actors.deferred.pixels import of_rgb

_SIDES = 48, 70


@cache
def array() -> np.ndarray:
    """Returns noise with flat areas and stripes, where results often fall on rounding ties."""
    pixels = np.random.default_rng(0).integers(256, size=(*_SIDES, 3), dtype=np.uint8)
    pixels[:, :8] = pixels[0, :8]
    pixels[:, 8:16] = pixels[:, 8:9]
    pixels[:12, 16:28] = 10, 100, 200
    pixels[12:, 16:28] = pixels[12:, 16:28] // 50 * 50
    return pixels


def ordinary() -> Image.Image:
    return Image.fromarray(array())


def deferred() -> Image.Image:
    return Image.Image()._new(of_rgb("RGB", Surface.of(array())))  # type: ignore[arg-type]


def jpegs() -> list[bytes]:
    """Returns a JPEG for each way of subsampling that Pillow writes."""
    files = [io.BytesIO() for _ in range(3)]
    for subsampling, file in enumerate(files):
        ordinary().crop((0, 0, 37, 21)).save(file, "JPEG", subsampling=subsampling)
    return [file.getvalue() for file in files]


def agreement(*calls: Sequence[Any] | Callable[[Function, Image.Image], Any]) -> Check:
    """Makes a check that two functions give the same result in each of these calls.

    A call is the arguments after the image, or a function of the function and the image.
    """

    def result(call: Any, function: Function, image: Image.Image) -> Any:
        value = call(function, image) if callable(call) else function(image, *call)
        return (value.mode, value.size, value.tobytes()) if hasattr(value, "mode") else value

    return lambda faster, original: all(
        result(call, faster, deferred()) == result(call, original, ordinary()) for call in calls
    )
