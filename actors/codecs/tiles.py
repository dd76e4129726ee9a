"""Cuts a smaller JPEG out of one whose restart markers divide every row of blocks alike.

What lies between two markers depends on nothing else, so a rectangle of such tiles, behind the
same header with another size, decodes to the same pixels.
"""

from typing import NamedTuple, Protocol

import numpy as np
import xxhash

from actors.core.regions import Encoded
from actors.operations import Crop

_RESTARTS, _END_OF_IMAGE = bytes(range(0xD0, 0xD8)), b"\xd9"
# libjpeg upsamples the chroma of a very narrow image in another way.
_LEAST_WIDTH = 16
# An APP15 segment with our name, the segment's version, and a checksum of 8 bytes.
_CHECKSUM_START = b"\xff\xef\x00\x12ingest\0\1"
_CHECKSUM_BYTES = len(_CHECKSUM_START) + 8


class JpegHeader(Protocol):
    data: Encoded
    height: int
    width: int
    components: int
    frame_at: int
    scan_at: int
    restart_interval: int


class Part(NamedTuple):
    data: Encoded
    area: Crop


def with_checksum(data: bytes, at: int) -> bytes:
    """Marks a file as sound, with a checksum before the scan's header, which starts at `at`."""
    return data[:at] + _checksum_segment(data[:at], data[at:]) + data[at:]


def has_checksum(data: Encoded, at: int) -> bool:
    """Whether `with_checksum` wrote the file, and nothing in it has changed since."""
    start, whole = max(at - _CHECKSUM_BYTES, 0), memoryview(data)
    if whole[start : at - 8] != _CHECKSUM_START:
        return False
    return whole[start:at] == _checksum_segment(whole[:start], whole[at:])


def _checksum_segment(before: Encoded, after: Encoded) -> bytes:
    return _CHECKSUM_START + xxhash.xxh3_64_digest(after, xxhash.xxh3_64_intdigest(before))


def block_size(jpeg: JpegHeader) -> tuple[int, int]:
    """Returns the height and width of a coded unit."""
    if jpeg.components == 1:
        return 8, 8
    factors = jpeg.data[jpeg.frame_at + 11 : jpeg.frame_at + 10 + 3 * jpeg.components : 3]
    return 8 * max(f & 15 for f in factors), 8 * max(f >> 4 for f in factors)


def cut(jpeg: JpegHeader, crop: Crop, margin: int) -> Part | None:
    """Cuts out the tiles of a crop, or returns None if the file is not tiled as its header says."""
    height, width = block_size(jpeg)
    if not height * width or (blocks := -(-jpeg.width // width)) % jpeg.restart_interval:
        return None
    across, width = blocks // jpeg.restart_interval, width * jpeg.restart_interval
    scan = np.frombuffer(jpeg.data, np.uint8)[jpeg.scan_at :]
    (escapes,) = (scan[:-1] == 0xFF).nonzero()
    codes = scan[1:].take(escapes)
    count = across * -(-jpeg.height // height)
    markers = (codes != 0).nonzero()[0][:count]
    if codes.take(markers).tobytes() != _markers(count):
        return None
    top, bottom = _tiles(crop.top - margin, crop.top + crop.height + margin, jpeg.height, height)
    first = min(crop.left - margin, jpeg.width - _LEAST_WIDTH)
    left, right = _tiles(first, crop.left + crop.width + margin, jpeg.width, width)
    edges = np.concatenate(([-2], escapes.take(markers))) + (jpeg.scan_at + 2)
    starts, stops = (e.reshape(-1, across)[top:bottom, left:right] for e in (edges[:-1], edges[1:]))
    whole = memoryview(jpeg.data)
    spans = zip(starts[:, 0].tolist(), stops[:, -1].tolist(), strict=True)
    data = bytearray().join([whole[: jpeg.scan_at], *(whole[start:stop] for start, stop in spans)])
    ends = (stops - starts).cumsum()
    np.frombuffer(data, np.uint8)[jpeg.scan_at - 1 :].put(ends, memoryview(_markers(len(ends))))
    top, left = top * height, left * width
    area = Crop(
        top, left, min(bottom * height, jpeg.height) - top, min(right * width, jpeg.width) - left
    )
    data[jpeg.frame_at + 5 : jpeg.frame_at + 9] = area.height.to_bytes(2) + area.width.to_bytes(2)
    return Part(data, area)


def _markers(count: int) -> bytes:
    """Returns the markers that end `count` tiles."""
    return (_RESTARTS * (count // 8 + 1))[: count - 1] + _END_OF_IMAGE


def _tiles(start: int, stop: int, whole: int, tile: int) -> tuple[int, int]:
    return max(start, 0) // tile, -(-min(stop, whole) // tile)
