"""Hands arrays to torchvision's transforms."""

from typing import Any

import numpy as np
import torch


def channels_first(pixels: np.ndarray, float_dtype: str) -> torch.Tensor:
    image = torch.from_numpy(np.ascontiguousarray(np.moveaxis(pixels, -1, 0)))
    return image.to(getattr(torch, float_dtype)) if image.dtype == torch.float32 else image


def with_mask(transform: Any, image: Any, labels: np.ndarray) -> tuple[Any, np.ndarray]:
    """Calls a v2 transform, which knows its inputs by their types, on an image and its mask."""
    from torchvision import tv_tensors

    # Wide enough for any fill, and a type that all of torchvision's kernels take.
    mask = tv_tensors.Mask(labels.astype(np.int32))
    image = tv_tensors.Image(image) if isinstance(image, torch.Tensor) else image
    image, mask = transform(image, mask)
    return image, mask.numpy()
