"""Collates into segments, and has images written straight into their row of the batch."""

import ctypes
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

import torch
from torch.utils.data._utils import collate as torchs

from ingest.frameworks.torch.deferred import segments
from ingest.frameworks.torch.deferred.segments import Segment
from ingest.frameworks.torch.deferred.sending import SMALL

Shape = tuple[int, ...]
_MOST_TRACKED = 1 << 16


class _Slot(NamedTuple):
    column: int
    row: int
    rows: int
    shape: Shape


class _RowPlan:
    """Numbers the images of a batch as they are made.

    Where each number ended up in the batch before is where it is placed in this one.
    """

    def __init__(self, places: dict[int, _Slot]) -> None:
        self.places, self._count = places, count()
        self.next_places: dict[int, _Slot] = {}
        self.finished: list[tuple[Segment, torch.Tensor]] = []
        self._numbers: dict[int, int] = {}
        """Each image's number, by the image's address."""
        self._columns: dict[int, tuple[Segment, torch.UntypedStorage]] = {}

    def new_image(self, shape: Shape) -> tuple[torch.Tensor, bool]:
        place = self.places.get(number := next(self._count))
        if place is None or place.shape != shape or not (pool := segments.of_this_process()):
            image, is_placed = _empty(shape, torch.float32), False
        else:
            size = 4 * shape[0] * shape[1] * shape[2]
            column = self._columns.get(place.column)
            segment, _ = column or self._columns.setdefault(
                place.column, pool.take(size * place.rows)
            )
            image = segment.floats(size * place.row, shape)
            is_placed = True
        if number < _MOST_TRACKED:
            self._numbers[image.data_ptr()] = number
        return image, is_placed

    def stack(self, tensors: Sequence[Any], *, collate_fn_map: Any = None) -> torch.Tensor:
        if not _are_alike_images(tensors):
            return torchs.default_collate_fn_map[torch.Tensor](
                tensors, collate_fn_map=collate_fn_map
            )
        first = tensors[0]
        addresses = [tensor.data_ptr() for tensor in tensors]
        numbers = [self._numbers.get(address, -1) for address in addresses]
        if min(numbers) >= 0 and len({*numbers}) == len(numbers):
            places = (_Slot(numbers[0], row, len(numbers), (*first.shape,)) for row in count())
            self.next_places.update(zip(numbers, places, strict=False))
        for column, (segment, storage) in [*self._columns.items()]:
            if addresses == [
                *range(segment.address, segment.address + storage.nbytes(), first.nbytes)
            ]:
                del self._columns[column]
                self.finished.append((segment, _over(storage, tensors)))
                return self.finished[-1][1]
        return _stack(tensors)


_batch: _RowPlan | None = None


def install() -> None:
    if torchs.default_collate_fn_map.get(torch.Tensor) is torchs.collate_tensor_fn:
        torchs.default_collate_fn_map[torch.Tensor] = _stack


def start_placing() -> bool:
    """Starts to place images in their batch, or returns False if this process cannot.

    From then on, each batch must end in `collate`.
    """
    global _batch
    _batch = _RowPlan({}) if torchs.default_collate_fn_map.get(torch.Tensor) is _stack else None
    return _batch is not None


def new_image(shape: Shape) -> tuple[torch.Tensor, bool]:
    """Returns contiguous floats to fill, and whether they are a row of the batch."""
    return _batch.new_image(shape) if _batch else (_empty(shape, torch.float32), False)


def collate(items: list[Any]) -> Any:
    """Does what `default_collate` does, and empties the list."""
    global _batch
    if not (batch := _batch) or type(items) is not list:
        return torchs.default_collate(items)
    _batch = _RowPlan(batch.next_places)
    result = torchs.collate(
        items, collate_fn_map=torchs.default_collate_fn_map | {torch.Tensor: batch.stack}
    )
    items.clear()
    if batch.next_places and not batch.places:
        _release_heap()  # of the images that were not placed yet
    for segment, tensor in batch.finished:
        if segment.views > 1:  # the dataset keeps its images, so they must not be the batch
            tensor.data = _stack(tensor.unbind())
            _batch = None
    return result


def _release_heap() -> None:
    with suppress(AttributeError):  # only glibc has it, and needs it
        ctypes.CDLL(None).malloc_trim(0)


def _are_alike_images(tensors: Sequence[Any]) -> bool:
    def is_alike(tensor: Any) -> bool:
        is_floats = type(tensor) is torch.Tensor and tensor.dtype == torch.float32
        is_plain = is_floats and _is_plain(tensor) and not tensor.requires_grad
        return is_plain and tensor.shape == tensors[0].shape and tensor.is_contiguous()

    first = tensors[0]
    return (
        is_alike(first)
        and first.ndim == 3
        and first.nbytes * len(tensors) > SMALL
        and all(map(is_alike, tensors))
    )


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return is_dense and tensor.is_cpu


def _stack(tensors: Sequence[Any], *, collate_fn_map: Any = None) -> torch.Tensor:
    if _is_plain(first := tensors[0]):
        if (size := first.nbytes * len(tensors)) <= SMALL:
            return torch.stack(tensors, out=_empty((len(tensors), *first.shape), first.dtype))  # type: ignore[arg-type]
        if pool := segments.of_this_process():
            return torch.stack(tensors, out=_over(pool.take(size)[1], tensors))  # type: ignore[arg-type]
    return torchs.collate_tensor_fn(tensors)


def _over(storage: torch.UntypedStorage, tensors: Sequence[Any]) -> torch.Tensor:
    return _empty((0,), tensors[0].dtype).set_(storage).resize_(len(tensors), *tensors[0].shape)


def _empty(shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")
