"""Covers a rectangle: in the worker, or after `Normalize` in the trainer."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from actors import operations as op
from actors.operations import Canvas, Operation
from ingest import arguments
from ingest.errors import ConfigError
from ingest.transforms.base import Batch, SampleTransform
from ingest.transforms.geometry.basic import random_window
from ingest.transforms.rng import Rng


class RandomErasing(SampleTransform):
    """Sometimes covers a rectangle of the image. A label map stays whole.

    Args:
        p: The probability that it is applied.
        scale: The least and the most share of the image's area.
        ratio: The least and the most ratio of the rectangle's height to its width.
        value: A number, one for each channel, or "random". Random values are standard normal after
            `Normalize`, and any byte before it.
        inplace: It is accepted as in torchvision, and changes nothing.

    >>> steps = [T.CenterCrop(64), T.RandomErasing(p=0.25, value="random")]
    >>> ingest.Recipe(steps)(source[0])["image"].shape
    (3, 64, 64)
    """

    erases = is_random = True

    def __init__(
        self,
        p: float = 0.5,
        scale: Sequence[float] = (0.02, 0.33),
        ratio: Sequence[float] = (0.3, 3.3),
        value: float | Sequence[float] | str = 0.0,
        inplace: bool = False,
    ) -> None:
        self.p = arguments.number("p", p, 0, 1)
        self.scale = arguments.interval("scale", scale, 0, 1)
        self.ratio = arguments.interval("ratio", ratio, 1e-6)
        self.value: str | list[float] = "random"
        if not (isinstance(value, str) and value == "random"):
            self.value = [arguments.number("value", one) for one in np.ravel(value).tolist()]

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        if area := self._area(canvas, rng):
            yield op.Erase(area, self._values(area, 3, rng, as_bytes=True))

    def on_batch(self, batch: Batch, rng: Rng) -> None:
        height, width, channels = batch.images.shape[-3:]
        if self.value != "random" and len(self.value) not in (1, channels):
            raise ConfigError(f"RandomErasing's value does not fit {channels} channels")
        for image, own in zip(batch.images, batch.rngs(), strict=True):
            if area := self._area(Canvas(height, width), own):
                values = self._values(area, channels, own, "uint8" in str(image.dtype))
                from_corner = image[..., area.top :, area.left :, :]
                covered = from_corner[..., : area.height, : area.width, :]
                covered[...] = values.item() if values.size == 1 else batch.send(values)

    def _area(self, canvas: Canvas, rng: Rng) -> op.Crop | None:
        for _ in range(10 if rng.happens(self.p) else 0):
            area = canvas.height * canvas.width * rng.uniform(*self.scale)
            ratio = math.exp(rng.uniform(*map(math.log, self.ratio)))
            height, width = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if height < canvas.height and width < canvas.width:
                return random_window(canvas, height, width, rng)
        return None

    def _values(self, area: op.Crop, channels: int, rng: Rng, as_bytes: bool) -> np.ndarray:
        if self.value != "random":
            values = np.array(self.value, np.float32)
            return values.clip(0, 255).astype(np.uint8) if as_bytes else values
        shape = area.height, area.width, channels
        generator = rng.generator()
        if as_bytes:
            return generator.integers(256, size=shape, dtype=np.uint8)
        return generator.standard_normal(shape, np.float32)
