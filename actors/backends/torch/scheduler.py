"""Runs many chains at once. Each kernel takes all chains whose next operation is its own."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from actors import blocks
from actors.backends import cpu
from actors.backends.plans.columns import Batched, PlannedViews, one_of
from actors.backends.plans.results import Results
from actors.backends.torch.kernels import KernelTable
from actors.backends.torch.stacks import DecodedImages, Stack
from actors.blocks.failures import BadRecipe

Finished = tuple[np.ndarray, Stack]


class KernelScheduler:
    """Groups operations so that the number of kernel launches does not grow with the batch."""

    def __init__(self, table: KernelTable, chains: PlannedViews, results: Results) -> None:
        self._kernels = {kind.__name__: kernel for kind, kernel in table.items()}
        self._chains, self._results = chains, results

    def from_images(
        self, ids: np.ndarray, images: DecodedImages, places: np.ndarray
    ) -> Iterator[Finished]:
        chains = self._chains
        firsts = chains.starts[ids]
        # Views of different names often differ in size, and would be padded to the largest.
        groups = chains.kind_ids[firsts] * len(chains.names) + chains.name_ids[ids]
        for group in np.unique(groups):
            some = groups == group
            if stack := self._step(ids[some], firsts[some], images.take(places[some])):
                yield from self.from_stack(ids[some], stack, firsts[some] + 1)

    def from_stack(self, ids: np.ndarray, stack: Stack, steps: np.ndarray) -> Iterator[Finished]:
        """Runs the rest of the chains. `steps` holds each chain's next step, and is changed."""
        chains = self._chains
        while (left := chains.ends[ids] - steps).any():
            kinds = chains.kind_ids.take(steps, mode="clip")
            # The longest chains lead, so that the others meet them on the way.
            ready = (kinds == np.bincount(kinds[left == left.max()]).argmax()) & (left > 0)
            rows, is_all = np.flatnonzero(ready), ready.all()
            part = self._step(ids[rows], steps[rows], stack if is_all else stack.take(rows))
            steps[rows] += 1
            if part and is_all:
                stack = part
            elif part and stack.fits(part):
                stack = stack.put(rows, part)
            else:
                if part:
                    yield from self.from_stack(ids[rows], part, steps[rows])
                if is_all:
                    return
                ids = ids[~ready]
                stack = stack.take(np.flatnonzero(~ready))
                steps = steps[~ready]
        yield ids, stack

    def _step(self, ids: np.ndarray, steps: np.ndarray, samples: Any) -> Stack | None:
        name = self._chains.name_of(steps[0])
        operations = self._chains.batched(steps)
        try:
            if name in self._kernels:
                return self._kernels[name](operations, samples)
            self._results.on_host |= dict.fromkeys(self._chains.rows[ids].tolist(), name)
            return _on_host(name, operations, samples)
        except BadRecipe as failure:
            rows = self._chains.rows[ids].tolist()
            self._results.failures |= dict.fromkeys(rows, blocks.describe(failure))
            return None


def _on_host(name: str, operations: Batched, stack: Stack) -> Stack:
    kind = next(kind for kind in cpu.KERNELS if kind.__name__ == name)
    padded = stack.device.fetch(stack.pixels)
    done = [
        cpu.run([one_of(operations, at, kind)], padded[at][*map(slice, sides)].copy())
        for at, sides in enumerate(stack.sides)
    ]
    shapes = np.array([one.shape for one in done])
    padded = np.zeros((len(done), *shapes.max(0)), done[0].dtype)
    for room, one in zip(padded, done, strict=True):
        room[*map(slice, one.shape)] = one
    return Stack(stack.device.send(padded), shapes[:, :-1], stack.device)
