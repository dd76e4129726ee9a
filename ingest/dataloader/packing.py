"""A collated batch as one row of bytes. Its tensors are copied in and out, not pickled."""

import io
import pickle
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from actors.blocks import ArrayWriter
from actors.buffers import BufferPool

_ALIGNMENT, _LARGE = 64, 1 << 14
_buffers = BufferPool(spares=6)


@dataclass
class _Stack:
    tensors: list[torch.Tensor]


def collate_lazily(items: Any) -> Any:
    """`default_collate`, but large tensors are stacked only by `write`, which saves a copy."""

    def stack(tensors: list[torch.Tensor], **options: Any) -> Any:
        first = tensors[0]
        are_plain = all(_is_plain(tensor) and tensor.is_contiguous() for tensor in tensors)
        if are_plain and first.nbytes >= _LARGE and len({(t.shape, t.dtype) for t in tensors}) == 1:
            return _Stack(tensors)
        return default_collate_fn_map[torch.Tensor](tensors, **options)

    return collate(items, collate_fn_map={**default_collate_fn_map, torch.Tensor: stack})


def _is_plain(value: Any) -> bool:
    is_dense = type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided
    return is_dense and not (value.requires_grad or value.is_quantized) and value.numel() > 0


def _bytes(tensor: torch.Tensor) -> np.ndarray:
    return tensor.resolve_conj().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()


class _Pickler(cloudpickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        parts: list[list[Any]] = []
        rest: list[np.ndarray] = []

        def take(buffer: pickle.PickleBuffer) -> None:  # no method, which would be a cycle
            parts.append([buffer.raw(), *rest])
            rest.clear()

        super().__init__(stream, protocol=5, buffer_callback=take)
        self.parts, self._rest = parts, rest

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _Stack):
            first, *others = value.tensors
            self._rest += map(_bytes, others)  # they follow the next buffer
            like = torch.empty((len(value.tensors), *first.shape), dtype=first.dtype, device="meta")
        elif not _is_plain(value):
            return super().reducer_override(value)
        elif value.is_contiguous(memory_format=torch.channels_last):
            first = like = value
        else:
            first = like = value.contiguous()
        return _tensor, (
            pickle.PickleBuffer(_bytes(first).data),
            like.dtype,
            like.shape,
            like.stride(),
        )


def _tensor(data: Any, dtype: torch.dtype, shape: torch.Size, stride: tuple[int, ...]) -> Any:
    return torch.frombuffer(data, dtype=dtype).as_strided(shape, stride)


def write(batch: Any, column: ArrayWriter, rows: int) -> None:
    """The number of parts, their sizes, and the parts: a pickle, and the arrays that it names."""
    pickler = _Pickler(stream := io.BytesIO())
    pickler.dump(batch)
    parts = [[stream.getbuffer()], *pickler.parts]
    sizes = [sum(map(len, pieces)) for pieces in parts]
    head = np.array([len(parts), *sizes], np.int64).data.cast("B")
    starts = _starts([len(head), *sizes])
    room = column.room((starts[-1],), np.dtype(np.uint8), rows=rows)
    for start, pieces in zip(starts, [[head], *parts], strict=False):
        for piece in pieces:
            room.data[start : start + len(piece)] = piece
            start += len(piece)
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
