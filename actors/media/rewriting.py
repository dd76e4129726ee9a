"""Makes an image file quicker to decode: in tiles without loss, or smaller."""

import io
import subprocess

import numpy as np
from PIL import Image

from actors.media import Jpeg, open_picture, tiles
from actors.media.label_maps import decode_label_map
from actors.operations import Crop
from actors.operations.mappings import nearest_taps

# Narrower tiles cost more in markers than they save in pixels.
_WIDEST_TILE = 48
_LEAST_PIXELS = 160 * 160
_QUALITY = 95
_SECONDS = 120


def rewrite(
    image: bytes, label_map: bytes | None, jpegtran: str | None, max_side: int | None
) -> tuple[bytes, bytes | None]:
    """Raises `BadSample` for a file that does not decode."""
    picture = open_picture(image, exif=True)
    pixels = picture.decode(Crop(0, 0, picture.height, picture.width))
    if max_side and max(pixels.shape[:2]) > max_side:
        small = Image.fromarray(pixels).resize(_within(pixels, max_side), Image.Resampling.LANCZOS)
        if label_map is not None:
            label_map = _shrunk_map(decode_label_map(bytearray(label_map), exif=True), max_side)
        image = _saved(small, "JPEG" if isinstance(picture, Jpeg) else "PNG")
        return rewrite(image, label_map, jpegtran, None)
    if jpegtran and isinstance(picture, Jpeg) and picture.is_plain:
        image = _tiled(picture, pixels, jpegtran) or image
    return image, label_map


def _within(pixels: np.ndarray, side: int) -> tuple[int, int]:
    height, width = (max(1, round(n * side / max(pixels.shape[:2]))) for n in pixels.shape[:2])
    return width, height


def _shrunk_map(labels: np.ndarray, side: int) -> bytes:
    width, height = _within(labels, side)
    for axis, length in enumerate((height, width)):
        labels = labels.take(nearest_taps(labels.shape[axis], length, "nearest-exact"), axis)
    return _saved(Image.fromarray(labels), "PNG" if labels.itemsize <= 2 else "TIFF")


def _saved(image: Image.Image, format: str) -> bytes:
    image.save(file := io.BytesIO(), format, **({"quality": _QUALITY} if format == "JPEG" else {}))
    return file.getvalue()


def _tiled(jpeg: Jpeg, pixels: np.ndarray, jpegtran: str) -> bytes | None:
    """None unless the result decodes to the very same pixels."""
    if jpeg.height * jpeg.width < _LEAST_PIXELS:
        return None
    width = tiles.block_size(jpeg)[1]
    blocks = -(-jpeg.width // width)
    interval = max(n for n in range(1, _WIDEST_TILE // width + 1) if blocks % n == 0)
    command = [jpegtran, "-copy", "all", "-optimize", "-restart", f"{interval}B"]
    done = subprocess.run(command, input=jpeg.data, capture_output=True, timeout=_SECONDS)
    if done.returncode:
        return None
    found = open_picture(done.stdout, exif=True)
    is_same = np.array_equal(found.decode(Crop(0, 0, found.height, found.width)), pixels)
    return done.stdout if is_same else None
