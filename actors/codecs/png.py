"""What Pillow lets pass in a PNG, or finds only by decoding it."""

import io
import struct
import zlib
from collections.abc import Iterator

from actors.blocks.failures import BadSample
from actors.codecs.exif import ORIENTATION_TAG
from actors.codecs.own_pillow import Image, PngImagePlugin
from actors.core.regions import Encoded

_CHUNK_HEAD = struct.Struct(">I4s")
_SIGNATURE_BYTES, _HEADER_END = 8, 33
_METADATA = frozenset({b"eXIf", b"tEXt", b"zTXt", b"iTXt"})
_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
# Adam7: each pass's first column and row, and its steps across and down.
_PASSES = [
    (0, 0, 8, 8),
    (4, 0, 8, 8),
    (0, 4, 4, 8),
    (2, 0, 4, 4),
    (0, 2, 2, 4),
    (1, 0, 2, 2),
    (0, 1, 1, 2),
]
_STEP = 1 << 14  # which inflates to 17 MB at most


def _chunks(data: Encoded) -> Iterator[tuple[bytes, int, int]]:
    """Returns each one's type, start and end."""
    at = _SIGNATURE_BYTES
    while at + _CHUNK_HEAD.size <= len(data):
        length, kind = _CHUNK_HEAD.unpack_from(data, at)
        if kind == b"IEND":
            return
        yield kind, at, (at := at + length + 12)
    raise BadSample("the PNG is cut short: it has no end chunk")


def metadata(data: Encoded) -> bytes:
    """Returns the chunks that may hold an orientation, also those after the pixels."""
    return b"".join(data[start:end] for kind, start, end in _chunks(data) if kind in _METADATA)


def content_of(data: Encoded, wanted: bytes) -> bytes:
    """Returns that of the first chunk of this type, or nothing."""
    found = (data[start + 8 : end - 4] for kind, start, end in _chunks(data) if kind == wanted)
    return bytes(next(found, b""))


def exif_in(data: Encoded, chunks: bytes) -> Image.Exif:
    no_pixels = b"".join([data[:_HEADER_END], chunks, _chunk(b"IDAT", b"")])
    return Image.Image.getexif(PngImagePlugin.PngImageFile(io.BytesIO(no_pixels)))


def with_orientation(data: bytes, orientation: int) -> bytes:
    exif = Image.Exif()
    exif[ORIENTATION_TAG] = orientation
    tags = _chunk(b"eXIf", exif.tobytes().removeprefix(b"Exif\0\0"))
    return data[:_HEADER_END] + tags + data[_HEADER_END:]


def _chunk(kind: bytes, content: bytes) -> bytes:
    return len(content).to_bytes(4) + kind + content + zlib.crc32(kind + content).to_bytes(4)


def check_checksums(data: Encoded) -> None:
    """Checks every chunk, since Pillow tests only those before the pixels."""
    whole = memoryview(data)
    for kind, start, end in _chunks(data):
        stated = int.from_bytes(whole[end - 4 : end])
        if kind == b"IDAT" and zlib.crc32(whole[start + 4 : end - 4]) != stated:
            raise BadSample("the PNG is damaged: its pixels do not match their checksum")


def check_rows(data: Encoded, image: Image.Image) -> None:
    """Refuses a decoded image whose data ended early, where Pillow leaves zeros."""
    width, height, depth, colour, interlaced = struct.unpack_from(">IIBBxxB", data, 16)
    if not interlaced and any(image.crop((0, height - 1, width, height)).tobytes()):
        return
    wanted, found, stream = 0, 0, zlib.decompressobj()
    for left, top, across, down in _PASSES if interlaced else [(0, 0, 1, 1)]:
        if bits := len(range(left, width, across)) * depth * _CHANNELS[colour]:
            wanted += len(range(top, height, down)) * (1 + (bits + 7) // 8)
    for kind, start, end in _chunks(data):
        for at in range(start + 8, end - 4, _STEP) if kind == b"IDAT" else ():
            found += len(stream.decompress(data[at : min(at + _STEP, end - 4)], wanted - found))
            if found == wanted:
                return
    raise BadSample(f"the PNG is cut short: it holds {100 * found // wanted}% of its rows")
