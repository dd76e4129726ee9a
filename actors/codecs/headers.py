"""What a file's header says about its values. Each function takes Pillow's undecoded image."""

import re
from typing import Any

import numpy as np

from actors.codecs import png, tiff
from actors.core.regions import Encoded

# A JPEG 2000 file's first COD segment, up to its wavelet, of which 0 is the irreversible one.
_CODING_STYLE = re.compile(rb"\xff\x4f\xff\x51.*?\xff\x52\0.{10}(.)", re.DOTALL)


def is_deep(image: Any) -> bool:
    """Whether the image has several channels of over 8 bits, which Pillow cuts to 8."""
    if image.format == "TIFF":
        return len(bits := image.tag_v2.get(tiff.BITS_PER_SAMPLE, ())) > 1 and max(bits) > 8
    layout = image.tile[0].args if image.tile and len(image.getbands()) > 1 else ""
    if image.format == "PPM":
        return isinstance(layout, tuple) and layout[-1] > 255
    return image.format == "PNG" and ";16" in layout


def stated_depth(image: Any, data: Encoded) -> int | None:
    """Returns how many bits of a 16-bit or 32-bit value are in use, if the file says so."""
    if image.format == "PNG" and ";16" in str(image.tile):
        bits = png.content_of(data, b"sBIT")
        return max(bits[: 3 if bits[2:] else 1], default=None)
    if image.format == "TIFF":
        tags = image.tag_v2
        largest = [np.max(tags.get(tag, 0)) for tag in tiff.MAX_SAMPLE_VALUES]
        # Other values of these tags are the picture's own maximum, or merely the type's.
        stated = [bits for bits in range(8, 16) if 2**bits - 1 in largest]
        return 12 if tags.get(tiff.BITS_PER_SAMPLE) == (12,) else max(stated, default=None)
    if image.format == "PPM":  # Pillow stretches the values from any other maximum
        layout = image.tile[0].args
        return 16 if isinstance(layout, tuple) and layout[-1] != 65535 else None
    return None


def is_lossy(image: Any, data: Encoded) -> bool:
    """Whether the file's compression may have changed values."""
    if image.format == "WEBP":
        at = 12
        while at < len(data) and (kind := bytes(data[at : at + 4])) != b"VP8L":
            if kind == b"VP8 ":
                return True
            size = int.from_bytes(data[at + 4 : at + 8], "little")
            at += 8 + (16 if kind == b"ANMF" else size + size % 2)  # into an animation's frame
        return False
    if image.format == "JPEG2000":
        return bool((style := _CODING_STYLE.search(data)) and style[1] == b"\0")
    is_jpeg_within = image.info.get("compression") in ("jpeg", "tiff_jpeg", "webp")
    return is_jpeg_within or image.format in ("JPEG", "MPO", "AVIF", "HEIC")
