"""A full decode that lets no damage pass."""

import re
from typing import NamedTuple

import numpy as np
import simplejpeg

from actors.failures import BadSample
from actors.media import Jpeg, Picture, Raster, open_picture
from actors.media.jpeg import LOST_DATA
from actors.media.pillow import format_and_mode
from actors.media.tiles import Encoded
from actors.operations import Crop

# Tables, frames, the restart interval, and Adobe's colour transform.
_NEEDED_SEGMENTS = frozenset({*range(0xC0, 0xD0), 0xDA, 0xDB, 0xDD, 0xEE})
_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
_LEFT_OVER = re.compile(r"(\d+) extraneous bytes before marker")
_PADDED_END = re.compile(rb"\0\xff+\xd9")


class Decoded(NamedTuple):
    pixels: np.ndarray
    format: str
    mode: str
    orientation: int
    has_16_bits: bool


def decode_strictly(data: Encoded, *, exif: bool = True) -> Decoded:
    picture = open_picture(data, exif=exif)
    format, mode = check_strictly(data, picture)
    pixels = picture.decode(Crop(0, 0, picture.height, picture.width))
    has_16_bits = mode.startswith("I") or (isinstance(picture, Raster) and picture.is_deep)
    return Decoded(pixels, format, mode, picture.exif_orientation, has_16_bits)


def check_strictly(data: Encoded, picture: Picture | None = None) -> tuple[str, str]:
    """Finds the damage that decoding lets pass. Gives the format and the mode."""
    if isinstance(picture := picture or open_picture(data, exif=True), Jpeg):
        _check_scans(picture)
    return format_and_mode(data)


def _check_scans(jpeg: Jpeg) -> None:
    """libjpeg stops at its first warning, so harmless ones in the header must not come first."""
    data, kept, at = jpeg.data, [b"\xff\xd8"], 2
    while at < jpeg.scan_at and (segment := _SEGMENT.search(data, at)):
        at = segment.start() + 2 + int.from_bytes(segment[2])
        if segment[1][0] in _NEEDED_SEGMENTS:
            kept.append(bytes(data[segment.start() : at]))
    try:
        # The smallest scale still reads every coefficient.
        simplejpeg.decode_jpeg(b"".join([*kept, data[at:]]), min_height=1, min_width=1, strict=True)
    except (ValueError, KeyError) as error:
        is_left_over = _LEFT_OVER.search(str(error)) and not _PADDED_END.search(data, at)
        if is_left_over or LOST_DATA.search(str(error)):
            raise BadSample(f"decoding failed: {error}") from None
