"""One attempt at listing or reading, on a disk, a `pyarrow.fs` or an fsspec filesystem."""

import os
import pickle
import stat
import time
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

import pyarrow.fs
import xxhash

from ingest.storage.changes import Opening, stamp_of

T = TypeVar("T")
# Where fsspec's filesystems put what changes with a file's content.
_VERSION_KEYS = ("ETag", "etag", "generation", "md5Hash", "mtime", "LastModified", "created")


class File(NamedTuple):
    path: str
    size: int
    stamp: int
    """A value that changes when the file does."""


class Listing(NamedTuple):
    """A folder's content, with names relative to the folder."""

    folders: list[str]
    files: dict[str, File]


class ServerBusy(OSError):
    """The store asks for fewer requests, or is out of order."""

    seconds = 0.0
    """How long it asks to be left alone."""


class FileShrunk(OSError):
    """A file gave fewer bytes than it had."""


class PermanentError(OSError):
    """Another try would end the same way."""


class Driver(Protocol):
    """Reads one kind of storage.

    Each method raises FileNotFoundError for a path that does not exist.
    """

    def stat(self, path: str) -> File | None:
        """Returns the file at this path, or None for a folder."""

    def list(self, folder: str, recursive: bool) -> Listing: ...

    def read(self, file: File, offset: int, length: int) -> Any:
        """Returns a buffer, which may be shorter than `length`."""


@runtime_checkable
class PeekingDriver(Protocol):
    """A driver whose bytes come with the file's version, and which refuses a new one."""

    def peek(self, path: str, keeps: Callable[[int], bool]) -> tuple[File, Any]:
        """Gets a file's version in one request, with its content if `keeps` accepts its size."""


def versioned(path: str, size: int, *version: object) -> File:
    return File(path, size, xxhash.xxh3_64_intdigest(repr((size, version)).encode()) >> 1)


class DiskDriver:
    def __init__(self) -> None:
        self.opening = Opening()

    def stat(self, path: str) -> File | None:
        found = os.stat(path)
        if stat.S_ISDIR(found.st_mode):
            return None
        return File(path, found.st_size, stamp_of(found))

    def list(self, folder: str, recursive: bool) -> Listing:
        assert not recursive, "local folders have a walker of their own"
        listing = Listing([], {})
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_dir():
                    listing.folders.append(entry.name)
                else:  # without its size: a stat for each of a million images would be slow
                    listing.files[entry.name] = File(entry.path, -1, 0)
        return listing

    def read(self, file: File, offset: int, length: int) -> bytes:
        return self._with(file, lambda descriptor: os.pread(descriptor, length, offset))

    def read_into(self, room: memoryview, file: File, offset: int) -> int:
        """Returns how many bytes were read."""
        return self._with(file, lambda descriptor: os.preadv(descriptor, [room], offset))

    def _with(self, file: File, read: Callable[[int], T]) -> T:
        descriptor = os.open(file.path, os.O_RDONLY)
        try:
            result = read(descriptor)
            self.opening.check(file.size, file.stamp, os.fstat(descriptor))
            return result
        finally:
            os.close(descriptor)


class ArrowDriver:
    def __init__(self, filesystem: pyarrow.fs.FileSystem) -> None:
        self.filesystem = filesystem

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared_arrow, (pickle.dumps(self.filesystem),)

    def stat(self, path: str) -> File | None:
        info = self.filesystem.get_file_info(path)
        if info.type == pyarrow.fs.FileType.NotFound:
            raise FileNotFoundError(path)
        if not info.is_file:
            return None
        # The time has a grain of one second, so a quick rewrite shows in the ETag alone.
        with self.filesystem.open_input_file(path) as opened:
            headers = opened.metadata()
        return versioned(
            path, info.size, info.mtime_ns, headers.get("ETag"), headers.get("generation")
        )

    def list(self, folder: str, recursive: bool) -> Listing:
        listing = Listing([], {})
        selector = pyarrow.fs.FileSelector(folder, recursive=recursive)
        for info in self.filesystem.get_file_info(selector):
            name = info.path.removeprefix(folder).strip("/")
            if info.is_file:
                listing.files[name] = versioned(info.path, info.size, info.mtime_ns)
            elif name:
                listing.folders.append(name)
        return listing

    def read(self, file: File, offset: int, length: int) -> bytes:
        from pyarrow.dataset import IpcFileFormat

        # Only a fragment can be told the size, which saves a HEAD request before each read.
        fragment = IpcFileFormat().make_fragment(file.path, self.filesystem, file_size=file.size)
        with fragment.open() as opened:
            data: bytes = opened.read_at(length, offset)
        return data


@lru_cache(maxsize=16)
def _shared_arrow(filesystem: bytes) -> ArrowDriver:
    """Shares a filesystem, since Ray unpickles a reader for each task and each would connect."""
    return ArrowDriver(pickle.loads(filesystem))


class FsspecDriver:
    """Reads fsspec directly.

    Files of pyarrow's adapter read megabytes ahead and have no version.
    """

    def __init__(self, filesystem: Any) -> None:
        self._filesystem, self._opened = filesystem, time.time_ns()

    def path(self, location: str) -> str:
        return str(self._filesystem._strip_protocol(location))

    def stat(self, path: str) -> File | None:
        self._filesystem.invalidate_cache(path)
        info = self._filesystem.info(path)
        return None if info["type"] == "directory" else self._describe(path, info)

    def list(self, folder: str, recursive: bool) -> Listing:
        self._filesystem.invalidate_cache(folder)
        if recursive:
            entries = self._filesystem.find(folder, detail=True).values()
        else:
            entries = self._filesystem.ls(folder, detail=True)
        listing = Listing([], {})
        for info in entries:
            if not (name := info["name"].removeprefix(folder).strip("/")):
                continue
            if info["type"] == "directory":
                listing.folders.append(name)
            else:
                listing.files[name] = self._describe(info["name"], info)
        return listing

    def read(self, file: File, offset: int, length: int) -> Any:
        return self._filesystem.cat_file(file.path, start=offset, end=offset + length)

    def _describe(self, path: str, info: dict[str, Any]) -> File:
        """Describes a file.

        One without a version may have changed, so each opening reads it anew.
        """
        version = next(filter(None, map(info.get, _VERSION_KEYS)), self._opened)
        return versioned(path, info["size"], version)
