"""From what a user calls a location to its storage and path."""

import os
import re
from typing import Any

import pyarrow as pa
import pyarrow.fs

from ingest.errors import ConfigError, SourceError
from ingest.storage import Storage, drivers
from ingest.storage.cache import Cache

_URI = re.compile(
    r"(?P<scheme>\w+://)(?P<login>[^/@]*@)?(?P<path>[^?]*)(?P<query>\?.*)?", re.DOTALL
)
_BUCKET_SCHEMES = ("s3://", "gs://", "gcs://")
_PLACE_SETTINGS = ("endpoint_override", "endpoint_url", "host", "account_name", "path", "fo")


def is_uri(location: str) -> bool:
    return bool(_URI.fullmatch(location))


def storage_at(location: str, filesystem: Any, cache: Cache | None) -> Storage:
    uri = _URI.fullmatch(location)
    scheme = uri["scheme"] if uri and uri["scheme"] != "file://" else ""
    if isinstance(filesystem, pyarrow.fs.PyFileSystem):
        if isinstance(filesystem.handler, pyarrow.fs.FSSpecHandler):
            filesystem = filesystem.handler.fs
    elif filesystem is None and uri and scheme:
        filesystem = _connect(uri)
    if filesystem is None or type(filesystem) is pyarrow.fs.LocalFileSystem:
        return Storage(drivers.Disk(), cache=cache)
    if isinstance(filesystem, pyarrow.fs.FileSystem):
        return Storage(drivers.Arrow(filesystem), scheme, cache, _origin(filesystem))
    if hasattr(filesystem, "cat_file"):
        return Storage(drivers.Fsspec(filesystem), scheme, cache, _origin(filesystem))
    raise ConfigError(f"filesystem must come from pyarrow.fs or fsspec, not be {filesystem!r:.80}")


def _origin(filesystem: Any) -> str:
    """Which server and root it stands for, but not its credentials, which rotate."""
    if isinstance(filesystem, pyarrow.fs.SubTreeFileSystem):
        return _origin(filesystem.base_fs) + filesystem.base_path
    settings = getattr(filesystem, "storage_options", {})
    if isinstance(filesystem, pyarrow.fs.S3FileSystem | pyarrow.fs.GcsFileSystem):
        (settings,) = filesystem.__reduce__()[1]
    return repr([type(filesystem).__name__, *map(settings.get, _PLACE_SETTINGS)])


def path_in(storage: Storage, location: str) -> str:
    uri = _URI.fullmatch(location)
    if storage.is_local:
        return os.path.abspath(os.path.expanduser(location.removeprefix("file://")))
    if isinstance(storage.driver, drivers.Fsspec):
        return storage.driver.path(location)
    return (uri["path"] if uri else location).rstrip("/")


def _connect(uri: re.Match[str]) -> pyarrow.fs.FileSystem:
    """From the bucket alone, since a path may hold braces and spaces, which no URI may."""
    name = uri["scheme"] + uri["path"]
    if uri["scheme"] not in _BUCKET_SCHEMES:
        raise SourceError(
            f"{name}: only s3:// and gs:// are known; "
            "for others, pass a pyarrow.fs or fsspec filesystem as filesystem="
        )
    bucket = uri["path"].partition("/")[0]
    try:
        return pyarrow.fs.FileSystem.from_uri(
            f"{uri['scheme']}{uri['login'] or ''}{bucket}{uri['query'] or ''}"
        )[0]
    except (OSError, pa.ArrowException) as error:
        reason = str(error).replace(uri["login"], "") if uri["login"] else error
        raise SourceError(f"cannot reach {name}: {reason}") from None
