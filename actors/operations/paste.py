"""An operation that brings in pixels of another sample."""

from dataclasses import dataclass

import numpy as np

from actors.operations.base import Operation
from actors.operations.geometry import ResizeTo


@dataclass(slots=True)
class Paste(Operation):
    """Resizes the pixels, and puts them over the image from this corner on."""

    top: int
    left: int
    pixels: np.ndarray
    resize: ResizeTo
