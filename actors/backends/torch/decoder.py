"""JPEGs through nvImageCodec, straight into one tensor. A file that it refuses fails alone."""

import os
from collections.abc import Sequence
from glob import glob
from types import SimpleNamespace
from typing import Any

import cv2
import numpy as np

from actors.backends.torch.device import Device
from actors.backends.torch.stacks import PackedImages

MOST_IMAGES = 512
"""In one call of a decoder or a kernel."""
_MOST_THREADS = 16
_ALIGNMENT = 256


def host_threads(device: Device) -> int:
    """Returns how many threads decode the files that the hardware decoder leaves, such as
    progressive ones."""
    if device.stream is None:
        return 1
    # Two threads decode for each card, and all of a machine's cards may be at work.
    sharing = 2 * max(1, len(glob("/dev/nvidia[0-9]*")))
    return min(max(2, len(os.sched_getaffinity(0)) // sharing), _MOST_THREADS)


def full_batch() -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    """Returns the files with which a new decoder on a GPU is warmed up.

    nvImageCodec never gives the hardware decoder more files than its first batch had. The others
    would go to another decoder, which is slower and would tie a sample's pixels to its row.
    """
    file = cv2.imencode(".jpg", np.zeros((64, 64, 3), np.uint8))[1]
    regions = np.tile([0, 0, 64, 64], (MOST_IMAGES, 1))
    return [file] * MOST_IMAGES, regions, regions[:, 2:]


class NvImageCodecDecoder:
    def __init__(self, device: Device, *, regions: bool) -> None:
        """Without `regions`, it decodes whole images and cuts them afterwards."""
        # Or it would print a warning for each file that the host then decodes.
        os.environ.setdefault("PYNVIMGCODEC_VERBOSITY", "1")
        from nvidia import nvimgcodec as codec

        self._codec, self._device, self._regions = codec, device, regions
        if device.stream is None:
            number, kinds = codec.NVIMGCODEC_DEVICE_CPU_ONLY, [codec.CPU_ONLY]
        else:
            number = device.place.index
            kinds = [codec.HW_GPU_ONLY, codec.GPU_ONLY, codec.HYBRID_CPU_GPU]
        backends = [codec.Backend(kind) for kind in kinds]
        self.native = codec.Decoder(number, host_threads(device), backends, ":fancy_upsampling=1")
        self._settings = codec.DecodeParams(apply_exif_orientation=False, color_spec=codec.SRGB)
        if device.stream:
            self.decode(*full_batch())

    def decode(
        self, files: Sequence[np.ndarray], regions: np.ndarray, sides: np.ndarray
    ) -> tuple[PackedImages, np.ndarray]:
        """Returns the regions of the files that it took, and which those are."""
        device, made = self._device, regions[:, 2:] if self._regions else sides
        sizes, pitches = 3 * made.prod(1), 3 * made[:, 1]
        # Aligned as an allocation of its own would be.
        rooms = -(-sizes // _ALIGNMENT) * _ALIGNMENT
        starts, data = rooms.cumsum() - rooms, device.empty(rooms.sum() + pitches.max())
        corners = np.column_stack([regions[:, :2], regions[:, :2] + regions[:, 2:]]).tolist()
        is_part = (made != sides).any(1).tolist()
        wholes = [*map(self._opened, files)]  # they must outlive their parts
        streams = [*map(self._wanted, wholes, corners, is_part, sides.tolist())]
        stream = device.stream.cuda_stream if device.stream else 0
        rooms = self._codec.as_images(self._rooms(data.data_ptr() + starts, made), stream)
        # The hardware decoder writes at once, even where the stream still reads this memory.
        device.wait()
        images = self.native.decode(
            streams, images=rooms, params=self._settings, cuda_stream=stream
        )
        if not self._regions:
            starts = starts + regions[:, 0] * pitches + 3 * regions[:, 1]
        taken = np.array([image is not None for image in images])
        return PackedImages(data, starts, pitches, regions[:, 2:], 3, device).take(taken), taken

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
