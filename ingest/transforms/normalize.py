"""From uint8 pixels to the model's float32."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from actors.kinds import Coefficients, Settings
from ingest import arguments
from ingest.errors import ConfigError
from ingest.transforms.base import TrainerTransform


class Normalize(TrainerTransform):
    """(x - 255 * mean) / (255 * std) as float32, with `mean` and `std` given for 0..1 images.

    It runs on the trainer's device, so it is a recipe's last step. `inplace` changes nothing.
    """

    is_single = True

    def __init__(self, mean: Sequence[float], std: Sequence[float], inplace: bool = False) -> None:
        self.mean = tuple(arguments.number("mean", value) for value in np.ravel(mean).tolist())
        self.std = tuple(arguments.number("std", value) for value in np.ravel(std).tolist())
        if not self.std or not all(self.std):
            raise ConfigError(f"std must be one number for each channel, none zero, not {std!r}")

    def configure(self, settings: Settings) -> Settings:
        return replace(settings, normalisation=self._coefficients)

    def _coefficients(self, channels: int) -> Coefficients:
        if channels % len(self.mean) or channels % len(self.std):  # views repeat the channels
            raise ConfigError(f"{self} does not fit images of {channels} channels")
        offset = np.resize(255 * np.array(self.mean), channels)
        scale = np.resize(1 / (255 * np.array(self.std)), channels)
        return offset.astype(np.float32), scale.astype(np.float32)
