"""The folder that a job writes, on disk or in object storage. Each file appears whole."""

import io
import json
import os
import posixpath
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import pyarrow.fs

from actors.failures import Unreadable
from ingest import ClusterError, ConfigError, IngestError, SourceError
from ingest.storage import Listing, Storage, reading
from ingest.storage.documents import read_json
from ingest.storage.locations import path_in, storage_at

_LOCK = ".lock"
_PARTIAL = ".partial"


@dataclass(frozen=True)
class Output:
    storage: Storage
    folder: str

    @classmethod
    def at(cls, location: str, *, outside: str | None = None) -> "Output":
        """A folder within the data `outside` would become a part of it."""
        storage = storage_at(location, None, None)
        output = cls(storage, path_in(storage, location))
        if outside is not None and Path(output._resolved).is_relative_to(cls.at(outside)._resolved):
            raise ConfigError(f"{output} lies within {outside}, which is only read; choose another")
        return output

    def __str__(self) -> str:
        return self.storage.uri(self.folder)

    @property
    def _resolved(self) -> str:
        return os.path.realpath(self.folder) if self.storage.is_local else str(self)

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
        return found

    def record(self, name: str, version: int) -> dict[str, Any] | None:
        """What an earlier run left to say what it was making."""
        if name not in self.listing().files:
            return None
        found = read_json(self.storage, self.path(name))
        if not isinstance(found, dict) or not isinstance(found.get("version"), int):
            raise ConfigError(f"{self} holds a {name} that ingest did not write; choose another")
        if found["version"] > version:
            raise ConfigError(f"{self} is of version {found['version']}; upgrade ray-ingest")
        return found

    def continued(self, name: str, version: int, settings: dict[str, Any]) -> dict[str, Any] | None:
        """The record of an earlier run with these settings, or None in an empty folder."""
        if (earlier := self.record(name, version)) is None:
            self.require_empty()
        elif differs := next((key for key in settings if earlier.get(key) != settings[key]), None):
            raise ConfigError(
                f"{self} was made with another {differs.replace('_', ' ')}: "
                f"{earlier.get(differs)!r:.80}, not {settings[differs]!r:.80}. Choose a new folder"
            )
        return earlier

    def require_empty(self, *allowed: str) -> None:
        folders, files = self.listing()
        if others := sorted(n for n in {*folders, *files} - {*allowed} if n[0] != "."):
            raise ConfigError(f"{self} holds other files, such as {others[0]}; choose a new folder")

    def read(self, name: str) -> bytes:
        with reading(self.storage.uri(self.path(name))):
            return self.storage.load_whole(self.storage.file(self.path(name)), bytes)

    def write(self, name: str, data: Any) -> None:
        try:
            (self._rename_in if self.storage.is_local else self._upload)(name, data)
        except (OSError, Unreadable) as error:
            where, reason = self.storage.uri(self.path(name)), getattr(error, "strerror", None)
            raise IngestError(
                f"cannot write {where} from {os.uname().nodename}: {reason or error}. "
                "The output must be on storage that every node shares"
            ) from None

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, json.dumps(value, indent=1).encode())

    def write_array(self, name: str, array: np.ndarray) -> None:
        np.save(content := io.BytesIO(), array, allow_pickle=False)
        self.write(name, content.getbuffer())

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.filesystem.delete_file(self.path(name))

    def _rename_in(self, name: str, data: Any) -> None:
        partial = Path(self.folder, f".{uuid.uuid4().hex}{_PARTIAL}")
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
        """Against a second run. Object storage has no locks."""
        if not self.storage.is_local:
            yield
            return
        self.create()
        lock = filelock.FileLock(self.path(_LOCK), blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise ConfigError(f"another run is writing to {self}; choose another output") from None
        except OSError as error:
            raise ConfigError(f"cannot write to the output {self}: {error.strerror}") from None
        try:
            for stale in Path(self.folder).glob(f".*{_PARTIAL}"):
                stale.unlink(missing_ok=True)
            yield
        finally:
            lock.release()

    def require_shared(self) -> None:
        """While it is claimed."""
        if self.storage.is_local:
            require_visible(self.path(_LOCK), f"the output {self}")


def require_visible(location: str, title: str | None = None) -> None:
    """On the nodes that work. One that joins later reports it when it first reads or writes."""
    from ingest.runtime.visibility import nodes_without

    if "://" in location.removeprefix("file://"):
        return
    if nodes := nodes_without(Output.at(location).folder):
        raise ClusterError(
            f"the workers cannot see {title or location}: it does not exist on the node "
            f"{nodes[0]}. Mount it at the same path on every node, or use object storage"
        )


def read_file(flag: str, location: str, within: str | None = None) -> bytes:
    """The file that a flag names; or if that is a folder, its file `within`."""
    place = Output.at(location)
    try:
        with reading(str(place)):
            is_folder = place.storage.stat(place.folder) is None
        if is_folder and within:
            return place.read(within)
        return replace(place, folder="").read(place.folder)
    except SourceError as error:
        raise ConfigError(f"{flag}: {error}") from None
