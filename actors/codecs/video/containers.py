"""What FFmpeg does not tell of a container: whether it is whole, and where a packet's bytes lie."""

from typing import BinaryIO

import numpy as np

from actors.blocks.failures import BadSample

_TRANSPORT_BYTES, _SYNC, _CHECKED_UNITS = 188, 0x47, 256
_EBML, _SEGMENT, _CLUSTER = map(bytes.fromhex, ("1a45dfa3", "18538067", "1f43b675"))
_IN_A_CLUSTER = {*map(bytes.fromhex, ("a3", "a0", "e7", "a7", "ab", "af", "5854", "ec", "bf"))}
"""Matroska's blocks, their times and places, padding and checksums."""
_PREFIX_BYTES = {192: 4}
"""Blu-ray's transport packets start with a timestamp."""
_UNKNOWN_LENGTHS = bytes(4), b"\xff" * 4
"""What an AVI that was written to a pipe has in place of its length."""
_MOST_PARTS = 10_000_000
_MOST_HEADER_BYTES, _COMPARED_BYTES = 32, 64


def peek(file: BinaryIO, offset: int, length: int) -> bytes:
    """Reads without moving the position, on which FFmpeg relies."""
    position = file.tell()
    file.seek(offset)
    data = file.read(length)
    file.seek(position)
    return data


def check_whole(file: BinaryIO, size: int) -> None:
    """Refuses a file whose parts do not fit together. FFmpeg would play what is left."""
    if not size:
        raise BadSample("the file is empty")
    end = _matroska_end(file, size) if peek(file, 0, 4) == _EBML else _end_of_parts(file, size)
    if end > size:
        raise BadSample(f"it is cut short or damaged: it ends at byte {size:,}, not {end:,}")


def _end_of_parts(file: BinaryIO, size: int) -> int:
    """Returns where the outermost boxes of an MP4 or chunks of an AVI claim to end."""
    at = 0
    for _ in range(_MOST_PARTS):
        head, length = peek(file, at, 16) if at < size else b"", 0
        if head[4:8] in (b"ftyp", b"moov", b"mdat", b"moof", b"free", b"wide", b"sidx", b"uuid"):
            length = int.from_bytes(head[8:16] if head[:4] == b"\0\0\0\1" else head[:4])
        elif head[:4] == b"RIFF" and head[4:8] not in _UNKNOWN_LENGTHS:
            length = 8 + int.from_bytes(head[4:8], "little")
        if not length:
            break
        at += length
    return at


def _matroska_end(file: BinaryIO, size: int) -> int:
    """Walks from block to block, and returns where the last element claims to end."""
    at, end = 0, size
    for _ in range(_MOST_PARTS):
        if not at < end <= size:
            break
        head = peek(file, at, 12).ljust(12, b"\x80")
        name = head[: 9 - head[0].bit_length()]
        if (len(name) != 4 and name not in _IN_A_CLUSTER) or not head[len(name)]:
            raise BadSample(f"it is damaged at byte {at:,}")
        digits = 9 - head[len(name)].bit_length()
        unknown = (1 << 7 * digits) - 1
        length = int.from_bytes(head[len(name) :][:digits]) & unknown
        at += len(name) + digits
        if name == _SEGMENT and length != unknown:
            end = at + length
        at += 0 if name in (_SEGMENT, _CLUSTER) else length
    return max(at, end)


def offset_of(file: BinaryIO, position: int | None, data: bytes) -> int:
    """Finds a packet's bytes, which some containers put after a small header."""
    wanted = data[:_COMPARED_BYTES]
    nearby = b"" if position is None else peek(file, position, _MOST_HEADER_BYTES + len(wanted))
    if position is None or (at := nearby.find(wanted)) < 0:
        raise BadSample(
            "its container compresses or splits the packets; copy them into an MP4 with "
            "`ffmpeg -c copy`"
        )
    return position + at


def transport_unit(file: BinaryIO, position: int, size: int) -> int:
    """Returns the size of the MPEG-TS packets that fill the file from this position on."""

    def are_packets(start: int, unit: int) -> bool:
        return {*peek(file, start, _CHECKED_UNITS * unit)[_PREFIX_BYTES.get(unit, 0) :: unit]} == {
            _SYNC
        }

    unit = next((one for one in (192, 204) if are_packets(position, one)), _TRANSPORT_BYTES)
    for start in range(position, size, _CHECKED_UNITS * unit):
        if not are_packets(start, unit):
            raise BadSample(f"it is damaged after byte {start:,}")
    if (size - position) % unit:
        raise BadSample("it is cut short: it ends within a transport packet")
    return unit


def transport_payload(data: bytes | memoryview, stream_id: int, unit: int) -> np.ndarray:
    """Returns one stream's bytes out of MPEG-TS packets, without any headers."""
    units = np.frombuffer(data, np.uint8, len(data) // unit * unit).reshape(-1, unit)
    rows = units[:, _PREFIX_BYTES.get(unit, 0) :][:, :_TRANSPORT_BYTES]
    ids = (rows[:, 1].astype(int) & 0x1F) << 8 | rows[:, 2]
    rows = rows[(ids == stream_id) & (rows[:, 3] & 0x10 > 0)]
    starts = np.where(rows[:, 3] & 0x20, 5 + rows[:, 4].astype(int), 4)
    # The first of a group has a further header, whose ninth byte gives the rest of its length.
    firsts = np.flatnonzero((rows[:, 1] & 0x40 > 0) & (starts + 8 < _TRANSPORT_BYTES))
    starts[firsts] += 9 + rows[firsts, starts[firsts] + 8].astype(int)
    return rows[np.arange(_TRANSPORT_BYTES) >= starts[:, None]]
