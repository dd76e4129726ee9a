"""Lists the images below a folder, and counts what it passes over."""

import os
from collections import Counter
from collections.abc import Iterator

from ingest.errors import SourceError

IMAGE_EXTENSIONS = frozenset(
    {
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".png", ".apng", ".gif", ".bmp"),
        *(".tif", ".tiff", ".webp", ".avif", ".avifs", ".ppm", ".pgm", ".pbm", ".pnm"),
    }
)


class Walker:
    def __init__(self) -> None:
        self.ignored: Counter[str] = Counter()

    def scan(self, folder: str) -> tuple[list[str], list[str]]:
        """The folder's own subfolders, in byte order, and its own images."""
        folders, images = [], []
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    name = entry.name
                    if name.startswith(".") or name == "__MACOSX":
                        self.ignored["hidden"] += 1
                    elif entry.is_dir():
                        folders.append(name)
                    elif entry.is_symlink() and not os.path.exists(entry.path):
                        # It may have been a whole class, so passing over it could shift labels.
                        raise SourceError(f"{entry.path} is a broken link; mend or remove it")
                    elif name[name.rfind(".") :].lower() in IMAGE_EXTENSIONS and entry.is_file():
                        images.append(name)
                    else:
                        self.ignored["not an image"] += 1
        except OSError as error:
            raise SourceError(f"cannot list {folder}: {error.strerror}") from None
        return sorted(folders, key=os.fsencode), images

    def images_below(self, root: str, folder: str) -> list[bytes]:
        """At any depth in `root/folder`, relative to `root`, in byte order."""
        return sorted(map(os.fsencode, self._walk(root, folder, frozenset())))

    def _walk(self, root: str, folder: str, above: frozenset[str]) -> Iterator[str]:
        path = os.path.join(root, folder)
        real = os.path.realpath(path)
        if real in above:
            raise SourceError(f"{path} links to a folder that contains it; remove the link")
        folders, images = self.scan(path)
        prefix = folder and folder + "/"
        yield from (prefix + name for name in images)
        for name in folders:
            yield from self._walk(root, prefix + name, above | {real})
