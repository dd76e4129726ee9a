"""Transforms that swap channels, or add the flaws of a sensor or a file."""

import math
from collections.abc import Iterator, Sequence

from actors import operations as op
from actors.operations import Canvas, Operation
from ingest import arguments
from ingest.transforms.base import SampleTransform
from ingest.transforms.rng import Rng


class Identity(SampleTransform):
    """Changes nothing.

    >>> steps = [T.CenterCrop(64), T.RandomChoice([T.Identity(), T.Grayscale(3)])]
    >>> ingest.Recipe(steps)(source[0])["image"].shape
    (3, 64, 64)
    """

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        return iter(())


class RGB(SampleTransform):
    """Turns a grey image into three equal channels.

    >>> sample = {"image": np.uint8([[[7]]]), "index": 0}
    >>> ingest.Recipe([T.RGB()], pixels="stored")(sample)["image"].tolist()
    [[[7]], [[7]], [[7]]]
    """

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        yield op.Rgb()


class RandomChannelPermutation(SampleTransform):
    """Shuffles red, green and blue.

    >>> sample = {"image": np.uint8([[[1, 2, 3]]]), "index": 0}
    >>> sorted(ingest.Recipe([T.RandomChannelPermutation()])(sample)["image"].ravel().tolist())
    [1, 2, 3]
    """

    is_random = True

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        rng.shuffle(order := [0, 1, 2])
        yield op.Permute(tuple(order))


class RandomPhotometricDistort(RandomChannelPermutation):
    """May change brightness, contrast, saturation, hue and the channels' order, as SSD does.

    Args:
        brightness: A range of factors.
        contrast: A range of factors.
        saturation: A range of factors.
        hue: A range of turns, between -0.5 and 0.5.
        p: The probability of each of the five changes.

    >>> steps = [T.CenterCrop(64), T.RandomPhotometricDistort(hue=(-0.1, 0.1), p=0.8)]
    >>> ingest.Recipe(steps)(source[0])["image"].shape
    (3, 64, 64)
    """

    def __init__(
        self,
        brightness: Sequence[float] = (0.875, 1.125),
        contrast: Sequence[float] = (0.5, 1.5),
        saturation: Sequence[float] = (0.5, 1.5),
        hue: Sequence[float] = (-0.05, 0.05),
        p: float = 0.5,
    ) -> None:
        self.brightness = arguments.interval("brightness", brightness, 0)
        self.contrast = arguments.interval("contrast", contrast, 0)
        self.saturation = arguments.interval("saturation", saturation, 0)
        self.hue = arguments.interval("hue", hue, -0.5, 0.5)
        self.p = arguments.number("p", p, 0, 1)

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        changes: list[tuple[type, tuple[float, float]]] = [
            (op.Brightness, self.brightness),
            (op.Saturation, self.saturation),
            (op.Hue, self.hue),
        ]
        changes.insert(1 if rng.happens(0.5) else 3, (op.Contrast, self.contrast))
        for kind, limits in changes:
            if rng.happens(self.p):
                yield kind(rng.uniform(*limits))
        if rng.happens(self.p):
            yield from super().draw(canvas, rng)


class GaussianNoise(SampleTransform):
    """Adds normal noise to each value.

    Args:
        mean: The noise's mean, for an image from 0 to 1.
        sigma: Its deviation, on the same scale.
        clip: Whether results are clipped to that range. Otherwise bytes wrap around.

    >>> steps = [T.CenterCrop(64), T.GaussianNoise(sigma=0.02)]
    >>> ingest.Recipe(steps)(source[0])["image"].shape
    (3, 64, 64)
    """

    is_random = True

    def __init__(self, mean: float = 0.0, sigma: float = 0.1, clip: bool = True) -> None:
        self.mean = arguments.number("mean", mean)
        self.sigma = arguments.number("sigma", sigma, 0, math.inf)
        self.clip = arguments.flag("clip", clip)

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        yield op.PixelNoise(self.mean, self.sigma, self.clip, rng.key())


class JPEG(SampleTransform):
    """Compresses the image as a JPEG, and decodes it again.

    Args:
        quality: A quality from 1 to 100, or a range to draw it from.

    >>> steps = [T.CenterCrop(64), T.JPEG((30, 90))]
    >>> ingest.Recipe(steps)(source[0])["image"].shape
    (3, 64, 64)
    """

    def __init__(self, quality: int | Sequence[int]) -> None:
        ends = quality if isinstance(quality, Sequence) else (quality, quality)
        arguments.interval("quality", ends, 1, 100)
        self.quality = [arguments.integer("quality", end) for end in ends]

    @property
    def is_random(self) -> bool:
        return self.quality[0] < self.quality[1]

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        yield op.Recompress(rng.integer(*self.quality))
