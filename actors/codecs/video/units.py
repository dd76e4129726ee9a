"""What the headers within a packet say, above all in H.264 and HEVC. Nothing is decoded."""

from collections.abc import Iterator
from typing import NamedTuple

_START_CODE = b"\0\0\1"
_ZEROS = bytes(16)
"""A slice that holds this is damaged, since none has even three zeros in a row."""
_MANY_ZEROS = bytes(512)
_FIRST_BITS = {"vp9": (0xC0, 0x80), "av1": (0x83, 0x02)}
"""A mask for a packet's first byte, and the bits that it leaves."""


class Facts(NamedTuple):
    is_plain: bool = True
    """Whether it is one whole picture, without signs of damage."""
    is_reference: bool = True
    """Whether later pictures of its temporal layer may depend on it."""
    layer: int = 0
    is_fresh_start: bool = True
    """Whether it is of a type at which a decoder can always start."""
    has_parameters: bool = False


def facts_of(codec: str, extradata: bytes, data: bytes) -> Facts:
    if codec in _FIRST_BITS:
        mask, bits = _FIRST_BITS[codec]
        return Facts(is_plain=data[0] & mask == bits and _MANY_ZEROS not in data)
    if codec not in ("h264", "hevc"):
        return Facts()
    is_hevc, length_bytes = codec == "hevc", 0
    if extradata[:1] == b"\1" and len(extradata) > (at := 21 if is_hevc else 4):
        length_bytes = 1 + extradata[at] % 4
    pictures = layer = 0
    is_reference = is_fresh_start = has_parameters = False
    for start, end in _prefixed(data, length_bytes) if length_bytes else _delimited(data):
        if end > len(data) or end == start or data[start] >> 7:
            return Facts(is_plain=False)
        kind = data[start] >> 1 if is_hevc else data[start] & 31
        has_parameters |= kind == (33 if is_hevc else 7)
        if not (kind < 32 if is_hevc else kind in (1, 5)):
            is_reference |= kind in ((32, 33, 34, 36, 37) if is_hevc else (7, 8, 10, 11))
            continue
        if end < start + 3 or data.find(_ZEROS, start, end) >= 0:
            return Facts(is_plain=False)
        pictures += data[start + 1 + is_hevc] >> 7  # the bit that marks a picture's first slice
        if is_hevc:
            is_reference |= kind > 14 or kind % 2 == 1
            is_fresh_start = 16 <= kind <= 21
            layer = data[start + 1] & 7
        else:
            is_reference |= data[start] >> 5 > 0
            is_fresh_start = kind == 5
    return Facts(pictures == 1, is_reference, layer, is_fresh_start, has_parameters)


def _prefixed(data: bytes, length_bytes: int) -> Iterator[tuple[int, int]]:
    end = 0
    while end < len(data):
        start = end + length_bytes
        end = start + int.from_bytes(data[end:start])
        yield start, end


def _delimited(data: bytes) -> Iterator[tuple[int, int]]:
    end = data.find(_START_CODE)
    while end >= 0:
        start, end = end + 3, data.find(_START_CODE, end + 3)
        yield start, len(data) if end < 0 else end
