"""Runs operations on one array: stretches of them in the compiled core, the rest in libraries."""

from collections.abc import Sequence

import numpy as np

from actors import operations as op
from actors.backends.cpu import geometry
from actors.backends.cpu.compiled import leading_steps
from actors.backends.cpu.kernels import execute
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
        if type(operation) is op.ResizeTo and operation.partial and _is_rgb(image):
            kept = rest.pop(0) if rest and type(rest[0]) is op.Crop else None
            assert kept is None or type(kept) is op.Crop
            image = geometry.resize(operation, image, kept)
            continue
        if not image.flags.writeable and type(operation) in (op.Brightness, op.Contrast, op.Erase):
            image = image.copy()
        image = execute(operation, image)
    return image


def _is_rgb(image: np.ndarray) -> bool:
    return image.dtype == np.uint8 and image.shape[2:] == (3,)
