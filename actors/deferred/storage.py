"""Keeps deferred `Pixels` inside Pillow's own `Image`, and swaps them for its storage on demand.

All of Pillow reaches the storage through `Image.im`, so whatever we do not know of gets an
ordinary image.
"""

import io
import sys
from functools import cache, cached_property
from typing import Any

import numpy as np
from PIL import Image, ImageFile, JpegImagePlugin

from actors.deferred import examples, kernels, patches, pixels, usage
from actors.deferred.kernels import Declined, Surface
from actors.deferred.pixels import Pixels

_STORAGE = type(Image.core.new("L", (0, 0)))
_LARGEST_FILE, _PIECE = 64 << 20, 120_000  # a larger piece would be mapped afresh for each read
_FEWEST_PIXELS = 64 * 64  # below this, Pillow is done before we have begun


def install() -> None:
    ordinary: Any = Image.Image.im

    def storage_of(image: Any) -> Any:
        if type(held := image._im) is Pixels:
            usage.note_step(sys._getframe(1).f_code.co_qualname)
            image._im = _storage_for(held)
        return ordinary.fget(image)

    Image.Image.im = property(storage_of, ordinary.fset)  # type: ignore[assignment,method-assign]
    patches.patch(Image.Image, "load", _load)
    patches.patch(ImageFile.ImageFile, "load", _load_file)


def deferred_pixels(image: Any) -> Pixels:
    """Returns the image's pixels if they are or can be deferred, or raises `Declined`.

    This loads a file, so call it only where Pillow would have loaded it.
    """
    if type(image) is JpegImagePlugin.JpegImageFile and image.tile:
        _defer(image)
    held = getattr(image, "_im", None)
    if type(held) is not Pixels or held.mode != image.mode or held.size != image.size:
        raise Declined
    return held


def any_pixels(image: Any, even_if_small: bool = False) -> Pixels:
    """Works like `deferred_pixels`, but also copies an ordinary image's, where that pays."""
    if not _is_worth_copying(image, even_if_small):
        return deferred_pixels(image)
    array = np.frombuffer(image.tobytes(), np.uint8)
    return pixels.of_rgb("RGB", Surface.of(array.reshape(image.height, image.width, 3)))


def has_pixels(image: Any) -> bool:
    """Whether the image is loaded, and `any_pixels` would take it."""
    return type(getattr(image, "_im", None)) is Pixels or _is_worth_copying(image)


def _is_worth_copying(image: Any, even_if_small: bool = False) -> bool:
    if type(getattr(image, "_im", None)) is not _STORAGE or getattr(image, "tile", None):
        return False
    is_large = even_if_small or image.width * image.height >= _FEWEST_PIXELS
    return bool(image.mode == "RGB" and is_large and kernels.fits(image.size))


class _PixelAccess:
    """The result of `Image.load`. Most callers drop it, so it makes the pixels only on use."""

    def __init__(self, image: Any) -> None:
        self._image, self._pixels = image, image._im

    def __getitem__(self, place: Any) -> Any:
        return self._access[place]

    def __setitem__(self, place: Any, colour: Any) -> None:
        self._access[place] = colour

    @cached_property
    def _access(self) -> Any:
        is_closed = type(self._image._im) not in (Pixels, _STORAGE)
        return (_storage_for(self._pixels) if is_closed else self._image.im).pixel_access(False)


def _storage_for(held: Pixels) -> Any:
    return Image.frombytes(held.mode, held.size, held.tobytes()).im


def _load(image: Any) -> _PixelAccess:
    if type(image._im) is not Pixels:
        raise Declined
    return _PixelAccess(image)


def _load_file(image: Any) -> _PixelAccess:
    if image.tile:
        try:
            _defer(image)
        except Declined as obstacle:
            usage.note_file(str(obstacle))
            raise
    return _load(image)


def _defer(image: Any) -> None:
    """Reads the file as `load` does, and declines it if Pillow could raise an error for it."""
    mode = image.mode
    size = image.size
    kind = type(image)
    if kind is not JpegImagePlugin.JpegImageFile:
        raise Declined(f"in {image.format} format")
    if "progressive" in image.info:
        raise Declined("a progressive JPEG")
    if mode not in ("RGB", "L") or image.layers != len(mode):
        raise Declined(f"a JPEG read in mode {mode}")
    is_whole = image.tile == [("jpeg", (0, 0, *size), 0, (mode, ""))]
    if not is_whole or image.decoderconfig not in ((), (1, 0)) or image._im is not None:
        raise Declined("a JPEG shrunk by draft() or thumbnail()")
    if not kernels.fits(size) or size[0] * size[1] > (Image.MAX_IMAGE_PIXELS or sys.maxsize):
        raise Declined("a very large JPEG")
    if image.fp is None:
        raise Declined("a closed file")
    if not _decodes_alike():
        raise Declined("a JPEG, which this build of Pillow decodes another way")
    if kernels.check_jpeg(file := _read(image.fp)) != (*size, len(mode)):
        raise Declined("a damaged or irregular JPEG")
    image._im = pixels.of_jpeg(file, mode, size, _decode_with_pillow)
    image.tile, image.map, image.readonly = [], None, 0
    if image._exclusive_fp:
        image.fp.close()
    image.fp = None
    usage.note_file()


def _read(file: Any) -> bytes:
    file.seek(0)
    pieces, size = [], 0
    while piece := file.read(_PIECE):
        pieces.append(piece)
        if (size := size + len(piece)) > _LARGEST_FILE:
            raise Declined("a very large JPEG")
    return b"".join(pieces)


def _decode_with_pillow(file: bytes) -> np.ndarray:
    with patches.paused():
        return np.asarray(JpegImagePlugin.JpegImageFile(io.BytesIO(file)).convert("RGB"))


@cache
def _decodes_alike() -> bool:
    for file in examples.jpegs():
        ours = np.zeros_like(theirs := _decode_with_pillow(file))
        kernels.decode(file, 0, 0, Surface.of(ours))
        if not np.array_equal(ours, theirs):
            return False
    return True
