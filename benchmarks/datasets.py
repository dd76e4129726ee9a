"""Larger datasets, made of links to a small one."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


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
