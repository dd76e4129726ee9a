"""Decodes JPEGs with nvImageCodec, straight into one tensor. A refused file fails alone."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from glob import glob
from types import SimpleNamespace
from typing import Any

import cv2
import numpy as np

from actors.backends.torch.device import Device
from actors.backends.torch.stacks import PackedImages

MOST_IMAGES = 512
"""The most images in one call of a decoder or a kernel."""
_MOST_THREADS = 16
_ALIGNMENT = 256


def host_threads(device: Device) -> int:
    """Returns the number of threads for files that the hardware leaves, as progressive ones."""
    if device.stream is None:
        return 1
    # Two threads decode for each card, and all of a machine's cards may be at work.
    sharing = 2 * max(1, len(glob("/dev/nvidia[0-9]*")))
    return min(max(2, len(os.sched_getaffinity(0)) // sharing), _MOST_THREADS)


def probe() -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    """Returns a batch of one JPEG of noise, on which decoders differ most from each other."""
    noise = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    return [cv2.imencode(".jpg", noise)[1]], np.array([[0, 0, 64, 64]]), np.array([[64, 64]])


def sifted(rows: np.ndarray, attempt: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Returns the rows that a decoder takes, whichever others they came with.

    `attempt` says which of some rows succeeded. One file can fail the hardware's whole batch, so
    a row counts as refused only once it has failed alone.
    """
    taken = attempt(rows)
    if taken.all() or len(rows) == 1:
        return rows[taken]
    parts = [rows[~taken]] if taken.any() else np.array_split(rows, 2)
    return np.concatenate([rows[taken], *(sifted(part, attempt) for part in parts)])


class NvImageCodecDecoder:
    def __init__(self, device: Device, *, regions: bool) -> None:
        """Makes a decoder. Without `regions`, it decodes whole images and then cuts them."""
        # Or it would print a warning for each file that the host then decodes.
        os.environ.setdefault("PYNVIMGCODEC_VERBOSITY", "1")
        from nvidia import nvimgcodec as codec

        self._codec, self._device, self._regions = codec, device, regions
        self._settings = codec.DecodeParams(apply_exif_orientation=False, color_spec=codec.SRGB)
        self.natives: list[Any] = []
        """The library's decoders, in order of preference.

        We choose among them, since their pixels differ and the library's own choice would depend on
        the rest of the batch.
        """
        if device.stream is None:
            self.natives.append(self._native(codec.NVIMGCODEC_DEVICE_CPU_ONLY, codec.CPU_ONLY))
            return
        with suppress(RuntimeError):  # many cards have no hardware decoder
            self.natives.append(self._native(device.place.index, codec.HW_GPU_ONLY))
        if self.natives and not self.decode(*probe())[1].all():
            self.natives.clear()
        self.natives.append(self._native(device.place.index, codec.GPU_ONLY, codec.HYBRID_CPU_GPU))

    def decode(
        self, files: Sequence[np.ndarray], regions: np.ndarray, sides: np.ndarray
    ) -> tuple[PackedImages, np.ndarray]:
        """Returns the regions of the files that it took, and which those are."""
        device = self._device
        made = regions[:, 2:] if self._regions else sides
        sizes, pitches = 3 * made.prod(1), 3 * made[:, 1]
        # Aligned as an allocation of its own would be.
        rooms = -(-sizes // _ALIGNMENT) * _ALIGNMENT
        starts = rooms.cumsum() - rooms
        data = device.empty(rooms.sum() + pitches.max())
        corners = np.column_stack([regions[:, :2], regions[:, :2] + regions[:, 2:]]).tolist()
        is_part = (made != sides).any(1).tolist()
        wholes = [*map(self._opened, files)]  # they must outlive their parts
        streams = [*map(self._wanted, wholes, corners, is_part, sides.tolist())]
        stream = device.stream.cuda_stream if device.stream else 0
        rooms = self._codec.as_images(self._rooms(data.data_ptr() + starts, made), stream)
        # The hardware decoder writes at once, even where the stream still reads this memory.
        device.wait()

        def attempt(native: Any, rows: np.ndarray) -> np.ndarray:
            some, into = ([values[row] for row in rows.tolist()] for values in (streams, rooms))
            images = native.decode(some, images=into, params=self._settings, cuda_stream=stream)
            return np.array([image is not None for image in images])

        taken = np.zeros(len(files), bool)
        is_open = np.array([s is not None for s in streams])
        for native in self.natives:
            if len(rows := np.flatnonzero(is_open & ~taken)):
                taken[sifted(rows, partial(attempt, native))] = True
        if not self._regions:
            starts = starts + regions[:, 0] * pitches + 3 * regions[:, 1]
        return PackedImages(data, starts, pitches, regions[:, 2:], 3, device).take(taken), taken

    def _native(self, number: int, *kinds: Any) -> Any:
        backends = [*map(self._codec.Backend, kinds)]
        threads = host_threads(self._device)
        return self._codec.Decoder(number, threads, backends, ":fancy_upsampling=1")

    def _opened(self, file: np.ndarray) -> Any:
        try:
            return self._codec.CodeStream(file)
        except RuntimeError:
            return None

    def _wanted(self, whole: Any, corners: list[int], is_part: bool, sides: list[int]) -> Any:
        try:
            if whole is not None and is_part:
                return whole.get_sub_code_stream(0, self._codec.Region(*corners))
            return whole if whole is not None and [whole.height, whole.width] == sides else None
        except RuntimeError:
            return None

    def _rooms(self, addresses: np.ndarray, sides: np.ndarray) -> list[SimpleNamespace]:
        """Describes the outputs by address, since slicing a tensor for each image is too slow."""
        name = "__cuda_array_interface__" if self._device.stream else "__array_interface__"
        interfaces = (
            {"shape": (height, width, 3), "typestr": "|u1", "data": (at, False), "version": 3}
            for at, (height, width) in zip(addresses.tolist(), sides.tolist(), strict=True)
        )
        return [SimpleNamespace(**{name: interface}) for interface in interfaces]
