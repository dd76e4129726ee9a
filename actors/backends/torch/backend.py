"""Carries out a planned block on a device, with a decoder and a table of kernels."""

import logging
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from importlib.util import find_spec
from typing import Protocol

import numpy as np
import torch

from actors import blocks
from actors.backends.plans.device_plan import CELL, FILE, PIXELS, DevicePlan
from actors.backends.plans.results import DeviceRows, Results
from actors.backends.torch import memory, outputs
from actors.backends.torch.decoder import NvImageCodecDecoder
from actors.backends.torch.device import Device
from actors.backends.torch.kernels import KERNELS, KernelTable
from actors.backends.torch.scheduler import Finished, KernelScheduler
from actors.backends.torch.stacks import DecodedImages, PackedImages, Stack
from actors.blocks.failures import BackendBroken, RowFailure
from actors.codecs import open_picture
from actors.operations import Crop

_log = logging.getLogger("ingest")

# A forked child, such as a DataLoader's worker, drops the other threads' back ends, and a
# decoder's destructor would then wait for ever for threads that the child does not have.
_backends: "weakref.WeakSet[TorchBackend]" = weakref.WeakSet()
_kept_for_child: list["TorchBackend"] = []
os.register_at_fork(
    before=lambda: _kept_for_child.extend(_backends), after_in_parent=_kept_for_child.clear
)


class BatchDecoder(Protocol):
    def decode(
        self, files: Sequence[np.ndarray], regions: np.ndarray, sides: np.ndarray
    ) -> tuple[DecodedImages | None, np.ndarray]:
        """Returns the regions of the files that it took, and which those are."""


class TorchBackend:
    def __init__(self, device: str, *, regions: bool = True, fuses: bool = False) -> None:
        self.device = Device(device, fuses=fuses)
        self.regions = regions
        self.most_bytes = memory.budget(self.device.place)
        self.kernels: KernelTable = KERNELS
        _backends.add(self)

    @cached_property
    def decoder(self) -> BatchDecoder | None:
        if self.device.stream or (find_spec("nvidia") and find_spec("nvidia.nvimgcodec")):
            return NvImageCodecDecoder(self.device, regions=self.regions)
        return None

    def run(self, plan: DevicePlan) -> Results:
        """Carries out the plan, and waits until the device has finished."""
        results, device = Results(), self.device
        with device.current():
            for rows in memory.parts(plan, np.flatnonzero(plan.origins), self.most_bytes):
                self._run_or_split(plan, rows, results)
            for pieces in results.pieces.values():
                fits(partial(outputs.merge, pieces, device))  # They stay apart if it fails.
            device.wait()
        results.pieces = {n: results.pieces[n] for n in plan.chains.names if n in results.pieces}
        return results

    def fetch(self, arrays: torch.Tensor) -> np.ndarray:
        with self.device.current():
            return self.device.fetch(arrays)

    def _run_or_split(self, plan: DevicePlan, rows: np.ndarray, results: Results) -> None:
        part = Results()
        if not fits(lambda: self._run(plan, rows, part)):
            part = Results()
            torch.cuda.empty_cache()  # the decoders cannot use what torch keeps
            if len(rows) > 1:
                for half in np.array_split(rows, 2):
                    self._run_or_split(plan, half, results)
            else:
                self._run_on_the_cpu(plan, rows, part)
        results.add(part)

    def _run_on_the_cpu(self, plan: DevicePlan, row: np.ndarray, results: Results) -> None:
        """Runs the same kernels on the CPU, for a sample that is too large for the device."""
        height, width = plan.regions[row[0], 2:]
        if self.device.stream is None:
            raise BackendBroken(f"out of memory for a sample of {width}×{height} pixels")
        _log.warning(
            "%s has no room for a sample of %d×%d pixels", self.device.place, width, height
        )
        TorchBackend("cpu")._run(plan, row, results)
        for pieces in results.pieces.values():
            pieces[:] = [DeviceRows(rows, arrays.to(self.device.place)) for rows, arrays in pieces]

    def _run(self, plan: DevicePlan, rows: np.ndarray, results: Results) -> None:
        outputs.gather(self._finished(plan, rows, results), plan.chains, results, self.device)

    def _finished(self, plan: DevicePlan, rows: np.ndarray, results: Results) -> Iterator[Finished]:
        chains = plan.chains
        scheduler = KernelScheduler(self.kernels, plan.chains, results)
        for some, images in self._images(plan, rows, results):
            ids = np.flatnonzero(np.isin(chains.rows, some))
            yield from scheduler.from_images(ids, images, some.searchsorted(chains.rows[ids]))
        for some, volumes in self._volumes(plan, rows[plan.origins[rows] == CELL]):
            ids = np.flatnonzero(np.isin(chains.rows, some))
            yield from scheduler.from_stack(ids, volumes, chains.starts[ids])

    def _images(
        self, plan: DevicePlan, rows: np.ndarray, results: Results
    ) -> Iterator[tuple[np.ndarray, DecodedImages]]:
        files, others = (rows[plan.origins[rows] == origin] for origin in (FILE, PIXELS))
        if len(files) and self.decoder:
            decoded, taken = self.decoder.decode(
                plan.files(files), plan.regions[files], plan.sides[files]
            )
            if decoded and taken.any():
                yield files[taken], decoded
            files = files[~taken]
            results.refused += len(files)
        pixels = dict(zip(others.tolist(), plan.arrays(others), strict=True))
        for row, file in zip(files.tolist(), plan.files(files), strict=True):
            try:  # the host decodes what was refused, or says why not
                picture = open_picture(file.data, exif=False)
                pixels[row] = picture.decode(Crop(*plan.regions[row].tolist())).copy()
            except RowFailure as failure:
                results.failures[row] = blocks.describe(failure)
        if some := sorted(pixels):
            yield np.array(some), PackedImages.of([pixels[row] for row in some], self.device)

    def _volumes(self, plan: DevicePlan, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Stack]]:
        alike: dict[object, dict[int, np.ndarray]] = defaultdict(dict)
        for row, volume in zip(rows.tolist(), plan.arrays(rows), strict=True):
            alike[volume.shape, volume.dtype][row] = volume
        for group in alike.values():
            volumes = [*group.values()]
            voxels = self.device.send_joined(volumes).view(-1, *volumes[0].shape)
            sides = np.tile(voxels.shape[1:-1], (len(group), 1))
            yield np.array([*group]), Stack(voxels, sides, self.device)


def fits(work: Callable[[], object]) -> bool:
    """Runs the work, and returns False if it ran out of memory. That memory is then free."""
    try:
        work()
    except (torch.OutOfMemoryError, MemoryError):
        return False
    return True
