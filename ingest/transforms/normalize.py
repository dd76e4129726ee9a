"""From pixels to the model's floats."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from actors.kinds import Coefficients, Settings
from ingest import arguments
from ingest.errors import ConfigError
from ingest.transforms.base import TrainerTransform

FLOAT_DTYPES = "float32", "float16", "bfloat16", "float64"


def dtype_name(dtype: Any) -> str:
    """Returns the name of a type of NumPy, torch, TensorFlow or JAX, or a name as it is."""
    name = getattr(dtype, "__name__", None) or getattr(dtype, "name", None) or dtype
    return str(name).removeprefix("torch.")


class ConvertFloats(TrainerTransform):
    """Ends a translated chain that asked for floats of another type than float32."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype

    def configure(self, settings: Settings) -> Settings:
        return replace(settings, float_dtype=self.dtype)


class Normalize(TrainerTransform):
    """Turns pixels into floats, as (x / max_value - mean) / std.

    It runs on the trainer's device, so only erasing and mixing may follow it.

    Args:
        mean: The mean of each channel, for images from 0 to 1.
        std: The deviation of each channel, on the same scale.
        inplace: It is accepted as in torchvision, and changes nothing.
        max_value: The value of white. The default is the largest value of an 8-bit or 16-bit type,
            and 1 for floats.
        dtype: float32, float16, bfloat16 or float64, as a name or as any array library's type.

    >>> sample = {"image": np.uint8([[[0, 51, 255]]]), "index": 0}
    >>> step = T.Normalize(mean=[0.5] * 3, std=[0.5] * 3)
    >>> print(ingest.Recipe([step])(sample)["image"].ravel().round(2))
    [-1.  -0.6  1. ]
    """

    is_single = True

    def __init__(
        self,
        mean: Sequence[float],
        std: Sequence[float],
        inplace: bool = False,
        *,
        max_value: float | None = None,
        dtype: Any = "float32",
    ) -> None:
        self.dtype = arguments.choice("dtype", dtype_name(dtype), FLOAT_DTYPES)
        self.mean = tuple(arguments.number("mean", value) for value in np.ravel(mean).tolist())
        self.std = tuple(arguments.number("std", value) for value in np.ravel(std).tolist())
        self.max_value = max_value
        if max_value is not None:
            self.max_value = arguments.number("max_value", max_value, 1e-30)
        if not self.std or not all(self.std):
            raise ConfigError(f"std must be one number for each channel, none zero, not {std!r}")

    def configure(self, settings: Settings) -> Settings:
        return replace(
            settings,
            normalisation=self._coefficients,
            finds_white=not self.max_value,
            float_dtype=self.dtype,
        )

    def _coefficients(self, channels: int) -> Coefficients:
        if channels % len(self.mean) or channels % len(self.std):  # views repeat the channels
            raise ConfigError(f"{self} does not fit images of {channels} channels")
        white = self.max_value or 255
        offset = np.resize(white * np.array(self.mean), channels)
        scale = np.resize(1 / (white * np.array(self.std)), channels)
        return offset.astype(np.float32), scale.astype(np.float32)
