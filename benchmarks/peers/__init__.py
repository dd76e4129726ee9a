"""The training recipes on each loader, as that loader's own guide would write them.

A builder takes `(folder, size, batch_size, cores)` and returns a function that yields one epoch
of (images, labels), the images as one float32 array. None keeps decoded pixels.
"""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

Epoch = Callable[[], Iterable[tuple[Any, Any]]]

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
SCALE = (0.08, 1.0)
RATIO = (0.75, 1.333)
JITTER = 0.4
ERASING = 0.25


def list_files(folder: str) -> tuple[list[str], list[int]]:
    classes = sorted(path for path in Path(folder).iterdir() if path.is_dir())
    pairs = [(str(f), label) for label, path in enumerate(classes) for f in sorted(path.iterdir())]
    return [path for path, _ in pairs], [label for _, label in pairs]
