"""From what a user calls a location to its storage and path."""

import importlib
import os
import re
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.fs

from actors.blocks.failures import Unreadable
from ingest import extras
from ingest.errors import ConfigError, SourceError
from ingest.storage import Storage, drivers
from ingest.storage.cache import Cache
from ingest.storage.drivers import ServerBusy
from ingest.storage.retries import RETRY_SECONDS, RetryPolicy
from ingest.storage.stores.base import Address, Store
from ingest.storage.traffic import Traffic

_URI = re.compile(
    r"(?P<scheme>\w+://)(?:(?P<login>[^/@]*)@)?(?P<path>[^?]*)(?:\?(?P<query>.*))?", re.DOTALL
)
# Each is imported when it is first used.
_STORES = {
    "s3://": "s3",
    "gs://": "gcs",
    "gcs://": "gcs",
    "az://": "azure",
    "hf://": "hub",
    "https://": "web",
    "http://": "web",
}
_PLACE_SETTINGS = ("endpoint_override", "endpoint_url", "host", "account_name", "path", "fo")


class RedactedUri(str):
    """A location that leaves its credentials out wherever it is put into a message."""

    def __str__(self) -> str:
        return shown(self[:])

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

    def __repr__(self) -> str:
        return repr(str(self))


def is_uri(location: str) -> bool:
    """Returns whether a location starts with a scheme, such as `s3://`.

    Args:
        location: A path or a URI.
    """
    return bool(_URI.fullmatch(location))


def storage_at(
    location: str, filesystem: Any, cache: Cache | None, retry_seconds: float = RETRY_SECONDS
) -> Storage:
    made = partial(Storage, cache=cache, retry_seconds=retry_seconds)
    uri = _URI.fullmatch(location)
    scheme = uri["scheme"] if uri and uri["scheme"] != "file://" else ""
    if isinstance(filesystem, pyarrow.fs.PyFileSystem):
        if isinstance(filesystem.handler, pyarrow.fs.FSSpecHandler):
            filesystem = filesystem.handler.fs
    elif filesystem is None and uri and scheme:
        filesystem = _connect(uri, retry_seconds)
        if isinstance(filesystem, Store):
            return made(filesystem, scheme, origin=filesystem.origin)
    if filesystem is None or type(filesystem) is pyarrow.fs.LocalFileSystem:
        return made(drivers.DiskDriver())
    if isinstance(filesystem, pyarrow.fs.FileSystem):
        return made(drivers.ArrowDriver(filesystem), scheme, origin=_origin(filesystem))
    if hasattr(filesystem, "cat_file"):
        return made(drivers.FsspecDriver(filesystem), scheme, origin=_origin(filesystem))
    raise ConfigError(f"filesystem must come from pyarrow.fs or fsspec, not be {filesystem!r:.80}")


def _origin(filesystem: Any) -> str:
    """Names the server and root of a filesystem, but not its credentials, which rotate."""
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
    if isinstance(storage.driver, drivers.FsspecDriver):
        return storage.driver.path(location)
    if isinstance(storage.driver, Store) and uri:
        return storage.driver.path(uri["path"].rstrip("/"), uri["query"] or "")
    return (uri["path"] if uri else location).rstrip("/")


def shown(location: str) -> str:
    """Returns the location without a login or a query, which may hold credentials."""
    uri = _URI.fullmatch(location)
    return uri["scheme"] + uri["path"] if uri else location


def _connect(uri: re.Match[str], retry_seconds: float) -> Store | pyarrow.fs.FileSystem:
    name, login = shown(uri.string), uri["login"] or ""
    if uri["scheme"] not in _STORES:
        raise SourceError(
            f"{name}: only s3://, gs://, az://, hf:// and https:// are known; "
            "for others, pass a pyarrow.fs or fsspec filesystem as filesystem="
        )
    extras.require(store := _STORES[uri["scheme"]], uri["scheme"])
    module = importlib.import_module(f"ingest.storage.stores.{store}")
    address = Address(uri["scheme"], uri["path"], login, uri["query"] or "")
    connect = partial(module.connect, address)
    try:
        try:
            return connect()
        except ServerBusy as busy:
            return RetryPolicy(name, retry_seconds, Traffic(), False, None, 0).retry(busy, connect)
    except (OSError, ValueError, Unreadable, pa.ArrowException) as error:
        reason = str(error).replace(f"{login}@", "") if login else error
        raise SourceError(f"cannot reach {name}: {reason}") from None
