"""Reads a JPEG's scans to their end, and refuses whatever libjpeg-turbo finds wrong in them."""

import re
from collections.abc import Iterator

import simplejpeg

from actors.blocks.failures import BadSample
from actors.core import regions
from actors.core.regions import Encoded, Status

_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
_START_OF_SCAN, _HUFFMAN_TABLES, _ARITHMETIC_FRAME = 0xDA, 0xC4, 0xC9
# Tables, frames and the restart interval.
_NEEDED_SEGMENTS = frozenset({*range(0xC0, 0xD0), _START_OF_SCAN, 0xDB, 0xDD})
_SEQUENTIAL_FRAMES = frozenset({0xC0, 0xC1, _ARITHMETIC_FRAME})
LOSSLESS_FRAMES = frozenset({0xC3, 0xCB})
"""The frame markers of lossless JPEGs, which libjpeg-turbo cannot decode at a smaller scale."""
_ALL_COEFFICIENTS = b"\x00\x3f\x00"
_END_OF_IMAGE = b"\xff\xd9"
_SECTOR = bytes(512)
_END_OF_SCAN, _PADDING = re.compile(rb"\xff[\xd9\xda]"), re.compile(rb"\0*\xff+[^\0\xff]")
_END_OF_BLOCK, _USUAL_FIRST_SYMBOL = 0, 1
_WARNING = re.compile("corrupt JPEG data|premature end|inconsistent progression", re.IGNORECASE)


def check(data: Encoded) -> None:
    """Raises `BadSample` for a damaged scan.

    Two things that libjpeg-turbo warns of change no pixel, and pass: oddities in the header, and
    zeros that pad a complete scan.
    """
    scan_at = max((end for _, _, end in _header(data)), default=0)
    check_for_lost_sector(data, scan_at)
    if regions.check(data) is Status.OK:
        return
    plain, is_lossless = _with_plain_header(data, scan_at)
    if (damage := _damage(plain, is_lossless)) and _damage(_unpadded(plain), is_lossless):
        raise BadSample(f"decoding failed: {damage}")


def check_for_lost_sector(data: Encoded, scan_at: int) -> None:
    """Raises `BadSample` for 512 zeros in a sequential scan, which may decode without a warning.

    Zero bits repeat the first symbol of a Huffman table. If that symbol ends a block, they are a
    flat area. Otherwise they give all coefficients of many blocks one value, as no picture does.
    """
    if b"\0\0" not in bytes(data[scan_at :: len(_SECTOR) // 2]):
        return
    if (start := bytes(data).find(_SECTOR, scan_at)) < 0:
        return
    if _PADDING.match(data, start) or _END_OF_SCAN.search(data, scan_at, start):
        return
    if _first_luma_symbol(data) not in (None, _END_OF_BLOCK):
        raise BadSample(f"the JPEG is damaged: the sector from byte {start:,} is all zeros")


def _first_luma_symbol(data: Encoded) -> int | None:
    """Returns the first symbol in the AC table of the first scan's first component.

    The result is None unless the file is sequential and Huffman-coded.
    """
    first_symbols, is_sequential = {}, False
    for marker, start, end in _header(data):
        is_sequential |= marker in _SEQUENTIAL_FRAMES - {_ARITHMETIC_FRAME}
        at = start + 4
        while marker == _HUFFMAN_TABLES and at + 17 < min(end, len(data)):
            first_symbols[data[at]] = data[at + 17]
            at += 17 + sum(data[at + 1 : at + 17])
        if marker == _START_OF_SCAN and is_sequential:
            return first_symbols.get(0x10 | data[at + 2] & 15, _USUAL_FIRST_SYMBOL)
    return None


def _header(data: Encoded) -> Iterator[tuple[int, int, int]]:
    """Returns each segment's marker, start and end, up to the first scan's header."""
    marker, at = 0, 2
    while marker != _START_OF_SCAN and (segment := _SEGMENT.search(data, at)):
        marker = segment[1][0]
        at = segment.start() + 2 + int.from_bytes(segment[2])
        yield marker, segment.start(), at


def _damage(data: bytes, is_lossless: bool) -> str | None:
    """Returns libjpeg's warning about damage. Its errors are left for the decoder to report."""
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


def _with_plain_header(data: Encoded, scan_at: int) -> tuple[bytes, bool]:
    """Returns the file without what causes harmless warnings, and whether it is lossless."""
    kept, markers = bytearray(b"\xff\xd8"), set[int]()
    for marker, start, end in _header(data):
        if marker in _NEEDED_SEGMENTS:
            markers.add(marker)
            kept += data[start:end]
    if markers & _SEQUENTIAL_FRAMES:  # some phones write zeros here, and no decoder reads them
        kept[-3:] = _ALL_COEFFICIENTS
    return b"".join([kept, data[scan_at:]]), bool(markers & LOSSLESS_FRAMES)


def _unpadded(data: bytes) -> bytes:
    """Removes zeros before the end marker. Two stay, since they may be the scan's own."""
    scans = data[: data.find(_END_OF_IMAGE, data.find(b"\xff\xda"))].rstrip(b"\xff")
    return scans[: len(scans.rstrip(b"\0")) + 2] + _END_OF_IMAGE
