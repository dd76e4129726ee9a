"""The folder that a command writes, on disk or in object storage.

Each file appears whole, and only a file that ingest wrote is replaced, unless `overwrite=True` is
passed. A receipt with the file's digest, in the hidden folder `RECEIPTS`, tells which those are.
"""

import errno
import fcntl
import io
import json
import os
import posixpath
import re
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.fs

from actors.blocks.failures import Unreadable
from ingest import ConfigError, IngestError, SourceError
from ingest.storage import Listing, Storage, reading
from ingest.storage.locations import path_in, storage_at
from ingest.storage.receipts import (
    RECEIPTS,
    digest_of,
    digest_of_file,
    digests_in,
    receipt_for,
    receipt_name,
)
from ingest.tools.connection import require_visible

_LOCK = ".lock"
_REMEDIES: dict[int | None, str] = {
    errno.ENOENT: ". The output must be on storage that every node shares",
    **dict.fromkeys([errno.ENOSPC, errno.EDQUOT], ". Free some space, and run it again"),
}
_PARTIAL = re.compile(r"\.[0-9a-f]{32}\.partial")


@dataclass(frozen=True)
class Output:
    """A folder that is being written, on disk or in object storage. Make one with `at`."""

    storage: Storage
    folder: str
    overwrite: bool = False
    """Whether files that ingest did not write may be replaced."""

    @classmethod
    def at(cls, location: str) -> "Output":
        storage = storage_at(location, None, None)
        return cls(storage, path_in(storage, location))

    @classmethod
    def apart_from(cls, location: str, data: str, overwrite: bool, **options: Any) -> "Output":
        """Returns an output that lies outside all that `open(data, **options)` reads."""
        output, root = cls.at(location), options.get("root")
        if root and cls.at(data).lies_within(cls.at(root)):
            root = None  # it is a project's folder, which holds the manifest and much else
        for read in filter(None, (data, root, options.get("label_maps"))):
            output.require_outside(read)
        return replace(output, overwrite=overwrite)

    def require_outside(self, data: str) -> None:
        """Refuses a place within the data, where a new file would be or replace a sample."""
        read = Output.at(data)
        folders = [read]
        if read.storage.is_local:  # splits and classes are often links to other folders
            with suppress(OSError):
                folders += [read.below(path.name) for path in Path(read.folder).glob("*/")]
        if any(map(self.lies_within, folders)) or fnmatchcase(self._resolved, read._resolved):
            raise ConfigError(f"{self} lies within {data}, which is only read; choose another")

    def lies_within(self, other: "Output") -> bool:
        by_name = Path(str(self)).is_relative_to(str(other))
        return by_name or Path(self._resolved).is_relative_to(other._resolved)

    def __str__(self) -> str:
        return self.storage.uri(self.folder)

    @property
    def _resolved(self) -> str:
        if self.storage.is_local:
            return os.path.realpath(self.folder)
        return posixpath.normpath(str(self).replace("gcs://", "gs://", 1))

    @property
    def filesystem(self) -> pyarrow.fs.FileSystem:
        return getattr(self.storage.driver, "filesystem", None) or pyarrow.fs.LocalFileSystem()

    def below(self, name: str) -> "Output":
        return replace(self, folder=self.path(name))

    def path(self, name: str) -> str:
        return posixpath.join(self.folder, name)

    def listing(self) -> Listing:
        try:
            found = self.storage.list(self.folder)
        except SourceError as error:
            if "No such file" not in str(error):
                raise
            return Listing([], {})
        found.files.pop(_LOCK, None)
        return Listing([name for name in found.folders if name != RECEIPTS], found.files)

    def record(self, name: str, version: int) -> dict[str, Any] | None:
        """Returns what an earlier run left to say what it was making."""
        if name not in self.listing().files:
            return None
        found = None
        with suppress(ValueError, RecursionError):
            found = json.loads(self.read(name))
        if not isinstance(found, dict) or not isinstance(found.get("version"), int):
            self.require_overwrite(f"holds a {name} that ingest did not write")
            return None
        if found["version"] > version:
            raise ConfigError(f"{self} is of version {found['version']}; upgrade ray-ingest")
        return found

    def continued(self, name: str, version: int, settings: dict[str, Any]) -> dict[str, Any] | None:
        """Returns the record of an earlier run with these settings, or None to start afresh."""
        if (earlier := self.record(name, version)) is None:
            self.require_empty()
        elif differs := next((key for key in settings if earlier.get(key) != settings[key]), None):
            self.require_overwrite(
                f"was made with another {differs.replace('_', ' ')}: "
                f"{earlier.get(differs)!r:.80}, not {settings[differs]!r:.80}"
            )
            return None
        return earlier

    def require_overwrite(self, why: str) -> None:
        """Refuses this place unless overwrite=True was passed. `why` follows its name."""
        if not self.overwrite:
            raise ConfigError(f"{self} {why}. Choose another output, or pass overwrite=True")

    def require_empty(self, *allowed: str) -> None:
        folders, files = self.listing()
        others = sorted(name for name in {*folders, *files} - {*allowed} if name[0] != ".")
        if others:
            self.require_overwrite(f"holds other files, such as {others[0]}")

    def read(self, name: str) -> bytes:
        with reading(self.storage.uri(self.path(name))):
            return self.storage.load_whole(self.storage.file(self.path(name)), bytes)

    def require_replaceable(self, *names: str) -> None:
        """Refuses these names if `publish` would, so that a command can stop before its work."""
        for name in names:
            self._replaceable_digest(name)

    def publish(self, name: str, data: Any) -> None:
        """Writes a file with its receipt, unless that would replace a file of the user's."""
        new = digest_of(data)
        old = self._replaceable_digest(name, new)
        # With both digests, the file is known as ours wherever a kill comes.
        self._write_receipt(name, [*filter(None, [old]), new])
        self.write(name, data)
        if old not in (None, new):
            self._write_receipt(name, [new])

    def adopt(self, *names: str) -> None:
        """Takes these files as ours, where they exist and never had a receipt.

        The caller has other proof that a version of ingest without receipts wrote them.
        """
        for name in names:
            if not self._receipt(name) and (digest := self.digest(name)):
                self._write_receipt(name, [digest])

    def withdraw(self, name: str) -> None:
        """Removes a published file, unless the user has replaced it."""
        self.require_replaceable(name)
        self.remove(name)
        self.below(RECEIPTS).remove(receipt_name(name))

    def _replaceable_digest(self, name: str, new: str | None = None) -> str | None:
        """Returns the digest of this file, if we wrote it or it equals the `new` one."""
        digest = self.digest(name)
        if digest is not None and digest in (new, *self._receipt(name)):
            return digest
        is_link = self.storage.is_local and os.path.islink(self.path(name))
        if digest or is_link:
            self.below(name).require_overwrite("exists, and is not as ingest wrote it")
        return None

    def digest(self, name: str) -> str | None:
        """Returns the `digest_of` a file's content, or None if there is no such file."""
        if (kind := self._kind(name)) == pyarrow.fs.FileType.NotFound:
            return None
        if kind != pyarrow.fs.FileType.File:
            raise ConfigError(f"{self.below(name)} is a folder or a device; choose another output")
        return digest_of_file(self.storage, self.path(name))

    def _kind(self, name: str) -> pyarrow.fs.FileType:
        path, filesystem = self.path(name), self.filesystem
        with reading(str(self.below(name))):
            return self.storage.send(path, lambda: filesystem.get_file_info(path).type)

    def _receipt(self, name: str) -> list[str]:
        """Returns the digests that the file may have, if it is ours."""
        receipts, file = self.below(RECEIPTS), receipt_name(name)
        is_there = receipts._kind(file) == pyarrow.fs.FileType.File
        return digests_in(receipts.read(file)) if is_there else []

    def _write_receipt(self, name: str, digests: list[str]) -> None:
        (receipts := self.below(RECEIPTS)).create()
        receipts.write_json(receipt_name(name), receipt_for(name, digests))

    def write(self, name: str, data: Any) -> None:
        """Writes a file without a check or a receipt, under a name that is free or ours."""
        try:
            (self._rename_in if self.storage.is_local else self._upload)(name, data)
        except (OSError, Unreadable) as error:
            where = self.storage.uri(self.path(name))
            reason = getattr(error, "strerror", None)
            remedy = _REMEDIES.get(getattr(error, "errno", None), "")
            raise IngestError(
                f"cannot write {where} from {os.uname().nodename}: {reason or error}{remedy}"
            ) from None

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, json.dumps(value, indent=1).encode())

    def write_array(self, name: str, array: np.ndarray) -> None:
        self.write(name, npy_of(array))

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.filesystem.delete_file(self.path(name))

    def _rename_in(self, name: str, data: Any) -> None:
        partial = Path(self.folder, f".{uuid.uuid4().hex}.partial")
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path(name))
        finally:
            partial.unlink(missing_ok=True)

    def _upload(self, name: str, data: Any) -> None:
        filesystem, path = self.filesystem, self.path(name)

        def upload() -> None:
            with filesystem.open_output_stream(path, compression=None) as stream:
                stream.write(data)

        self.storage.send(path, upload)

    def create(self) -> None:
        try:
            if self.storage.is_local:
                os.makedirs(self.folder, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"cannot write to the output {self}: {error.strerror}") from None

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Locks the folder against a second run. Object storage has no locks."""
        if not self.storage.is_local:
            yield
            return
        self.create()
        with ExitStack() as held:
            try:
                lock = held.enter_context(open(self.path(_LOCK), "ab"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(
                    f"another run is writing to {self}; choose another output"
                ) from None
            except OSError as error:
                raise ConfigError(f"cannot write to the output {self}: {error.strerror}") from None
            for stale in filter(_PARTIAL.fullmatch, self.listing().files):
                self.remove(stale)
            yield

    def require_shared(self) -> None:
        if self.storage.is_local:
            require_visible(self.path(_LOCK), f"the output {self}")


def npy_of(array: np.ndarray) -> memoryview:
    np.save(content := io.BytesIO(), array, allow_pickle=False)
    return content.getbuffer()


def read_file(flag: str, location: str, within: str | None = None) -> bytes:
    """Returns the content of a file on disk or in object storage.

    Args:
        flag: The flag that named it, for messages.
        location: The file, or a folder.
        within: The file to read if it is a folder.

    Raises:
        ConfigError: It cannot be read.
    """
    place = Output.at(location)
    try:
        with reading(str(place)):
            is_folder = place.storage.stat(place.folder) is None
        if is_folder and within:
            return place.read(within)
        return replace(place, folder="").read(place.folder)
    except SourceError as error:
        raise ConfigError(f"{flag}: {error}") from None
