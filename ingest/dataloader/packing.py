"""A collated batch as one row of bytes. Its tensors are copied in and out, not pickled."""

import io
import pickle
from typing import Any

import cloudpickle
import numpy as np
import torch

from actors.blocks import ArrayWriter
from actors.buffers import BufferPool

_ALIGNMENT = 64
_buffers = BufferPool(spares=6)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        is_plain = type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided
        if not is_plain or value.requires_grad or value.is_quantized or not value.numel():
            return super().reducer_override(value)
        if not value.is_contiguous(memory_format=torch.channels_last):
            value = value.contiguous()
        flat = value.resolve_conj().as_strided((value.numel(),), (1,)).view(torch.uint8)
        return _tensor, (
            pickle.PickleBuffer(flat.numpy()),
            value.dtype,
            value.shape,
            value.stride(),
        )


def _tensor(data: Any, dtype: torch.dtype, shape: torch.Size, stride: tuple[int, ...]) -> Any:
    return torch.frombuffer(data, dtype=dtype).as_strided(shape, stride)


def write(batch: Any, column: ArrayWriter, rows: int) -> None:
    """The number of parts, their sizes, and the parts: a pickle, and the arrays that it names."""
    stream = io.BytesIO()
    arrays: list[pickle.PickleBuffer] = []
    _Pickler(stream, protocol=5, buffer_callback=arrays.append).dump(batch)
    parts = [stream.getbuffer(), *(array.raw() for array in arrays)]
    head = np.array([len(parts), *map(len, parts)], np.int64)
    parts.insert(0, head.data.cast("B"))
    starts = _starts([*map(len, parts)])
    room = column.room((starts[-1],), np.dtype(np.uint8), rows=rows)
    for start, part in zip(starts, parts, strict=False):
        room.data[start : start + len(part)] = part
    column.append(room)


def read(row: np.ndarray) -> Any:
    count = int(row[:8].view(np.int64)[0])
    sizes = [8 * (count + 1), *row[8 : 8 * (count + 1)].view(np.int64).tolist()]
    parts = []
    # Each in memory of its own, so that keeping the labels does not keep the images.
    for start, size in [*zip(_starts(sizes), sizes, strict=False)][1:]:
        parts.append(_buffers.empty((size,), np.uint8))
        parts[-1][:] = row[start : start + size]
    return pickle.loads(parts[0].data, buffers=parts[1:])


def _starts(sizes: list[int]) -> list[int]:
    return [0, *np.cumsum([-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes]).tolist()]
