"""Decodes a crop of an 8-bit JPEG, with the compiled core or with libjpeg-turbo."""

import re
from dataclasses import dataclass

import numpy as np
import simplejpeg

from actors.blocks.failures import BadSample, check_size
from actors.codecs import jpeg_damage, tiles
from actors.codecs.exif import read_orientation, swaps_axes, turn_upright
from actors.codecs.own_pillow import Image
from actors.codecs.pillow import decode_with_pillow
from actors.core import regions
from actors.operations import Crop
from actors.process import memory

_END_OF_IMAGE = b"\xff\xd9"
# A memoryview has no `find`.
_find_marker, _find_end = re.compile(b"\xff").search, re.compile(_END_OF_IMAGE).search
_START_OF_SCAN, _RESTART_INTERVAL, _APP1 = 0xDA, 0xDD, 0xE1
_SEQUENTIAL_FRAMES = frozenset({0xC0, 0xC1})
_PROGRESSIVE_FRAME = 0xC2
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_LENGTHLESS_MARKERS = frozenset({0x00, 0x01, *range(0xD0, 0xD9)})
# Chroma upsampling reads the next chroma row, so rows just above a cut would change.
_UPSAMPLING_MARGIN = 4
_LEAST_SIDE_TO_SHRINK = 16
_SURELY_SMALL = 1 << 24


@dataclass(slots=True)
class Jpeg:
    data: tiles.Encoded
    height: int
    width: int
    orientation: int
    components: int
    frame_at: int
    scan_header_at: int
    scan_at: int
    restart_interval: int = 0
    """The interval in coded units, if the image is upright and in one scan."""
    is_checked: bool = False
    """Whether it has a pack's checksum, so that damage outside a crop need not be looked for."""

    @property
    def exif_orientation(self) -> int:
        return self.orientation

    @property
    def is_plain(self) -> bool:
        """Whether every decoder reads it alike: it is upright, Huffman-coded and not CMYK."""
        frame = self.data[self.frame_at + 1]
        return self.orientation == 1 and self.components in (1, 3) and frame <= _PROGRESSIVE_FRAME

    def decode(self, crop: Crop, shrink: int = 1) -> np.ndarray:
        """Returns a part of the upright image, with the pixels of a full decode.

        With a `shrink` of 2, 4 or 8, the result may be smaller by that factor. Damage anywhere in
        the file is a `BadSample`.
        """
        shrink = 1 if self.data[self.frame_at + 1] in jpeg_damage.LOSSLESS_FRAMES else shrink
        if shrink == 1:
            region = regions.decode(self.data, crop, self.is_checked, self.orientation)
            if region is not None:
                return region
        part = self._part_around(crop, _UPSAMPLING_MARGIN * shrink)
        pixels = None if self.components == 4 else self._with_libjpeg(part, shrink)
        top, left = crop.top - part.area.top, crop.left - part.area.left
        if pixels is None:
            # Pillow takes harmless warnings and rare subsampling, and defines CMYK's conversion.
            # Damage is told from those on the way.
            pixels = decode_with_pillow(self.data, exif=False)
            top, left, shrink = crop.top, crop.left, 1
        rows = slice(round(top / shrink), round((top + crop.height) / shrink))
        columns = slice(round(left / shrink), round((left + crop.width) / shrink))
        return turn_upright(pixels, self.orientation)[rows, columns]

    def check(self) -> None:
        """Raises the `BadSample` that `decode` would, in the least time."""
        if not self.is_checked and regions.check(self.data) is not regions.Status.OK:
            self.decode(Crop(0, 0, 1, 1), shrink=8)

    @property
    def _stored_area(self) -> Crop:
        return Crop(0, 0, *(self.height, self.width)[:: -1 if swaps_axes(self.orientation) else 1])

    def _part_around(self, crop: Crop, margin: int) -> tiles.Part:
        if self.is_checked and (part := tiles.cut(self, crop, margin)):
            return part
        return tiles.Part(self.data, self._stored_area)

    def _with_libjpeg(self, part: tiles.Part, shrink: int) -> np.ndarray | None:
        height, width = -(-part.area.height // shrink), -(-part.area.width // shrink)
        # libjpeg takes the smallest scale that fits, which for a tiny image is not this one.
        if shrink > 1 and max(part.area.height, part.area.width) < _LEAST_SIDE_TO_SHRINK:
            return None
        least = {"min_height": height, "min_width": width} if shrink > 1 else {}
        pixels = np.empty((height, width, 3), np.uint8)
        try:
            simplejpeg.decode_jpeg(part.data, "RGB", buffer=pixels, strict=True, **least)
        except (ValueError, KeyError):
            return None
        return pixels


def read_jpeg_header(data: tiles.Encoded, *, exif: bool) -> Jpeg:
    """Reads the header, and finds the damage that shows without decoding, such as a missing end."""
    frame_at, at, orientation, restarts = _walk_segments(data, exif)
    precision, components = data[frame_at + 4], data[frame_at + 9]
    height = data[frame_at + 5] << 8 | data[frame_at + 6]
    width = data[frame_at + 7] << 8 | data[frame_at + 8]
    check_size(height, width)
    # Searched from the scan on: a thumbnail in the header has an end marker of its own.
    if data[-2:] != _END_OF_IMAGE and not _find_end(data, at):
        raise BadSample("the JPEG is cut short: it has no end marker")
    if precision != 8:
        raise BadSample(f"it is a {precision}-bit JPEG, and only 8-bit ones can be decoded")
    one_scan = data[frame_at + 1] in _SEQUENTIAL_FRAMES and data[at + 4] == components
    if height * width > _SURELY_SMALL:
        beside = 3.0 if orientation != 1 else 0
        beside = beside if one_scan else max(beside, _coefficient_bytes(data, frame_at))
        memory.need(len(data) + int(height * width * (3 + beside)))
    if swaps_axes(orientation):
        height, width = width, height
    scan_at = at + 2 + (data[at + 2] << 8 | data[at + 3])
    jpeg = Jpeg(data, height, width, orientation, components, frame_at, at, scan_at)
    if restarts and one_scan and orientation == 1:
        jpeg.restart_interval, jpeg.is_checked = restarts, tiles.has_checksum(data, at)
    if not jpeg.is_checked:
        jpeg_damage.check_for_lost_sector(data, scan_at)
    return jpeg


def _walk_segments(data: tiles.Encoded, exif: bool) -> tuple[int, int, int, int]:
    """Returns where the frame's and the scan's headers lie, the orientation and the interval."""
    frame_at, orientation, restarts = 0, 0, 0
    at, last = 2, len(data) - 10
    while True:
        if at <= last and data[at] != 0xFF:
            at = found.start() if (found := _find_marker(data, at)) else len(data)
        if at > last:
            raise BadSample("the JPEG is cut short: it ends within its header")
        marker = data[at + 1]
        if marker == _START_OF_SCAN:
            break
        if marker == 0xFF or marker in _LENGTHLESS_MARKERS:
            at += 1
            continue
        end = at + 2 + (data[at + 2] << 8 | data[at + 3])
        if marker in _FRAMES:
            frame_at = at
        elif marker == _RESTART_INTERVAL:
            restarts = int.from_bytes(data[at + 4 : at + 6])
        elif marker == _APP1 and exif and not orientation and data[at + 4 : at + 9] == b"Exif\0":
            orientation = _orientation(bytes(data[at + 4 : end]))
        at = end
    if not frame_at:
        raise BadSample("the JPEG has no frame header")
    return frame_at, at, orientation or 1, restarts


def _coefficient_bytes(data: tiles.Encoded, frame_at: int) -> float:
    """Returns the bytes of coefficients for each pixel, which libjpeg keeps until the last scan."""
    factors = data[frame_at + 11 :][: 3 * data[frame_at + 9] : 3]
    samples = [(factor >> 4) * (factor & 15) for factor in factors]
    return 2 * sum(samples) / max([1, *samples])


def _orientation(segment: bytes) -> int:
    def read_exif() -> Image.Exif:
        tags = Image.Exif()
        tags.load(segment)
        return tags

    return read_orientation(read_exif)
