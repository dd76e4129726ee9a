"""Turns finished chains into rows: removes padding, joins views and restores the order."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from actors import blocks
from actors.backends.plans.columns import PlannedViews
from actors.backends.plans.results import DeviceRows, Results
from actors.backends.torch.device import Device
from actors.backends.torch.scheduler import Finished
from actors.blocks.failures import BadRecipe

_Alike = list[tuple[np.ndarray, torch.Tensor]]


def gather(
    finished: Iterable[Finished], chains: PlannedViews, results: Results, device: Device
) -> None:
    """Adds the finished rows to `results`. All chains of a row must be there, unless it failed."""
    groups: dict[tuple[object, ...], _Alike] = defaultdict(list)
    for ids, pixels in _unpadded(finished):
        groups[chains.name_ids[ids[0]], pixels.shape[1:], pixels.dtype].append((ids, pixels))
    for group in groups.values():
        ids, pixels = _in_order(group, device)
        name_id = chains.name_ids[ids[0]]
        name = chains.names[name_id]
        rows, found = np.unique(chains.rows[ids], return_counts=True)
        views = np.bincount(chains.rows[chains.name_ids == name_id])[rows]
        unlike = BadRecipe(f"the views of {name!r} must end alike, in size and in channels")
        for row in rows[found != views].tolist():
            results.failures.setdefault(row, blocks.describe(unlike))
        if not (whole := found == views).all():
            if not whole.any():
                continue
            rows, pixels = rows[whole], pixels[device.send(np.flatnonzero(whole.repeat(found)))]
        joined = pixels.unflatten(0, (len(rows), -1)).movedim(1, -2).flatten(-2).contiguous()
        results.pieces.setdefault(name, []).append(DeviceRows(rows, joined))


def merge(pieces: list[DeviceRows], device: Device) -> None:
    """Merges the pieces in place, so that one is left for each shape."""
    groups: dict[object, _Alike] = defaultdict(list)
    for rows, arrays in pieces:
        groups[arrays.shape[1:], arrays.dtype].append((rows, arrays))
    pieces[:] = [DeviceRows(*_in_order(group, device)) for group in groups.values()]


def _unpadded(finished: Iterable[Finished]) -> Iterator[tuple[np.ndarray, torch.Tensor]]:
    for ids, stack in finished:
        if (stack.sides == stack.pixels.shape[1:-1]).all():
            yield ids, stack.pixels
            continue
        shapes, shape_ids = np.unique(stack.sides, axis=0, return_inverse=True)
        for shape_id in range(len(shapes)):
            rows = np.flatnonzero(shape_ids == shape_id)
            yield ids[rows], stack.take(rows).pixels


def _in_order(group: _Alike, device: Device) -> tuple[np.ndarray, torch.Tensor]:
    """Merges parts into one tensor, ordered by their numbers. Each part is in order already."""
    if len(group) == 1:
        return group[0]
    numbers = np.sort(np.concatenate([some for some, _ in group]))
    example = group[0][1]
    joined = example.new_empty(len(numbers), *example.shape[1:])
    for some, arrays in group:
        joined.index_copy_(0, device.send(numbers.searchsorted(some)), arrays)
    return numbers, joined
