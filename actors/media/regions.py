"""Decodes only a crop of a JPEG, in the compiled core, to the pixels that libjpeg-turbo gives."""

import ctypes
import threading
import weakref

import numpy as np

from actors.media import library
from actors.media.tiles import Encoded
from actors.operations import Crop

_threads = threading.local()


class Decoder:
    """Keeps tables and buffers from one image to the next, so it is for one thread."""

    def __init__(self, core: ctypes.CDLL) -> None:
        pointer, size, whole = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
        core.jpeg_decoder_new.restype = pointer
        self._decode = core.jpeg_decode_crop
        self._decode.argtypes = pointer, pointer, size, whole, whole, whole, whole, pointer, size
        self.handle = pointer(core.jpeg_decoder_new())
        if not self.handle:
            raise MemoryError
        # Not at exit, when another thread may still be decoding.
        weakref.finalize(self, core.jpeg_decoder_free, self.handle).atexit = False

    def decode(self, data: Encoded | np.ndarray, crop: Crop) -> np.ndarray | None:
        """Of the image as it is stored. None if the core leaves this file to the library."""
        pixels = np.empty((crop.height, crop.width, 3), np.uint8)
        file = np.frombuffer(data, np.uint8)
        area = crop.top, crop.left, crop.height, crop.width
        status = self._decode(
            self.handle, file.ctypes.data, len(file), *area, pixels.ctypes.data, 3 * crop.width
        )
        return None if status else pixels


def decode(data: Encoded, crop: Crop) -> np.ndarray | None:
    """With this thread's decoder. Also None without the core."""
    return decoder(core).decode(data, crop) if (core := library.load()) else None


def decoder(core: ctypes.CDLL) -> Decoder:
    """This thread's."""
    if not hasattr(_threads, "decoder"):
        _threads.decoder = Decoder(core)
    return _threads.decoder
