"""Decodes a label map's file to the values that it stores, and those to class indices."""

from collections.abc import Mapping
from functools import partial

import cv2
import numpy as np

from actors.blocks.failures import BadSample
from actors.codecs import png
from actors.codecs.own_pillow import Image
from actors.codecs.pillow import Raster
from actors.core.regions import Encoded

Palette = Mapping[tuple[int, ...], int]
"""A palette maps a stored value, or red, green and blue, to a class index."""

LOSSY_FORMATS = ("JPEG", "MPO")
_LEAST_LOSSY_SPACING = 8
"""A lossy map's values must lie this many grey levels apart, since compression moves them."""
_MOST_LOSSY_TINT = 16
"""The channels of a grey may differ by this much after compression."""
_PIXEL_BYTES = {"I;16": 2, "I;16B": 2, "I;16L": 2, "I": 4, "F": 4}


def decode_label_map(data: Encoded, *, exif: bool) -> np.ndarray:
    """Returns H,W indices, as the file holds them."""
    return read_label_map(data, exif=exif)[0]


def read_label_map(data: Encoded, *, exif: bool) -> tuple[np.ndarray, int]:
    """Returns the upright indices, and the EXIF orientation that the file states."""
    if (values := png.plain_values(data)) is not None:
        return values, 1
    file = Raster(data, exif=exif)
    return indices_of(file), file.exif_orientation


def indices_of(file: Raster, palette: Palette | None = None) -> np.ndarray:
    if file.is_lossy:
        _check_lossy(palette)
    pixel_bytes = _PIXEL_BYTES.get(file.mode, 1)
    convert = partial(_stored, file, palette is not None and len(next(iter(palette))) == 3)
    classify = partial(_looked_up, palette, file.is_lossy) if palette else _grey
    if file.is_deep:
        return classify(file.deep_values())
    return file.converted(file.area, lambda band: classify(convert(band)), pixel_bytes)


def _check_lossy(palette: Palette | None) -> None:
    """Raises `BadSample` unless the palette's nearest entries can undo the compression."""
    cause = "it is saved with lossy compression, which makes up values along every edge"
    if not palette:
        raise BadSample(
            f"{cause}. Open it with palette=[0, 255], or whichever values or colours are meant"
        )
    if np.ptp([*palette], axis=0).max() < _LEAST_LOSSY_SPACING * (len({*palette.values()}) - 1):
        raise BadSample(
            f"{cause}, and the values of palette= lie too close to tell them apart. "
            "Export the label maps again, as PNG"
        )


def encode_label_map(indices: np.ndarray, orientation: int = 1) -> bytes:
    data = cv2.imencode(".png", indices)[1].tobytes()
    return data if orientation == 1 else png.with_orientation(data, orientation)


def _stored(file: Raster, as_colours: bool, band: Image.Image) -> np.ndarray:
    values = np.asarray(band.convert("RGB") if as_colours else band)
    if as_colours:
        return values
    if band.mode == "1":
        return (values != 0).astype(np.uint8)
    if band.mode == "F":
        if not ((values == values.round()) & (np.abs(values) < 2**31)).all():
            raise BadSample("its pixels are floating-point numbers, not class indices")
        return values.astype(np.int32)
    # Pillow stretches greys of 2 and 4 bits, and those of a PGM with another maximum.
    layout = file.layout if isinstance(file.layout, tuple) else (file.layout,)
    if layout[0] in ("L;2", "L;4"):
        return values // (85 if layout[0] == "L;2" else 17)
    if file.format == "PPM" and len(layout) == 2:
        return (values * (layout[1] / (65535 if band.mode == "I" else 255))).round().astype("u2")
    return values[..., :1] if band.mode == "PA" else values


def _grey(values: np.ndarray, tolerance: int = 0) -> np.ndarray:
    if values.ndim == 2:
        return values
    has_alpha, first = values.shape[2] in (2, 4), values[..., :1]
    colours = values[..., : values.shape[2] - has_alpha]
    if (colours != first).any() and np.ptp(colours, axis=2).max() > tolerance:
        raise BadSample(
            "it holds colours, not class indices; open it with palette=, the colour of each class"
        )
    if has_alpha and not np.ptp(first) and np.ptp(values[..., -1]):
        raise BadSample("only its transparency varies; save that channel as a grey PNG")
    return values[..., 0]


def _looked_up(palette: Palette, is_lossy: bool, values: np.ndarray) -> np.ndarray:
    """Looks values up in the palette. Those of a lossy file take the nearest entry."""
    entries = np.array([*palette], np.int64)
    tint = _MOST_LOSSY_TINT if is_lossy else 0
    values = values[..., :3] if entries.shape[1] == 3 else _grey(values, tint)[..., None]
    # Maps are long runs of one value, and each run is looked up once.
    flat = values.reshape(-1, entries.shape[1])
    changes = np.logical_or.reduce([channel[1:] != channel[:-1] for channel in flat.T])
    starts = np.append(0, np.flatnonzero(changes) + 1)
    codes = flat[starts] @ (1 << 16 * np.arange(entries.shape[1]))
    _, firsts, runs = np.unique(codes, return_index=True, return_inverse=True)
    distinct = flat[starts[firsts]]
    classes = np.zeros(len(distinct), np.min_scalar_type(max(palette.values())))
    least = np.full(len(distinct), np.inf)
    for entry, index in zip(entries, palette.values(), strict=True):
        distance = np.abs(distinct - entry).sum(1)
        classes[distance < least], least = index, np.minimum(least, distance)
    if least.any() and not is_lossy:
        stray = distinct[least.argmax()].tolist()
        raise BadSample(f"it holds {tuple(stray) if stray[1:] else stray[0]}, which palette= lacks")
    return classes[runs].repeat(np.diff(starts, append=len(flat))).reshape(values.shape[:2])
