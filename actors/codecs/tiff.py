"""Finds the damage in a TIFF that Pillow lets pass, and names the tags that decoding needs."""

import zlib
from typing import Any

from actors.blocks.failures import BadSample
from actors.codecs import jpeg_damage
from actors.core.regions import Encoded

STARTS = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
BITS_PER_SAMPLE, PHOTOMETRIC, MAX_SAMPLE_VALUES = 258, 262, (281, 341)
_WIDTH, _LENGTH, _JPEG_TABLES = 256, 257, 347
SAMPLES_PER_PIXEL, PLANAR = 277, 284
_STRIP_OFFSETS, _ROWS_PER_STRIP, _STRIP_BYTES = 273, 278, 279
_TILE_WIDTH, _TILE_LENGTH, _TILE_OFFSETS, _TILE_BYTES = 322, 323, 324, 325
_YCBCR = 6
_STEP = 1 << 14  # which inflates to 17 MB at most


def strip_rows(tags: Any) -> int:
    """Returns the height of a strip or a tile."""
    return int(tags.get(_TILE_LENGTH) or tags.get(_ROWS_PER_STRIP) or tags[_LENGTH])


def check_cover(image: Any) -> None:
    """Refuses an image whose strips do not cover it, where Pillow would leave zeros."""
    boxes = (tile.extents or (0, 0, *image.size) for tile in image.tile)
    if sum((b[2] - b[0]) * (b[3] - b[1]) for b in boxes) < image.width * image.height:
        raise BadSample("the TIFF is cut short: its strips do not cover it")


def check_strips(data: Encoded, image: Any) -> None:
    """Reads each compressed strip to its end. libtiff stops as soon as it has enough bytes."""
    tags, compression = image.tag_v2, image.info["compression"]
    offsets = tags.get(_TILE_OFFSETS) or tags.get(_STRIP_OFFSETS, ())
    counts = tags.get(_TILE_BYTES) or tags.get(_STRIP_BYTES, ())
    sizes, whole = _strip_sizes(tags), memoryview(data)
    has_whole_rows = tags.get(PHOTOMETRIC) != _YCBCR  # whose chroma may be subsampled
    for at, count in dict(zip(offsets, counts, strict=False)).items():
        strip = whole[at : at + count]
        if compression == "jpeg":
            tables = tags.get(_JPEG_TABLES)
            jpeg_damage.check(tables[:-2] + strip[2:] if tables else strip)
        elif "deflate" in compression and not _inflates(strip, max(sizes)):
            raise BadSample("the TIFF is damaged: a strip does not end where it should")
        elif compression == "packbits" and has_whole_rows and _unpacked_size(strip) not in sizes:
            raise BadSample("the TIFF is damaged: a strip does not fit its rows")


def _strip_sizes(tags: Any) -> tuple[int, int]:
    """Returns the unpacked bytes of a full strip or tile, and those of the last strip."""
    samples = 1 if tags.get(PLANAR) == 2 else tags.get(SAMPLES_PER_PIXEL, 1)
    bits = (tags.get(_TILE_WIDTH) or tags[_WIDTH]) * samples * tags.get(BITS_PER_SAMPLE, (1,))[0]
    rows, row_bytes = strip_rows(tags), -(-bits // 8)
    return rows * row_bytes, ((tags[_LENGTH] - 1) % rows + 1) * row_bytes


def _inflates(strip: memoryview, most: int) -> bool:
    """Whether the strip inflates to at most `most` bytes. A wrong checksum is a `zlib.error`."""
    stream, size = zlib.decompressobj(), 0
    for at in range(0, len(strip), _STEP):
        size += len(stream.decompress(strip[at : at + _STEP]))
        if stream.eof or size > most:
            break
    return stream.eof and size <= most


def _unpacked_size(strip: memoryview) -> int:
    """Returns the size of a PackBits strip once it is unpacked."""
    at = 0
    size = 0
    last = len(strip) - 1
    while at < last:
        if (head := strip[at]) < 128:
            at, size = at + head + 2, size + head + 1
        elif head > 128:
            at, size = at + 2, size + 257 - head
        else:
            at += 1
    return size
