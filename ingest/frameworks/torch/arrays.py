"""Finishes batches on a torch device. Pixels are sent as bytes, and converted there."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from actors.kinds import Coefficients
from actors.kinds.any_size import padded_by_copying
from actors.operations import Sides
from ingest.pipeline.collate import RawBatch
from ingest.pipeline.numpy import NumpyLibrary
from ingest.pipeline.pipeline import Pipeline


class HostLibrary(NumpyLibrary):
    """Finishes tensors on the CPU with NumPy. Only the last conversion, to bfloat16, is torch's."""

    def floats(self, images: np.ndarray, dtype: str) -> torch.Tensor:
        return torch.from_numpy(images).to(getattr(torch, dtype))


@dataclass(frozen=True)
class TorchLibrary:
    device: torch.device

    def send(self, array: np.ndarray) -> torch.Tensor:
        if self.device.type != "cuda":
            return torch.from_numpy(np.require(array, requirements="W")).to(self.device)
        # torch recycles pinned memory, but not before the copy out of it has finished.
        dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
        pinned = torch.empty(array.shape, dtype=dtype, device="cpu", pin_memory=True)
        pinned.numpy()[...] = array
        return pinned.to(self.device, non_blocking=True)

    def pixels(
        self,
        values: np.ndarray | torch.Tensor,
        coefficients: Coefficients | None,
        channel_axis: int,
    ) -> torch.Tensor:
        images = values.to(self.device) if isinstance(values, torch.Tensor) else self.send(values)
        if coefficients:
            offset, scale = self.send(np.stack(coefficients))
            images = images.float().sub_(offset).mul_(scale)
        return images.movedim(-1, channel_axis)  # the memory stays channels-last, as cuDNN prefers

    def padded(
        self, images: Sequence[Any], sides: Sides, coefficients: Coefficients | None, axis: int
    ) -> torch.Tensor:
        images = [
            i.to(self.device) if isinstance(i, torch.Tensor) else self.send(i) for i in images
        ]
        zeros = images[0].new_zeros((len(images), *sides, images[0].shape[2]))
        return padded_by_copying(self, images, zeros, coefficients, axis)

    def floats(self, images: torch.Tensor, dtype: str) -> torch.Tensor:
        return images.to(getattr(torch, dtype))

    def indices(self, values: np.ndarray, offset: int, dtype: str) -> torch.Tensor:
        narrow = values if values.dtype == np.uint8 else values.astype(np.int32)
        return self.send(narrow).int().add_(offset).to(getattr(torch, dtype))

    def channels_last(self, images: torch.Tensor, channel_axis: int) -> torch.Tensor:
        return images.movedim(channel_axis, -1)

    def blend(self, images: torch.Tensor, share: float) -> None:
        mixed = images * share + images.roll(1, 0) * (1 - share)
        images.copy_(mixed if images.is_floating_point() else mixed.round_())


def finished_on(device: str, pipeline: Pipeline, raw: RawBatch) -> dict[str, Any]:
    """Finishes a batch whose media fields become tensors on this device."""
    library = HostLibrary() if device == "cpu" else TorchLibrary(torch.device(device))
    batch = pipeline.finisher(library)(raw)
    return batch | {n: torch.as_tensor(batch[n], device=device) for n in pipeline.recipe.sizes}
