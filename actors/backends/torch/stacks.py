"""Images or volumes of different sizes, held so that one kernel works on all of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np
import torch

from actors.backends.torch.device import Device


@dataclass
class PackedImages:
    """Images end to end, with no padding. After the last, `data` has room for one more row."""

    data: torch.Tensor
    starts: np.ndarray
    pitches: np.ndarray
    """The number of values from one row to the next."""
    sides: np.ndarray
    channels: int
    device: Device

    @classmethod
    def of(cls, images: Sequence[np.ndarray], device: Device) -> Self:
        shapes = np.array([image.shape for image in images])
        sizes, pitches = shapes.prod(1), shapes[:, 1:].prod(1)
        data = device.send_joined([*images, np.zeros(pitches.max(), images[0].dtype)])
        return cls(data, sizes.cumsum() - sizes, pitches, shapes[:, :2], shapes[0, 2], device)

    def packed(self) -> Self:
        return self

    def take(self, rows: np.ndarray) -> Self:
        starts, pitches, sides = self.starts[rows], self.pitches[rows], self.sides[rows]
        return replace(self, starts=starts, pitches=pitches, sides=sides)


class DecodedImages(Protocol):
    """A decoder's images, on which each chain's first operation works."""

    def packed(self) -> PackedImages: ...

    def take(self, rows: np.ndarray) -> Self: ...


@dataclass
class Stack:
    """Images that are padded to one size. No kernel lets the padding into a result."""

    pixels: torch.Tensor
    """N,H,W,C or N,D,H,W,C. A kernel may overwrite it."""
    sides: np.ndarray
    device: Device

    @property
    def channels(self) -> int:
        return self.pixels.shape[-1]

    def having(self, pixels: torch.Tensor) -> "Stack":
        return Stack(pixels, self.sides, self.device)

    def each(self, *values: np.ndarray, dtype: type = np.float32) -> Sequence[torch.Tensor]:
        """Sends arrays with a value for each sample to the device, shaped to broadcast."""
        sent = self.device.send(np.array(values), dtype)
        return sent.view(*sent.shape, *[1] * (self.pixels.ndim - 1)).unbind()

    def places(self, dtype: torch.dtype = torch.int64) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns each pixel's row and column, shaped to broadcast."""
        rows, columns = (self.device.arange(side, dtype) for side in self.pixels.shape[1:3])
        return rows.view(1, -1, 1, 1), columns.view(1, 1, -1, 1)

    def inside(self, margin: int = 0) -> torch.Tensor:
        """Returns N,H,W,1 flags for the pixels that lie at least `margin` inside their image."""
        rows, columns = self.places()
        bottom, right = self.each(*self.sides.T - margin, dtype=np.int64)
        return ((rows >= margin) & (rows < bottom)) & ((columns >= margin) & (columns < right))

    def padded_with(self, value: int) -> torch.Tensor:
        if (self.sides == self.pixels.shape[1:-1]).all():
            return self.pixels
        return torch.where(self.inside(), self.pixels, value)

    def packed(self) -> PackedImages:
        count, height, width, channels = self.pixels.shape
        pitches = np.full(count, width * channels)
        starts = np.arange(count) * height * pitches
        return PackedImages(
            self.pixels.reshape(-1), starts, pitches, self.sides, channels, self.device
        )

    def take(self, rows: np.ndarray) -> "Stack":
        sides = self.sides[rows]
        pixels = _corner(self.pixels, sides.max(0)).index_select(0, self.device.send(rows))
        return Stack(pixels, sides, self.device)

    def fits(self, part: "Stack") -> bool:
        return (self.channels, self.pixels.dtype) == (part.channels, part.pixels.dtype)

    def put(self, rows: np.ndarray, part: "Stack") -> "Stack":
        """Returns the stack with these rows replaced by a part that fits."""
        pixels, sides = self.pixels, self.sides.copy()
        sides[rows], needed = part.sides, part.pixels.shape[1:-1]
        if np.greater(needed, pixels.shape[1:-1]).any():
            grown = np.maximum(needed, pixels.shape[1:-1]).tolist()
            pixels = pixels.new_empty(len(pixels), *grown, self.channels)
            _corner(pixels, self.pixels.shape[1:-1]).copy_(self.pixels)
        _corner(pixels, needed).index_copy_(0, self.device.send(rows), part.pixels)
        return Stack(pixels, sides, self.device)


def _corner(pixels: torch.Tensor, sides: Sequence[int]) -> torch.Tensor:
    for axis, side in enumerate(sides, 1):
        pixels = pixels.narrow(axis, 0, int(side))
    return pixels


def as_bytes(values: torch.Tensor) -> torch.Tensor:
    """Rounds floats to bytes. The floats are overwritten."""
    return values.round_().clamp_(0, 255).to(torch.uint8)


def padded(arrays: Sequence[np.ndarray], sides: Any) -> np.ndarray:
    stack = np.zeros((len(arrays), *sides, arrays[0].shape[2]), arrays[0].dtype)
    for room, array in zip(stack, arrays, strict=True):
        room[: array.shape[0], : array.shape[1]] = array
    return stack
