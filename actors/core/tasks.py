"""Calls into the compiled core: tasks as core/block.h defines them, and the normalising pass."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import pairwise

import numpy as np

from actors.core import library, regions

TASK = struct.Struct("PNP9i4x")
FROM_JPEG, FROM_CHECKED_JPEG, FROM_SAME, FROM_PIXELS = range(4)

Area = tuple[int, int, int, int, int]
"""The EXIF orientation, and the top, left, height and width in the upright image."""
TaskOutput = tuple[np.ndarray, Sequence[Sequence[bytes]]]
"""A contiguous H,W,C array, and the steps of each view that fills three of its channels."""


def step(kernel: str | None, sides: Sequence[int], arguments: Sequence[float]) -> bytes:
    """Packs a call of the core's `kernel_NAME` with a result of these sides. None is a crop."""
    count = len(arguments)
    return _packer(kernel, count)(sides[0], sides[1], count, *arguments)


class _StepWithArray(bytes):
    array: np.ndarray


def step_with(
    array: np.ndarray, kernel: str, sides: Sequence[int], arguments: Sequence[float]
) -> bytes:
    """Makes a step whose last argument is the address of an array, which it keeps alive."""
    assert array.flags.c_contiguous
    made = _StepWithArray(
        step(kernel, sides, [*arguments, 0])[:-8] + struct.pack("Q", array.ctypes.data)
    )
    made.array = array
    return made


@cache
def _packer(kernel: str | None, arguments: int) -> Callable[..., bytes]:
    address = ctypes.cast(_core()[f"kernel_{kernel}"], ctypes.c_void_p).value if kernel else 0
    return partial(struct.Struct(f"PiiN{arguments}d").pack, address)


def pointer(array: np.ndarray) -> ctypes.c_void_p:
    """Returns an array's address.

    NumPy's own pointer is in a reference cycle that keeps the array.
    """
    return ctypes.c_void_p(array.ctypes.data)


def _core() -> ctypes.CDLL:
    core = library.load()
    assert core, "the caller asks first whether there is a core"
    return core


class CoreTasks:
    """Gathers images for one call. The caller keeps all inputs and outputs alive until then."""

    def __init__(self) -> None:
        self._tasks: list[bytes] = []
        self._steps: list[bytes] = []
        self._firsts: list[int] = []

    def add_jpeg(
        self, file: np.ndarray, area: Area, outputs: Sequence[TaskOutput], is_checked: bool = False
    ) -> None:
        self._add(file, len(file), FROM_CHECKED_JPEG if is_checked else FROM_JPEG, area, outputs)

    def add_pixels(self, image: np.ndarray, outputs: Sequence[TaskOutput]) -> None:
        area = 1, 0, 0, image.shape[0], image.shape[1]
        self._add(image, image.strides[0], FROM_PIXELS, area, outputs)

    def _add(
        self, source: np.ndarray, size: int, origin: int, area: Area, outputs: Sequence[TaskOutput]
    ) -> None:
        self._firsts.append(len(self._tasks))
        address = source.ctypes.data
        for output, views in outputs:
            place = ctypes.addressof(ctypes.c_char.from_buffer(output.data))  # `.ctypes` is slower
            for steps in views:
                task = TASK.pack(address, size, place, origin, *area, len(views), len(steps), 0)
                self._tasks.append(task)
                self._steps += steps
                place, origin = place + 3, FROM_SAME

    def run(self) -> list[bool]:
        """Runs all tasks without the GIL, and returns for each image whether the core made it."""
        core, count = _core(), len(self._tasks)
        tasks = np.frombuffer(bytearray().join(self._tasks), np.uint8)
        core.block_run(regions.decoder(core).handle, pointer(tasks), count, b"".join(self._steps))
        done = [task[-1] for task in TASK.iter_unpack(tasks.data)]
        return [all(done[first:stop]) for first, stop in pairwise([*self._firsts, count])]


def transform(image: np.ndarray, steps: Sequence[bytes], sides: Sequence[int]) -> np.ndarray | None:
    """Runs the steps on uint8 RGB, and returns a new array of these sides."""
    if image.strides[1:] != (3, 1) or image.strides[0] < 0:
        image = np.ascontiguousarray(image)
    tasks, output = CoreTasks(), np.empty((*sides, 3), np.uint8)
    tasks.add_pixels(image, [(output, [steps])])
    return output if all(tasks.run()) else None


def normalize(
    images: np.ndarray, offset: np.ndarray, scale: np.ndarray, out: np.ndarray, planes: bool
) -> bool:
    """Writes (x - offset) * scale of B,H,W,C into `out`. Returns False if the core cannot."""
    core = library.load()
    if not core or images.dtype != np.uint8 or images.ndim != 4 or not images.flags.c_contiguous:
        return False
    count, height, width, channels = images.shape
    assert out.dtype == np.float32 and out.size == images.size and out.flags.c_contiguous
    coefficients = np.array([offset, scale], np.float32).reshape(2, channels)
    sizes = map(ctypes.c_size_t, (count, height * width, channels))
    core.normalize(pointer(images), pointer(out), *sizes, planes, *map(pointer, coefficients))
    return True


def blend(rows: np.ndarray, share: float) -> None:
    """Blends in place: each row keeps this share, and takes the rest from the row before."""
    own, other = np.float32(share), np.float32(1 - share)
    if (core := library.load()) and rows.dtype == np.float32 and rows.flags.c_contiguous:
        sizes = map(ctypes.c_size_t, rows.shape)
        core.blend_rows(pointer(rows), *sizes, ctypes.c_float(share), ctypes.c_float(1 - share))
    else:
        rows[...] = rows * own + np.roll(rows, 1, axis=0) * other
