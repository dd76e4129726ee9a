"""Reads a PNG's chunks: for a plain label map, and for the damage that Pillow lets pass."""

import io
import re
import struct
import zlib
from collections.abc import Iterator

import numpy as np

from actors.blocks.failures import BadSample
from actors.codecs.exif import ORIENTATION_TAG
from actors.codecs.own_pillow import Image, PngImagePlugin
from actors.core import labels, library
from actors.core.regions import Encoded

_CHUNK_HEAD = struct.Struct(">I4s")
_SIGNATURE_BYTES, _HEADER_END = 8, 33
_METADATA = frozenset({b"eXIf", b"tEXt", b"zTXt", b"iTXt"})
# The header of 8-bit greys or palette indices, without interlacing.
_PLAIN_START = re.compile(
    rb"\x89PNG\r\n\x1a\n\0\0\0\rIHDR(.{4})(.{4})\x08[\0\x03]\0\0\0", re.DOTALL
)
_PLAIN_CHUNKS = re.compile(
    rb"IHDR(PLTE|tRNS|bKGD|gAMA|cHRM|sRGB|pHYs|tIME|tEXt)*(IDAT)+(tIME|tEXt)*"
)
_ORIENTING_TEXT = re.compile(rb"exif|xmp", re.IGNORECASE)
_MOST_PLAIN_PIXELS = 1 << 24  # a larger file may have to be refused for its memory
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
    """Yields each chunk's type, start and end."""
    at = _SIGNATURE_BYTES
    while at + _CHUNK_HEAD.size <= len(data):
        length, kind = _CHUNK_HEAD.unpack_from(data, at)
        if kind == b"IEND":
            return
        yield kind, at, (at := at + length + 12)
    raise BadSample("the PNG is cut short: it has no end chunk")


def plain_values(data: Encoded) -> np.ndarray | None:
    """Decodes a sound, upright PNG of one byte for each pixel. None leaves the file to Pillow."""
    if not (header := _PLAIN_START.match(data)) or not library.load():
        return None
    width, height = map(int.from_bytes, header.groups())
    whole = memoryview(data)
    kinds = []
    packed = []
    try:
        chunks = [*_chunks(data)]
    except BadSample:
        return None
    for kind, start, end in chunks:
        content = whole[start + 8 : end - 4]
        checksum = int.from_bytes(whole[end - 4 : end])
        if zlib.crc32(whole[start + 4 : end - 4]) != checksum:
            return None
        if kind == b"tEXt" and _ORIENTING_TEXT.search(content):
            return None
        kinds.append(kind)
        if kind == b"IDAT":
            packed.append(content)
    if not 0 < height * width <= _MOST_PLAIN_PIXELS or not _PLAIN_CHUNKS.fullmatch(b"".join(kinds)):
        return None
    import deflate  # only label maps need it

    try:
        rows = deflate.zlib_decompress(b"".join(packed), height * (1 + width))
    except deflate.DeflateError:
        return None
    return labels.unfiltered(rows, height, width)


def metadata(data: Encoded) -> bytes:
    """Returns the chunks that may hold an orientation, also those after the pixels."""
    return b"".join(data[start:end] for kind, start, end in _chunks(data) if kind in _METADATA)


def content_of(data: Encoded, wanted: bytes) -> bytes:
    """Returns the content of the first chunk of this type, or no bytes."""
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
    wanted = 0
    found = 0
    stream = zlib.decompressobj()
    for left, top, across, down in _PASSES if interlaced else [(0, 0, 1, 1)]:
        if bits := len(range(left, width, across)) * depth * _CHANNELS[colour]:
            wanted += len(range(top, height, down)) * (1 + (bits + 7) // 8)
    for kind, start, end in _chunks(data):
        for at in range(start + 8, end - 4, _STEP) if kind == b"IDAT" else ():
            found += len(stream.decompress(data[at : min(at + _STEP, end - 4)], wanted - found))
            if found == wanted:
                return
    raise BadSample(f"the PNG is cut short: it holds {100 * found // wanted}% of its rows")
