"""Reads a JPEG's scans to their end, and refuses whatever libjpeg-turbo finds wrong in them."""

import re

import simplejpeg

from actors.failures import BadSample
from actors.media import regions
from actors.media.regions import Status
from actors.media.tiles import Encoded

_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
_START_OF_SCAN = 0xDA
# Tables, frames and the restart interval.
_NEEDED_SEGMENTS = frozenset({*range(0xC0, 0xD0), _START_OF_SCAN, 0xDB, 0xDD})
_SEQUENTIAL_FRAMES, _LOSSLESS_FRAMES = {0xC0, 0xC1, 0xC9}, {0xC3, 0xCB}
_ALL_COEFFICIENTS = b"\x00\x3f\x00"
_END_OF_IMAGE = b"\xff\xd9"
_WARNING = re.compile("corrupt JPEG data|premature end|inconsistent progression", re.IGNORECASE)


def check(data: Encoded) -> None:
    """Raises `BadSample` for a damaged scan.

    Two things that libjpeg-turbo warns of change no pixel, and pass: oddities in the header, and
    zeros that pad a complete scan.
    """
    if regions.check(data) is Status.OK:
        return
    plain, is_lossless = _with_plain_header(data)
    if (damage := _damage(plain, is_lossless)) and _damage(_unpadded(plain), is_lossless):
        raise BadSample(f"decoding failed: {damage}")


def _damage(data: bytes, is_lossless: bool) -> str | None:
    """An error that is no warning is left for the decoder to report."""
    # The smallest scale still reads every coefficient.
    smallest = {} if is_lossless else {"min_height": 1, "min_width": 1}
    try:
        simplejpeg.decode_jpeg(data, strict=True, **smallest)
    except (ValueError, KeyError) as error:
        if _WARNING.search(str(error)):
            return str(error)
        # TurboJPEG does not start on rare subsampling, such as 4:1:0.
        if "subsampling" in str(error) and regions.check(data) is Status.IRREGULAR:
            return "its scan does not fit its header"
    return None


def _with_plain_header(data: Encoded) -> tuple[bytes, bool]:
    """And whether it is lossless. Decoding stops at a warning, so harmless ones must not occur."""
    kept, markers, at = bytearray(b"\xff\xd8"), set[int](), 2
    while _START_OF_SCAN not in markers and (segment := _SEGMENT.search(data, at)):
        at = segment.start() + 2 + int.from_bytes(segment[2])
        if (marker := segment[1][0]) in _NEEDED_SEGMENTS:
            markers.add(marker)
            kept += data[segment.start() : at]
    if markers & _SEQUENTIAL_FRAMES:  # some phones write zeros here, and no decoder reads them
        kept[-3:] = _ALL_COEFFICIENTS
    return b"".join([kept, data[at:]]), bool(markers & _LOSSLESS_FRAMES)


def _unpadded(data: bytes) -> bytes:
    """Without zeros before the end marker. Two stay, since they may be the scan's own."""
    scans = data[: data.find(_END_OF_IMAGE, data.find(b"\xff\xda"))].rstrip(b"\xff")
    return scans[: len(scans.rstrip(b"\0")) + 2] + _END_OF_IMAGE
