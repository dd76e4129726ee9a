"""Lists the images below a folder, and counts what it passes over."""

import os
from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from ingest.errors import SourceError
from ingest.storage import File, Storage

IMAGE_EXTENSIONS = frozenset(
    {
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".png", ".apng", ".gif", ".bmp"),
        *(".tif", ".tiff", ".webp", ".avif", ".avifs", ".ppm", ".pgm", ".pbm", ".pnm"),
    }
)
# A table of files has these columns; the last two only where listing gives them for free.
PATH, SIZE, STAMP = "path", "size", "stamp"

Images = dict[str, File | None]
"""By path, with what the listing said of each."""


def is_image_name(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_EXTENSIONS


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


class Walker:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.ignored: Counter[str] = Counter()

    def scan(self, folder: str) -> tuple[list[str], Images]:
        """The folder's own subfolders, in byte order, and its own images."""
        if self._storage.is_local:
            folders, images = self._scan_disk(folder)
        else:
            listing = self._storage.list(folder)
            folders = [name for name in listing.folders if not is_hidden(name)]
            self.ignored += Counter(hidden=len(listing.folders) - len(folders))
            images = {name: file for name, file in listing.files.items() if self._keeps(name)}
        return sorted(folders, key=os.fsencode), images

    def images_below(self, root: str, folder: str) -> pa.Table:
        """At any depth in `root/folder`, relative to `root`."""
        if self._storage.is_local:
            return self.table(dict.fromkeys(self._walk_disk(root, folder, frozenset())))
        files = self._storage.list(os.path.join(root, folder).rstrip("/"), recursive=True).files
        prefix = folder and folder + "/"
        return self.table({prefix + n: file for n, file in files.items() if self._keeps(n)})

    def table(self, images: Images) -> pa.Table:
        """In byte order. Paths are bytes, because a file name need not be UTF-8."""
        columns = {PATH: pa.array(map(os.fsencode, images), pa.large_binary())}
        if not self._storage.is_local:
            known = np.array([file[1:] for file in images.values() if file], np.int64)
            columns[SIZE], columns[STAMP] = known.reshape(-1, 2).T.copy()
        return pa.table(columns).sort_by(PATH)

    def _keeps(self, path: str) -> bool:
        hidden = any(map(is_hidden, path.split("/")))
        if hidden or not is_image_name(path):
            self.ignored["hidden" if hidden else "not an image"] += 1
            return False
        return True

    def _scan_disk(self, folder: str) -> tuple[list[str], Images]:
        folders: list[str] = []
        images: Images = {}
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    name = entry.name
                    if is_hidden(name):
                        self.ignored["hidden"] += 1
                    elif entry.is_dir():
                        folders.append(name)
                    elif entry.is_symlink() and not os.path.exists(entry.path):
                        # It may have been a whole class, so passing over it could shift labels.
                        raise SourceError(f"{entry.path} is a broken link; mend or remove it")
                    elif is_image_name(name) and entry.is_file():
                        images[name] = None
                    else:
                        self.ignored["not an image"] += 1
        except OSError as error:
            raise SourceError(f"cannot list {folder}: {error.strerror}") from None
        return folders, images

    def _walk_disk(self, root: str, folder: str, above: frozenset[str]) -> Iterator[str]:
        path = os.path.join(root, folder)
        real = os.path.realpath(path)
        if real in above:
            raise SourceError(f"{path} links to a folder that contains it; remove the link")
        folders, images = self.scan(path)
        prefix = folder and folder + "/"
        yield from (prefix + name for name in images)
        for name in folders:
            yield from self._walk_disk(root, prefix + name, above | {real})
