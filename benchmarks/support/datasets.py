"""Larger datasets, made of links to a small one."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image

_ORIENTATION_TAG = 0x0112


@contextmanager
def linked(folder: str, times: int) -> Iterator[str]:
    """Class folders with each file of `folder`, or of its train split, `times` times over."""
    root = Path(folder).resolve()
    root = root / "train" if (root / "train").is_dir() else root
    with tempfile.TemporaryDirectory(prefix="ingest-bench-") as copy:
        for file in root.glob("*/*"):
            Path(copy, file.parent.name).mkdir(exist_ok=True)
            for number in range(times):
                Path(copy, file.parent.name, f"{number}_{file.name}").symlink_to(file)
        yield copy


@contextmanager
def large_photographs(folder: str, orientation: int, count: int = 6) -> Iterator[str]:
    """Class folders of 4000×3000 JPEGs of about 3.5 MB, saved as a phone saves them.

    Each is a mosaic of 16 of the folder's photographs, enlarged, with a sensor's noise.
    """
    rng, exif = np.random.default_rng(0), Image.Exif()
    exif[_ORIENTATION_TAG] = orientation
    with linked(folder, 1) as small, tempfile.TemporaryDirectory(prefix="ingest-bench-") as large:
        paths = sorted(Path(small).glob("*/*"))
        for number in range(count):
            (place := Path(large, str(number % 2))).mkdir(exist_ok=True)
            tiles = [
                np.asarray(Image.open(paths[at]).convert("RGB").resize((1000, 750)))
                for at in rng.integers(len(paths), size=16)
            ]
            mosaic = np.vstack([np.hstack(tiles[at : at + 4]) for at in range(0, 16, 4)])
            noisy = mosaic + rng.integers(-3, 4, (3000, 4000, 1), np.int16)
            photograph = Image.fromarray(noisy.clip(0, 255).astype(np.uint8))
            photograph.save(place / f"{number}.jpg", quality=93, exif=exif)
        yield large
