"""The `torch` back end: batched decoding, then a fixed number of kernels for the whole batch."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torchvision.io import ImageReadMode, decode_jpeg

from actors.backends.program import Program, colour_table
from actors.operations import GREY_WEIGHTS

warnings.filterwarnings("ignore", "The image decoding and encoding capabilities of TorchVision")


class Backend:
    antialiases = False

    def __init__(self, device: str) -> None:
        self._device = torch.device(device)
        # A stream of its own, so that decoding overlaps training and the other decode thread.
        self._stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None
        self._grey = torch.tensor(GREY_WEIGHTS, dtype=torch.float64, device=self._device)

    def run(self, programs: Sequence[Program]) -> torch.Tensor:
        with torch.cuda.stream(self._stream):
            files = [torch.frombuffer(bytearray(p.jpeg.data), dtype=torch.uint8) for p in programs]
            decoded = decode_jpeg(files, ImageReadMode.RGB, self._device)
            for program, image in zip(programs, decoded, strict=True):
                if image.shape != (3, program.jpeg.height, program.jpeg.width):
                    raise RuntimeError("the decoder and the header disagree about the size")
            images = self._resample(torch.cat([image.reshape(-1) for image in decoded]), programs)
            slots = max(len(program.colours) for program in programs)
            for slot in self._send(colour_table(programs)[:, :slots]).unbind(1):
                images = self._recolour(images, slot)
            result = images.permute(0, 2, 3, 1).to(
                torch.uint8, memory_format=torch.contiguous_format
            )
        if self._stream:
            self._stream.synchronize()
        return result

    def to_host(self, batch: torch.Tensor) -> np.ndarray:
        with torch.cuda.stream(self._stream):
            return batch.cpu().numpy()

    def _send(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(self._device)

    def _resample(self, planes: torch.Tensor, programs: Sequence[Program]) -> torch.Tensor:
        """Crops, resize and flips of a ragged batch, as four gathers from its planes end to end."""
        sizes = np.array([(program.jpeg.height, program.jpeg.width) for program in programs])
        areas = np.repeat(sizes.prod(1), 3)
        starts = (np.cumsum(areas) - areas).reshape(-1, 3, 1)
        rows, down = _taps(programs, axis=0)
        columns, across = _taps(programs, axis=1)
        row_starts = self._send((starts + (rows * sizes[:, 1:])[:, :, None]).astype(np.int32))
        left, right = self._send(columns.astype(np.int32))[:, :, None, None, :]
        to_right, to_bottom = (
            self._send(across)[:, None, None, :],
            self._send(down)[:, None, :, None],
        )

        def gather(index: torch.Tensor) -> torch.Tensor:
            return planes.index_select(0, index.view(-1)).view(index.shape).float()

        top, bottom = (
            _blend(gather(start + left), gather(start + right), to_right)
            for start in row_starts[..., None]
        )
        return _blend(top, bottom, to_bottom).round_()

    def _recolour(self, images: torch.Tensor, slot: torch.Tensor) -> torch.Tensor:
        a, b, c = slot.T[..., None, None, None]
        red, green, blue = images.split(1, dim=1)
        grey = red * GREY_WEIGHTS[0] + green * GREY_WEIGHTS[1] + blue * GREY_WEIGHTS[2]
        # These sums of integers are exact, so no sample depends on how the batch is reduced.
        sums = images.sum((2, 3), dtype=torch.float64)
        mean = ((sums * self._grey).sum(1) / red[0].numel()).round_().float()
        return images.mul_(a).add_(grey * b + mean.view_as(c) * c).round_().clamp_(0, 255)


def _blend(first: torch.Tensor, second: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    # Not torch.lerp, whose vector and scalar loops may round differently.
    return second.sub_(first).mul_(weight).add_(first)


def _taps(programs: Sequence[Program], axis: int) -> tuple[np.ndarray, np.ndarray]:
    """For each output pixel on this axis, its two source pixels (2,B,N) and the second's weight."""
    start, extent, resized, offset, flip = np.array(
        [
            (p.region[axis], p.region[axis + 2], p.resized[axis], p.window[axis], p.flips[axis])
            for p in programs
        ]
    ).T[..., None]
    steps = np.arange(programs[0].window[axis + 2])
    centres = (offset + np.where(flip, steps[::-1], steps) + 0.5) * extent / resized - 0.5
    centres = np.clip(centres, 0, extent - 1)
    before = centres.astype(np.int64)
    taps = start + np.stack([before, np.minimum(before + 1, extent - 1)])
    return taps, (centres - before).astype(np.float32)
