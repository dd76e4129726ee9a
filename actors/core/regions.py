"""Decodes only a crop of a JPEG, in the compiled core, to the pixels that libjpeg-turbo gives."""

import ctypes
import threading
import weakref
from enum import IntEnum

import numpy as np

from actors.core import library
from actors.operations import Crop

Encoded = bytes | bytearray | memoryview
_threads = threading.local()


class Status(IntEnum):
    """The core's answers, as in core/jpeg.h."""

    OK, UNSUPPORTED, IRREGULAR, BAD_CROP, NO_MEMORY = range(5)


class RegionDecoder:
    """A JPEG decoder for one thread. It keeps its tables and buffers from image to image."""

    def __init__(self, core: ctypes.CDLL) -> None:
        pointer, size, whole = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
        core.jpeg_decoder_new.restype = pointer
        self._decode, self._check = core.jpeg_decode_crop, core.jpeg_check
        self._check.argtypes = pointer, pointer, size
        self._decode.argtypes = pointer, pointer, size, ctypes.c_bool, *[whole] * 5, pointer, size
        self.handle = pointer(core.jpeg_decoder_new())
        if not self.handle:
            raise MemoryError
        # Not at exit, when another thread may still be decoding.
        weakref.finalize(self, core.jpeg_decoder_free, self.handle).atexit = False

    def decode(
        self, data: Encoded | np.ndarray, crop: Crop, is_checked: bool = False, orientation: int = 1
    ) -> np.ndarray | None:
        """Decodes a part of the upright image, or returns None to leave it to the library."""
        pixels = np.empty((crop.height, crop.width, 3), np.uint8)
        file = np.frombuffer(data, np.uint8)
        area = orientation, crop.top, crop.left, crop.height, crop.width
        output = pixels.ctypes.data, 3 * crop.width
        status = self._decode(self.handle, file.ctypes.data, len(file), is_checked, *area, *output)
        return None if status else pixels

    def check(self, data: Encoded | np.ndarray) -> Status:
        """Reads the scan to its end without making pixels."""
        file = np.frombuffer(data, np.uint8)
        return Status(self._check(self.handle, file.ctypes.data, len(file)))


def decode(
    data: Encoded, crop: Crop, is_checked: bool = False, orientation: int = 1
) -> np.ndarray | None:
    core = library.load()
    return decoder(core).decode(data, crop, is_checked, orientation) if core else None


def check(data: Encoded) -> Status:
    return decoder(core).check(data) if (core := library.load()) else Status.UNSUPPORTED


def decoder(core: ctypes.CDLL) -> RegionDecoder:
    if not hasattr(_threads, "decoder"):
        _threads.decoder = RegionDecoder(core)
    return _threads.decoder
