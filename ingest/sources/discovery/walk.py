"""Lists the images below a folder, and counts what it passes over."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import filterfalse, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ingest.errors import SourceError
from ingest.storage import File, Storage, reading

IMAGE_EXTENSIONS = frozenset(
    {
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".png", ".apng", ".gif", ".bmp"),
        *(".tif", ".tiff", ".webp", ".avif", ".avifs", ".ppm", ".pgm", ".pbm", ".pnm"),
    }
)
# A table of files has these columns; the last two only where listing gives them for free.
PATH, SIZE, STAMP = "path", "size", "stamp"
_OTHER_IMAGES = frozenset(
    {
        *(".heic", ".heif", ".jxl", ".j2k", ".dcm", ".exr", ".hdr", ".tga"),
        *(".dng", ".cr2", ".cr3", ".nef", ".arw"),
    }
)
_UNREADABLE = ", which cannot be read"
_NO_USUAL_ENDING = re.compile(r"(?!.*\.[a-z0-9]{1,5}\Z)", re.IGNORECASE | re.DOTALL)
_IMAGE_START = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP", re.DOTALL)
_MOST_SNIFFED = 8
_ENDINGS = frozenset(map(os.fsencode, IMAGE_EXTENSIONS))
_BYTES = pa.large_binary()
_AT_ONCE = 1 << 14


def is_image_name(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_EXTENSIONS


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


class Paths(Sequence[str]):
    """A column of paths as text. A list of millions would take more memory than all else."""

    def __init__(self, column: pa.Array | pa.ChunkedArray) -> None:
        self._column = column

    def __len__(self) -> int:
        return len(self._column)

    def __getitem__(self, at: Any) -> Any:
        found = self._column[at]
        return Paths(found) if isinstance(at, slice) else os.fsdecode(found.as_py())

    def __iter__(self) -> Iterator[str]:
        for start in range(0, len(self), _AT_ONCE):
            yield from map(os.fsdecode, self._column[start : start + _AT_ONCE].to_pylist())


def path_column(paths: Iterable[str]) -> pa.Array:
    """Bytes, because a file's name need not be UTF-8."""
    encoded = map(os.fsencode, paths)
    pieces = iter(lambda: [*islice(encoded, _AT_ONCE)], [])
    return pa.chunked_array([pa.array(piece, _BYTES) for piece in pieces], _BYTES).combine_chunks()


class Entries(NamedTuple):
    """What lies directly in a folder."""

    folders: list[str]
    """The visible ones, in byte order."""
    images: pa.Table
    """In no order."""
    others: list[str]
    ignored: Counter[str]
    broken_link: str = ""


def entries_of(storage: Storage, folder: str) -> Entries:
    if storage.is_local:
        return _entries_on_disk(folder)
    listing = storage.list(folder)
    folders = sorted((name for name in listing.folders if not is_hidden(name)), key=os.fsencode)
    ignored = +Counter(hidden=len(listing.folders) - len(folders))
    others = [name for name in listing.files if not is_image_name(name)]
    return Entries(folders, _images_among(listing.files, "", ignored), others, ignored)


def _entries_on_disk(folder: str) -> Entries:
    folders, others, left_out, pieces, broken = [], [], [], [], ""
    try:
        with os.scandir(os.fsencode(folder)) as found:
            while entries := [*islice(found, _AT_ONCE)]:
                images = []
                for entry in entries:
                    raw = entry.name
                    is_named = raw[raw.rfind(b".") :].lower() in _ENDINGS
                    if is_named and raw[:1] != b"." and entry.is_file():
                        images.append(raw)
                        continue
                    name = os.fsdecode(raw)
                    if entry.is_symlink() and not os.path.exists(entry.path) and name[0] != ".":
                        broken = os.fsdecode(entry.path)
                    elif not is_hidden(name) and entry.is_dir():
                        folders.append(name)
                    else:
                        left_out.append(name)
                        others += [name] if not is_named and entry.is_file() else []
                pieces.append(pa.array(images, _BYTES))
    except OSError as error:
        raise SourceError(f"cannot list {folder}: {error.strerror}") from None
    table = pa.table({PATH: pa.chunked_array(pieces, _BYTES)})
    ignored = _counted(left_out, Paths(table[PATH]))
    return Entries(sorted(folders, key=os.fsencode), table, others, ignored, broken)


def why_left_out(path: str) -> str:
    if any(map(is_hidden, path.split("/"))):
        return "hidden"
    ending = path[path.rfind(".") :].lower()
    return (
        f"{ending[1:].upper()} images{_UNREADABLE}" if ending in _OTHER_IMAGES else "not an image"
    )


def is_unreadable(reason: str) -> bool:
    """Whether the files that were left out for this reason are pictures."""
    return reason.endswith(_UNREADABLE)


def _counted(left_out: Sequence[str], images: Iterable[str]) -> Counter[str]:
    reasons = [*map(why_left_out, left_out)]
    if not any(map(is_unreadable, {*reasons})):
        return Counter(reasons)
    stems = {name.rpartition(".")[0] for name in images}
    return Counter(
        "not an image" if is_unreadable(reason) and name.rpartition(".")[0] in stems else reason
        for name, reason in zip(left_out, reasons, strict=True)
    )


def _images_among(files: Mapping[str, File], prefix: str, ignored: Counter[str]) -> pa.Table:
    names: list[str] = []
    left_out: list[str] = []
    for name in files:
        is_listed = is_image_name(name) and not any(map(is_hidden, name.split("/")))
        (names if is_listed else left_out).append(name)
    ignored.update(_counted(left_out, names))
    sizes = np.fromiter((files[name].size for name in names), np.int64)
    stamps = np.fromiter((files[name].stamp for name in names), np.int64)
    return pa.table({PATH: path_column(prefix + n for n in names), SIZE: sizes, STAMP: stamps})


class Walker:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.ignored: Counter[str] = Counter()

    def scan(self, folder: str) -> tuple[list[str], Sequence[str]]:
        """Returns the folder's own subfolders, in byte order, and its own images."""
        entries = self.counted(folder, entries_of(self._storage, folder))
        return entries.folders, Paths(entries.images[PATH])

    def counted(self, folder: str, entries: Entries) -> Entries:
        if entries.broken_link:  # it may have been a whole class, whose loss would shift labels
            raise SourceError(f"{entries.broken_link} is a broken link; mend or remove it")
        self.ignored += entries.ignored
        self._count_misnamed(folder, entries.others, Paths(entries.images[PATH]))
        return entries

    def _count_misnamed(self, folder: str, others: Iterable[str], images: Iterable[str]) -> None:
        """Looks into a few files with names that downloads leave, such as `7` or `7.jpg?w=200`."""
        odd = [n for n in others if _NO_USUAL_ENDING.match(n) and why_left_out(n) != "hidden"]
        listed = {*images} if odd else ()
        # Editors and exiftool keep backups as `7.jpg~` and `7.jpg_original`.
        odd = sorted(n for n in odd if n.removesuffix("~").removesuffix("_original") not in listed)
        for name in odd[:_MOST_SNIFFED]:
            with reading(uri := self._storage.uri(path := os.path.join(folder, name))):
                file = self._storage.file(path)
                head = bytes(self._storage.fetch(file, 0, min(file.size, 12)))
            if _IMAGE_START.match(head):
                self.ignored[f"image with a wrong ending, {uri}{_UNREADABLE}"] += 1
                self.ignored -= Counter(["not an image"])
                return

    def images_below(self, root: str, folder: str) -> pa.Table:
        """Lists the images at any depth in `root/folder`, relative to `root`, in byte order."""
        if self._storage.is_local:
            found = pa.chunked_array(self._walk_disk(root, folder, frozenset()), _BYTES)
            return pa.table({PATH: found}).sort_by(PATH)
        path = os.path.join(root, folder).rstrip("/")
        files = self._storage.list(path, recursive=True).files
        table = _images_among(files, folder and folder + "/", self.ignored).sort_by(PATH)
        self._count_misnamed(path, filterfalse(is_image_name, files), files)
        return table

    def _walk_disk(self, root: str, folder: str, above: frozenset[str]) -> list[pa.Array]:
        path = os.path.join(root, folder)
        real = os.path.realpath(path)
        if real in above:
            raise SourceError(f"{path} links to a folder that contains it; remove the link")
        entries, prefix = self.counted(path, _entries_on_disk(path)), folder and folder + "/"
        lead, gap = (pa.scalar(text, _BYTES) for text in (os.fsencode(prefix), b""))
        found = [*pc.binary_join_element_wise(lead, entries.images[PATH], gap).chunks]
        for name in entries.folders:
            found += self._walk_disk(root, prefix + name, above | {real})
        return found
