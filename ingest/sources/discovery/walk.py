"""Lists the images below a folder, and counts what it passes over."""

import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ingest.errors import SourceError
from ingest.storage import File, Storage

_HEIC = frozenset({".heic", ".heif", ".hif"})
IMAGE_EXTENSIONS = _HEIC | frozenset(
    {
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".png", ".apng", ".gif", ".bmp"),
        *(".tif", ".tiff", ".webp", ".avif", ".avifs", ".ppm", ".pgm", ".pbm", ".pnm"),
    }
)
VIDEO_EXTENSIONS = frozenset(
    {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".m2ts", ".mts"}
)
EXTENSIONS = {"images": IMAGE_EXTENSIONS, "videos": VIDEO_EXTENSIONS}
"""What counts as a sample. Where videos are listed, they take the place of the images."""
_OTHER_VIDEOS = frozenset({".mpg", ".mpeg", ".wmv", ".flv", ".ogv", ".3gp", ".vob", ".mxf"})
# A table of files has these columns; the last two only where listing gives them for free.
PATH, SIZE, STAMP = "path", "size", "stamp"
_OTHER_IMAGES = frozenset(
    {
        *(*_HEIC, ".jxl", ".j2k", ".dcm", ".exr", ".hdr", ".tga"),
        *(".dng", ".cr2", ".cr3", ".nef", ".arw"),
    }
)
_UNREADABLE = ", which cannot be read"
_NO_USUAL_ENDING = re.compile(r"(?!.*\.[a-z0-9]{1,5}\Z)", re.IGNORECASE | re.DOTALL)
_IMAGE_START = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP", re.DOTALL)
_MOST_SNIFFED = 8
_ENDINGS = {media: frozenset(map(os.fsencode, own - _HEIC)) for media, own in EXTENSIONS.items()}
IMAGES_AMONG_VIDEOS = "images among videos"
_BYTES = pa.large_binary()
_AT_ONCE = 1 << 14


def is_image_name(name: str) -> bool:
    return ending_of(name) in IMAGE_EXTENSIONS


def is_video_name(name: str) -> bool:
    return ending_of(name) in VIDEO_EXTENSIONS


def is_image_or_video_name(name: str) -> bool:
    return is_image_name(name) or is_video_name(name)


def ending_of(name: str) -> str:
    return name[name.rfind(".") :].lower()


def stem_of(name: str) -> str:
    return os.path.splitext(name)[0]


def spread(names: Sequence[str], count: int = 8) -> Sequence[str]:
    """Returns at most `count` names, from all over the list."""
    return names[:: len(names) // count + 1]


def file_name(text: str) -> str:
    """Returns a name from a text file as Python lists it. Only an ASCII locale changes it."""
    is_ascii = sys.getfilesystemencoding() == "ascii"
    return os.fsdecode(text.encode(errors="surrogateescape")) if is_ascii else text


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
    """Makes a column of paths. It holds bytes, because a file's name need not be UTF-8."""
    encoded = map(os.fsencode, map(file_name, paths))
    pieces = iter(lambda: [*islice(encoded, _AT_ONCE)], [])
    return pa.chunked_array([pa.array(piece, _BYTES) for piece in pieces], _BYTES).combine_chunks()


class Entries(NamedTuple):
    """What lies directly in a folder."""

    folders: list[str]
    """The visible subfolders, in byte order."""
    images: pa.Table
    """The images, in no particular order."""
    others: list[str]
    ignored: Counter[str]
    broken_link: str = ""


def entries_of(storage: Storage, folder: str, media: str = "images") -> Entries:
    if storage.is_local:
        return _entries_on_disk(folder, media)
    listing = storage.list(folder)
    folders = sorted((name for name in listing.folders if not is_hidden(name)), key=os.fsencode)
    ignored = +Counter(hidden=len(listing.folders) - len(folders))
    others = [name for name in listing.files if ending_of(name) not in EXTENSIONS[media]]
    return Entries(folders, _images_among(listing.files, "", ignored, media), others, ignored)


def _entries_on_disk(folder: str, media: str) -> Entries:
    endings = _ENDINGS[media]
    folders = []
    others = []
    left_out = []
    pieces = []
    broken = ""
    try:
        with os.scandir(os.fsencode(folder)) as found:
            while entries := [*islice(found, _AT_ONCE)]:
                images = []
                for entry in entries:
                    raw = entry.name
                    is_named = raw[raw.rfind(b".") :].lower() in endings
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
                        if ending_of(name) not in EXTENSIONS[media] and entry.is_file():
                            others.append(name)
                pieces.append(pa.array(images, _BYTES))
    except OSError as error:
        raise SourceError(f"cannot list {folder}: {error.strerror}") from None
    heic, ignored = _sorted_out(left_out, Paths(pa.chunked_array(pieces, _BYTES)), media)
    table = pa.table({PATH: pa.chunked_array([*pieces, path_column(heic)], _BYTES)})
    return Entries(sorted(folders, key=os.fsencode), table, others, ignored, broken)


def why_left_out(path: str) -> str:
    if any(map(is_hidden, path.split("/"))):
        return "hidden"
    ending = ending_of(path)
    return (
        f"{ending[1:].upper()} images{_UNREADABLE}" if ending in _OTHER_IMAGES else "not an image"
    )


def _why_no_video(path: str) -> str:
    if (reason := why_left_out(path)) == "hidden":
        return reason
    if (ending := ending_of(path)) in _OTHER_VIDEOS:
        return f"{ending[1:].upper()} videos{_UNREADABLE}"
    return IMAGES_AMONG_VIDEOS if is_image_name(path) else "not an image"


def is_unreadable(reason: str) -> bool:
    """Whether the files that were left out for this reason are pictures."""
    return reason.endswith(_UNREADABLE)


@cache
def _reads_heic() -> bool:
    return find_spec("pi_heif") is not None


def _sorted_out(
    others: Sequence[str], images: Iterable[str], media: str
) -> tuple[list[str], Counter[str]]:
    """Returns the HEICs that are samples, and counts the rest by reason.

    A HEIC or a raw file beside an ordinary image of its name is the same picture again.
    """
    if media == "videos":
        return [], Counter(map(_why_no_video, others))
    reasons = [*map(why_left_out, others)]
    if not any(map(is_unreadable, {*reasons})):
        return [], Counter(reasons)
    stems = {name.rpartition(".")[0] for name in images}
    heic = {n for n in others if ending_of(n) in _HEIC and n.rpartition(".")[0] not in stems}
    heic = {name for name in heic if is_unreadable(why_left_out(name)) and _reads_heic()}
    stems |= {name.rpartition(".")[0] for name in heic}
    return [*heic], Counter(
        "not an image" if is_unreadable(reason) and name.rpartition(".")[0] in stems else reason
        for name, reason in zip(others, reasons, strict=True)
        if name not in heic
    )


def remedy_for(reason: str) -> str:
    """Says how to read the images that were left out for this reason."""
    if f".{reason.partition(' ')[0].lower()}" in _HEIC:
        return "Install the extra with pip install 'ray-ingest[heic]'"
    if reason.endswith(f" videos{_UNREADABLE}"):
        return "Convert such files to MP4"
    return "Make such files PNGs or JPEGs with those endings"


def _images_among(
    files: Mapping[str, File], prefix: str, ignored: Counter[str], media: str
) -> pa.Table:
    names: list[str] = []
    left_out: list[str] = []
    for name in files:
        is_listed = ending_of(name) in EXTENSIONS[media] and ending_of(name) not in _HEIC
        is_listed = is_listed and not any(map(is_hidden, name.split("/")))
        (names if is_listed else left_out).append(name)
    heic, counts = _sorted_out(left_out, names, media)
    ignored.update(counts)
    names += heic
    sizes = np.fromiter((files[name].size for name in names), np.int64)
    stamps = np.fromiter((files[name].stamp for name in names), np.int64)
    return pa.table({PATH: path_column(prefix + n for n in names), SIZE: sizes, STAMP: stamps})


class FolderTree(NamedTuple):
    """The visible files at any depth in a folder, by their paths from it, in byte order."""

    images: list[str]
    others: list[str]
    unreadable: dict[str, int]
    """How many pictures cannot be read, by kind."""


def tree_of(storage: Storage, folder: str) -> FolderTree:
    walker = Walker(storage)
    images = [*Paths(walker.images_below(folder, "")[PATH])]
    unreadable = {kind: count for kind, count in walker.ignored.items() if is_unreadable(kind)}
    return FolderTree(images, sorted(walker.others, key=os.fsencode), unreadable)


class Walker:
    def __init__(self, storage: Storage, media: str = "images") -> None:
        self._storage, self._media = storage, media
        self.ignored: Counter[str] = Counter()
        self.others: list[str] = []
        """The visible files that are no images, which `images_below` has passed."""

    def scan(self, folder: str) -> tuple[list[str], Sequence[str]]:
        """Returns the folder's own subfolders, in byte order, and its own images."""
        entries = self.counted(folder, entries_of(self._storage, folder, self._media))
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
            (file,) = self._storage.files([f"{folder}/{name}"])
            if _IMAGE_START.match(self._storage.head(file, 12)):
                uri = self._storage.uri(file.path)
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
        prefix = folder and folder + "/"
        others = [name for name in files if ending_of(name) not in EXTENSIONS[self._media]]
        table = _images_among(files, prefix, self.ignored, self._media).sort_by(PATH)
        self._count_misnamed(path, others, files)
        self.others += [prefix + name for name in others if why_left_out(name) != "hidden"]
        return table

    def _walk_disk(self, root: str, folder: str, above: frozenset[str]) -> list[pa.Array]:
        path = os.path.join(root, folder)
        real = os.path.realpath(path)
        if real in above:
            raise SourceError(f"{path} links to a folder that contains it; remove the link")
        entries = self.counted(path, _entries_on_disk(path, self._media))
        prefix = folder and folder + "/"
        self.others += [prefix + name for name in entries.others if not is_hidden(name)]
        lead, gap = (pa.scalar(text, _BYTES) for text in (os.fsencode(prefix), b""))
        found = [*pc.binary_join_element_wise(lead, entries.images[PATH], gap).chunks]
        for name in entries.folders:
            found += self._walk_disk(root, prefix + name, above | {real})
        return found
