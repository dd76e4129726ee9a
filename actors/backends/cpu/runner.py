"""Runs operations on one array: stretches of them in the compiled core, the rest in libraries."""

from collections.abc import Sequence

import numpy as np

from actors import operations as op
from actors.backends.cpu import effects
from actors.backends.cpu.compiled import leading_steps
from actors.backends.cpu.kernels import KERNELS, execute
from actors.blocks.failures import BadRecipe
from actors.core import library, tasks


def run(operations: Sequence[op.Operation], image: np.ndarray) -> np.ndarray:
    """Applies the operations. The input may be overwritten, unless it is read-only."""
    rest, has_core = list(operations), library.load() is not None
    while rest:
        if has_core and _is_rgb(image) and type(rest[0]) is not op.Crop:  # which copies nothing
            steps, sides = leading_steps(rest, image.shape[:2])
            if steps and (result := tasks.transform(image, steps, sides)) is not None:
                image, rest = result, rest[len(steps) :]
                continue
        operation = rest.pop(0)
        if not image.flags.writeable and type(operation) in (op.Brightness, op.Contrast, op.Erase):
            image = image.copy()
        image = execute(operation, image)
    return image


def _is_rgb(image: np.ndarray) -> bool:
    return image.dtype == np.uint8 and image.shape[2:] == (3,)


def _paste(paste: op.Paste, image: np.ndarray) -> np.ndarray:
    if (paste.pixels.dtype, paste.pixels.shape[2]) != (image.dtype, image.shape[2]):
        raise BadRecipe("the images of a mosaic must have the same channels and number type")
    image = np.require(image, requirements="W")
    resized = run([paste.resize], paste.pixels)
    image[paste.top :, paste.left :][: len(resized), : resized.shape[1]] = resized
    return image


def _weighted_sum(mixture: op.WeightedSum, image: np.ndarray) -> np.ndarray:
    total = np.zeros(effects.bytes_of(image).shape, np.float32)
    for weight, chain in zip(mixture.weights, mixture.chains, strict=True):
        total += run(chain, image.copy()) * np.float32(weight)
    return total.round().clip(0, 255).astype(np.uint8)


KERNELS.update({op.Paste: _paste, op.WeightedSum: _weighted_sum})  # these run other operations
