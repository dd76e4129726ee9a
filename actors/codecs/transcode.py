"""Makes an image file quicker to decode: in tiles without loss, or smaller."""

import io
import subprocess

import numpy as np
import xxhash
from PIL import Image

from actors.blocks.failures import BadSample
from actors.codecs import Jpeg, Picture, open_picture, tiles
from actors.codecs.jpeg import read_jpeg_header
from actors.codecs.label_maps import decode_label_map
from actors.codecs.strict import check_strictly
from actors.operations import Crop
from actors.operations.mappings import nearest_taps
from actors.process import memory

# Narrower tiles cost more in markers than they save in pixels.
_WIDEST_TILE = 48
_LEAST_PIXELS = 160 * 160
_QUALITY = 95
_SECONDS = 120
_BAND_BYTES = 192 << 20


def rewrite(
    image: tiles.Encoded,
    label_map: tiles.Encoded | None,
    jpegtran: str | None,
    max_side: int | None,
) -> tuple[tiles.Encoded, tiles.Encoded | None]:
    """Returns the image and its label map, tiled, or shrunk to `max_side` if that is given.

    It holds one image's pixels at a time. A damaged file is a `BadSample`.
    """
    picture = open_picture(image, exif=True)
    if max_side and max(picture.height, picture.width) > max_side:
        small = _shrunk(_pixels(picture), max_side)
        if label_map is not None:
            label_map = _shrunk_map(decode_label_map(bytearray(label_map), exif=True), max_side)
        image = _saved(small, "JPEG" if isinstance(picture, Jpeg) else "PNG")
        return rewrite(image, label_map, jpegtran, None)
    if label_map is not None:
        try:
            check_strictly(label_map)
        except BadSample as failure:
            raise BadSample(f"its label map: {failure}") from None
    if jpegtran and isinstance(picture, Jpeg) and picture.is_plain:
        return _tiled(picture, _digest(picture), jpegtran) or image, label_map
    check_strictly(image)
    return image, label_map


def _pixels(picture: Picture) -> np.ndarray:
    return picture.decode(Crop(0, 0, picture.height, picture.width))


def _digest(picture: Picture) -> bytes:
    return xxhash.xxh3_128_digest(np.ascontiguousarray(_pixels(picture)).data)


def _shrunk(pixels: np.ndarray, side: int) -> Image.Image:
    """Shrinks an image. Pillow copies its input, so a large one is first narrowed in bands."""
    width, height = _within(pixels, side)
    if pixels.nbytes > _BAND_BYTES:
        bands = np.array_split(pixels, min(len(pixels), pixels.nbytes // _BAND_BYTES + 1))
        pixels = np.concatenate([_resized(band, width, len(band)) for band in bands])
    return _resized(pixels, width, height)


def _resized(pixels: np.ndarray, width: int, height: int) -> Image.Image:
    return Image.fromarray(pixels).resize((width, height), Image.Resampling.LANCZOS)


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


def _tiled(jpeg: Jpeg, digest: bytes, jpegtran: str) -> bytes | None:
    """Returns the file in tiles, or None unless that decodes to the same pixels."""
    if jpeg.height * jpeg.width < _LEAST_PIXELS:
        return None
    try:  # jpegtran holds two bytes for each value, and its output comes here in pieces
        memory.need(6 * jpeg.height * jpeg.width + 3 * len(jpeg.data))
    except BadSample:
        return None
    width = tiles.block_size(jpeg)[1]
    blocks = -(-jpeg.width // width)
    interval = max(n for n in range(1, _WIDEST_TILE // width + 1) if blocks % n == 0)
    command = [jpegtran, "-copy", "all", "-optimize", "-restart", f"{interval}B"]
    done = subprocess.run(command, input=jpeg.data, capture_output=True, timeout=_SECONDS)
    if done.returncode:
        return None
    tiled = read_jpeg_header(done.stdout, exif=True)
    if _digest(tiled) != digest:
        return None
    return tiles.with_checksum(done.stdout, tiled.scan_header_at)
