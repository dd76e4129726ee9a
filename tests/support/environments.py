"""A fresh virtual environment, made without a network."""

import os
import shutil
import sys
import sysconfig
from contextlib import suppress
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.processes import run


def needed(requirements):
    """The names of the installed distributions that these require, at any depth."""
    seen, todo = set(), [(requirements, ())]
    while todo:
        lines, extras = todo.pop()
        for wanted in map(Requirement, lines):
            key = canonicalize_name(wanted.name), frozenset(wanted.extras)
            applies = not wanted.marker or any(
                wanted.marker.evaluate({"extra": extra}) for extra in ("", *extras)
            )
            if applies and key not in seen:
                seen.add(key)
                todo.append((distribution(wanted.name).requires or (), wanted.extras))
    return {name for name, _ in seen}


def environment_with(requirements, folder):
    """Its `bin`. Those packages alone are linked in, so an undeclared import fails there."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for package in map(distribution, needed(requirements)):
        for file in package.files:
            if file.parts[0] != ".." and not (link := site / file).exists():
                link.parent.mkdir(parents=True, exist_ok=True)
                # OpenCV's loader goes wrong if its real place is not on the path.
                place = shutil.copy if str(file) == "cv2/__init__.py" else os.symlink
                with suppress(FileExistsError):  # a link to a file that its package lacks
                    place(package.locate_file(file), link)
    return folder / "bin"
