"""The shards that Mosaic Streaming has left in its `local` folder, on whichever node is asking."""

import json
import logging
import os
import posixpath
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ingest.storage import File
from ingest.storage.cache import key_of
from ingest.storage.drivers import DiskDriver

INDEX = "index.json"
_log = logging.getLogger("ingest")


@dataclass(frozen=True)
class StreamingCache:
    folders: tuple[str, ...]
    remote: str
    index: str
    """A digest of the remote index. A folder with another holds other data."""

    @classmethod
    def of(cls, local: str, remote: str, document: Any) -> "StreamingCache":
        # Streaming puts the split below both folders.
        folders = os.path.join(local, posixpath.basename(remote)), local
        made = cls(folders, remote, _digest(document))
        if not made._folder() and (other := next(filter(_index_in, folders), None)):
            _log.warning("not using the shards in %s, whose %s is not the dataset's", other, INDEX)
        return made

    def __call__(self, file: File) -> File | None:
        if folder := self._folder():
            copy = _file_at(folder + file.path.removeprefix(self.remote))
            return copy if copy and copy.size == file.size else None
        return None

    def _folder(self) -> str | None:
        return next((folder for folder in self.folders if _index_in(folder) == self.index), None)


def _file_at(path: str) -> File | None:
    with suppress(OSError):
        return DiskDriver().stat(path)
    return None


def _index_in(folder: str) -> str | None:
    file = _file_at(os.path.join(folder, INDEX))
    return file and _digest_of(file)


@lru_cache(maxsize=256)
def _digest_of(index: File) -> str | None:
    with suppress(OSError, ValueError, RecursionError), open(index.path, "rb") as text:
        return _digest(json.load(text))
    return None


def _digest(document: Any) -> str:
    return key_of(json.dumps(document, sort_keys=True))
