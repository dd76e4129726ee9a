"""8-bit JPEG through libjpeg-turbo, stopping below the last row that is needed."""

import re
from dataclasses import dataclass

import numpy as np
import simplejpeg
from PIL import Image

from actors.failures import BadSample
from actors.images.geometry import check_size, read_orientation, swaps_axes, turn_upright
from actors.images.pillow import decode_with_pillow

_END_OF_IMAGE = b"\xff\xd9"
_START_OF_SCAN, _RESTART_INTERVAL, _APP1 = 0xDA, 0xDD, 0xE1
_SEQUENTIAL_FRAMES = frozenset({0xC0, 0xC1})
_PROGRESSIVE_FRAME = 0xC2
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_LENGTHLESS_MARKERS = frozenset({0x00, 0x01, *range(0xD0, 0xD9)})
# Chroma upsampling reads the next chroma row, so rows just above a cut would change.
_UPSAMPLING_MARGIN = 4
_STOPPED_EARLY = "extraneous bytes before marker 0xd9"
# After these warnings libjpeg makes pixels up.
_LOST_DATA = re.compile("premature end|bad huffman|bad arithmetic|instead of RST", re.IGNORECASE)


@dataclass(slots=True)
class Jpeg:
    data: bytearray
    height: int
    """Of the upright image, like `width`."""
    width: int
    orientation: int
    components: int
    frame_at: int
    can_stop_early: bool

    @property
    def is_plain(self) -> bool:
        """Upright, Huffman-coded, grey or colour: what every decoder reads alike."""
        frame = self.data[self.frame_at + 1]
        return self.orientation == 1 and self.components in (1, 3) and frame <= _PROGRESSIVE_FRAME

    def decode(self, rows: int) -> np.ndarray:
        """At least the top `rows` rows of the upright image, equal to those of a full decode."""
        height, width = self.height, self.width
        if swaps_axes(self.orientation):
            height, width = width, height
        data = self.data
        stop_early = self.can_stop_early and rows + _UPSAMPLING_MARGIN < height
        if stop_early:
            # libjpeg stops at the height in the header, and has no other switch for it here.
            height = rows + _UPSAMPLING_MARGIN
            data = data.copy()
            data[self.frame_at + 5 : self.frame_at + 7] = height.to_bytes(2)
        pixels = np.empty((height, width, 3), np.uint8)
        complete = True
        try:
            simplejpeg.decode_jpeg(data, "RGB", buffer=pixels, strict=True)
        except (ValueError, KeyError) as error:
            if _LOST_DATA.search(str(error)):
                raise BadSample(f"decoding failed: {error}") from None
            complete = stop_early and _STOPPED_EARLY in str(error)
        # Pillow takes harmless warnings and rare subsampling, and defines CMYK's conversion.
        if not complete or self.components == 4:
            pixels = decode_with_pillow(self.data, exif=False)
        return turn_upright(pixels, self.orientation)


def read_jpeg_header(data: bytearray, *, exif: bool) -> Jpeg:
    """Also checks that the file is whole, which a decode that stops early would not notice."""
    frame_at, orientation, restarts = 0, 0, False
    at = 2
    while True:
        at = data.find(0xFF, at)
        if at < 0 or at + 10 > len(data):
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
            restarts = True
        elif marker == _APP1 and exif and not orientation and data.startswith(b"Exif\0", at + 4):
            orientation = _orientation(bytes(data[at + 4 : end]))
        at = end
    if not frame_at:
        raise BadSample("the JPEG has no frame header")
    precision, components = data[frame_at + 4], data[frame_at + 9]
    height = data[frame_at + 5] << 8 | data[frame_at + 6]
    width = data[frame_at + 7] << 8 | data[frame_at + 8]
    check_size(height, width)
    # Searched from the scan on: a thumbnail in the header has an end marker of its own.
    if data.rfind(_END_OF_IMAGE, at) < 0:
        raise BadSample("the JPEG is cut short: it has no end marker")
    if precision != 8:
        raise BadSample(f"it is a {precision}-bit JPEG, and only 8-bit ones can be decoded")
    orientation = orientation or 1
    one_scan = data[frame_at + 1] in _SEQUENTIAL_FRAMES and data[at + 4] == components
    if swaps_axes(orientation):
        height, width = width, height
    can_stop_early = one_scan and not restarts and orientation == 1
    return Jpeg(data, height, width, orientation, components, frame_at, can_stop_early)


def _orientation(segment: bytes) -> int:
    def read_exif() -> Image.Exif:
        tags = Image.Exif()
        tags.load(segment)
        return tags

    return read_orientation(read_exif)
