"""Transforms that leave every pixel in its place."""

import math
from collections.abc import Iterator, Sequence

from actors import operations as op
from actors.operations import Canvas, Operation
from ingest import arguments
from ingest.errors import ConfigError
from ingest.transforms.base import ProbabilisticTransform, SampleTransform
from ingest.transforms.rng import Rng

Amount = float | Sequence[float] | None


class ColorJitter(SampleTransform):
    """Changes brightness, contrast, saturation and hue, in random order.

    Args:
        brightness: A range of factors, or a number a for (1 - a, 1 + a).
        contrast: A range of factors, or a number a for (1 - a, 1 + a).
        saturation: A range of factors, or a number a for (1 - a, 1 + a).
        hue: A range of turns between -0.5 and 0.5, or a number a for (-a, a).

    >>> sample = {"image": np.dstack([np.uint8([[10, 100]])] * 3), "index": 0}
    >>> ingest.Recipe([T.ColorJitter(brightness=(2, 2))])(sample)["image"][0].tolist()
    [[20, 200]]
    """

    def __init__(
        self,
        brightness: Amount = None,
        contrast: Amount = None,
        saturation: Amount = None,
        hue: Amount = None,
    ) -> None:
        self.brightness = _range("brightness", brightness, 1, 0, math.inf)
        self.contrast = _range("contrast", contrast, 1, 0, math.inf)
        self.saturation = _range("saturation", saturation, 1, 0, math.inf)
        self.hue = _range("hue", hue, 0, -0.5, 0.5)

    @property
    def is_random(self) -> bool:
        ranges = self.brightness, self.contrast, self.saturation, self.hue
        return any(limits and limits[0] < limits[1] for limits in ranges)

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        operations = [
            operation(rng.uniform(*limits))
            for operation, limits in (
                (op.Brightness, self.brightness),
                (op.Contrast, self.contrast),
                (op.Saturation, self.saturation),
                (op.Hue, self.hue),
            )
            if limits
        ]
        rng.shuffle(operations)
        yield from operations


class Grayscale(SampleTransform):
    """Makes the image grey.

    Args:
        num_output_channels: 1, or 3 for three equal channels.

    >>> sample = {"image": np.uint8([[[255, 0, 0]]]), "index": 0}
    >>> ingest.Recipe([T.Grayscale()], layout="channels_last")(sample)["image"].tolist()
    [[[76]]]
    """

    def __init__(self, num_output_channels: int = 1) -> None:
        self.num_output_channels = arguments.choice(
            "num_output_channels", num_output_channels, (1, 3)
        )

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        yield op.Grey(self.num_output_channels)


class _Sometimes(ProbabilisticTransform):
    _operation: Operation

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        if rng.happens(self.p):
            yield self._operation


class RandomGrayscale(_Sometimes):
    """Sometimes makes the image grey, on all three channels.

    Args:
        p: The probability that it is applied.

    >>> sample = {"image": np.uint8([[[255, 0, 0]]]), "index": 0}
    >>> ingest.Recipe([T.RandomGrayscale(p=1)], layout="channels_last")(sample)["image"].tolist()
    [[[76, 76, 76]]]
    """

    _operation = op.Grey()

    def __init__(self, p: float = 0.1) -> None:
        super().__init__(p)


class RandomInvert(_Sometimes):
    """Sometimes turns the image into its negative.

    Args:
        p: The probability that it is applied.

    >>> sample = {"image": np.dstack([np.uint8([[0, 55]])] * 3), "index": 0}
    >>> ingest.Recipe([T.RandomInvert(p=1)])(sample)["image"][0].tolist()
    [[255, 200]]
    """

    _operation = op.Solarize(0)


class RandomAutocontrast(_Sometimes):
    """Sometimes stretches each channel to the whole range.

    Args:
        p: The probability that it is applied.

    >>> sample = {"image": np.dstack([np.uint8([[100, 110, 151]])] * 3), "index": 0}
    >>> ingest.Recipe([T.RandomAutocontrast(p=1)])(sample)["image"][0].tolist()
    [[0, 50, 255]]
    """

    _operation = op.Autocontrast()


class RandomEqualize(_Sometimes):
    """Sometimes evens out each channel's histogram.

    Args:
        p: The probability that it is applied.

    >>> steps = [T.CenterCrop(64), T.RandomEqualize(p=0.2)]
    >>> ingest.Recipe(steps)(source[0])["image"].shape
    (3, 64, 64)
    """

    _operation = op.Equalize()


class RandomSolarize(_Sometimes):
    """Sometimes inverts the bright values.

    Args:
        threshold: The least value that is inverted, from 0 to 255.
        p: The probability that it is applied.

    >>> sample = {"image": np.dstack([np.uint8([[100, 200]])] * 3), "index": 0}
    >>> ingest.Recipe([T.RandomSolarize(128, p=1)])(sample)["image"][0].tolist()
    [[100, 55]]
    """

    def __init__(self, threshold: float, p: float = 0.5) -> None:
        self.threshold = arguments.number("threshold", threshold, 0, 256)
        self._operation = op.Solarize(self.threshold)
        super().__init__(p)


class RandomPosterize(_Sometimes):
    """Sometimes keeps only the highest bits of each value.

    Args:
        bits: How many bits are kept, from 0 to 8.
        p: The probability that it is applied.

    >>> sample = {"image": np.dstack([np.uint8([[60, 100, 255]])] * 3), "index": 0}
    >>> ingest.Recipe([T.RandomPosterize(bits=2, p=1)])(sample)["image"][0].tolist()
    [[0, 64, 192]]
    """

    def __init__(self, bits: int, p: float = 0.5) -> None:
        self.bits = arguments.choice("bits", arguments.integer("bits", bits), range(9))
        self._operation = op.Posterize(self.bits)
        super().__init__(p)


class RandomAdjustSharpness(_Sometimes):
    """Sometimes sharpens or blurs the image.

    Args:
        sharpness_factor: 0 blurs, 1 changes nothing, and 2 sharpens.
        p: The probability that it is applied.

    >>> steps = [T.CenterCrop(64), T.RandomAdjustSharpness(2, p=0.5)]
    >>> ingest.Recipe(steps)(source[0])["image"].shape
    (3, 64, 64)
    """

    def __init__(self, sharpness_factor: float, p: float = 0.5) -> None:
        self.sharpness_factor = arguments.number("sharpness_factor", sharpness_factor, 0)
        self._operation = op.Sharpness(self.sharpness_factor)
        super().__init__(p)


class GaussianBlur(SampleTransform):
    """Blurs the image with a Gaussian kernel.

    Args:
        kernel_size: An odd side, or (width, height).
        sigma: The deviation in pixels, or a range to draw it from.

    >>> sample = {"image": np.dstack([np.uint8([[0, 0, 100, 0, 0]])] * 3), "index": 0}
    >>> ingest.Recipe([T.GaussianBlur((3, 1), sigma=1.0)])(sample)["image"][0].tolist()
    [[0, 27, 45, 27, 0]]
    """

    _mirrored = True

    def __init__(
        self, kernel_size: int | Sequence[int], sigma: float | Sequence[float] = (0.1, 2.0)
    ) -> None:
        self.kernel_size = arguments.size("kernel_size", kernel_size)
        if not all(side % 2 for side in self.kernel_size):
            raise ConfigError(f"kernel_size must be odd, not {kernel_size!r}")
        limits = sigma if isinstance(sigma, Sequence) else (sigma, sigma)
        self.sigma = arguments.interval("sigma", limits, 1e-6)

    @property
    def is_random(self) -> bool:
        return self.sigma[0] < self.sigma[1]

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        width, height = self.kernel_size
        yield op.Blur(rng.uniform(*self.sigma), height, width, self._mirrored)


def _range(
    name: str, amount: Amount, neutral: float, low: float, high: float
) -> tuple[float, float] | None:
    if amount is None:
        return None
    if not isinstance(amount, Sequence):
        spread = arguments.number(name, amount, 0, high)
        amount = (max(low, neutral - spread), neutral + spread)
    limits = arguments.interval(name, amount, low, high)
    return None if limits == (neutral, neutral) else limits
