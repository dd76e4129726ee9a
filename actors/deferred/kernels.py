"""Calls the core's kernels that stand in for Pillow."""

import ctypes
import struct
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from actors.core import library, regions

PillowSize = tuple[int, int]
"""Width and height."""
Box = tuple[int, int, int, int]
"""Left, top, right and bottom."""

_pack_image = struct.Struct("PNii").pack
_LONGEST_SIDE = 1 << 15


class Declined(Exception):
    """The call is left to Pillow or torchvision."""


class Surface(NamedTuple):
    """The core's `Image`. It keeps the address, which is slow to get from an array."""

    address: int
    stride: int
    height: int
    width: int
    owner: Any
    """The object that keeps the memory alive."""

    @classmethod
    def empty(cls, width: int, height: int) -> "Surface":
        memory = np.empty(3 * width * height, np.uint8)
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))  # type: ignore[arg-type]
        return cls(address, 3 * width, height, width, memory)

    @classmethod
    def of(cls, array: np.ndarray) -> "Surface":
        """Wraps an array of H,W,3 bytes that has no gaps within a row."""
        return cls(array.ctypes.data, array.strides[0], array.shape[0], array.shape[1], array)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        layout = {"shape": (self.height, self.width, 3), "strides": (self.stride, 3, 1)}
        return {"version": 3, "typestr": "|u1", "data": (self.address, True), **layout}

    def part(self, box: Box) -> "Surface":
        left, top, right, bottom = box
        address = self.address + top * self.stride + 3 * left
        return Surface(address, self.stride, bottom - top, right - left, self.owner)

    def pack(self) -> bytes:
        return _pack_image(self[0], self[1], self[2], self[3])


def run(
    kernel: str, image: Surface, arguments: bytes = b"", size: PillowSize | None = None
) -> Surface:
    """Runs a kernel into a new image, by default of the same size, or raises `Declined`."""
    result = Surface.empty(*size) if size else Surface.empty(image.width, image.height)
    if not _core().kernel_call(_address(kernel) + image.pack() + result.pack() + arguments):
        raise Declined
    return result


def write(kernel: str, image: Surface, address: int, arguments: bytes = b"") -> None:
    """Runs a kernel that writes other data than an image, and that never declines."""
    _core().kernel_call(_address(kernel) + image.pack() + _pack_image(address, 0, 0, 0) + arguments)


def doubles(*values: float) -> bytes:
    """Packs a kernel's arguments."""
    return struct.pack(f"{len(values)}d", *values)


def fits(size: Sequence[int]) -> bool:
    """Whether the kernels take an image with these two sides."""
    return 0 < size[0] <= _LONGEST_SIDE and 0 < size[1] <= _LONGEST_SIDE


def check_jpeg(file: bytes) -> tuple[int, int, int]:
    """Returns the width, height and components of a JPEG that libjpeg decodes without error.

    Raises:
        Declined: The core does not decode such a file, or it is damaged. The argument says which.
    """
    core, shape = _core(), (ctypes.c_int * 3)()
    decoder = regions.decoder(core).handle
    length = ctypes.c_size_t(len(file))
    if status := core.jpeg_check_markers(decoder, file, length, shape):
        is_rare = status == regions.Status.UNSUPPORTED
        raise Declined("a rare kind of JPEG" if is_rare else "a damaged or irregular JPEG")
    return shape[1], shape[0], shape[2]


def decode(file: bytes, left: int, top: int, result: Surface) -> bool:
    """Fills `result` with a part of a checked JPEG. Returns False if its data is damaged."""
    core, (address, stride, height, width, _) = _core(), result
    decoder = regions.decoder(core).handle
    area = top, left, height, width
    return not core.jpeg_decode_crop(decoder, file, len(file), True, 1, *area, address, stride)


@cache
def _address(kernel: str) -> bytes:
    return struct.pack("P", ctypes.cast(_core()[f"kernel_{kernel}"], ctypes.c_void_p).value)


@cache
def _core() -> ctypes.CDLL:
    core = library.load()
    assert core, "nothing is deferred without the core"
    core.kernel_call.restype = ctypes.c_bool
    return core
