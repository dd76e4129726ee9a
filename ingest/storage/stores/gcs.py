"""`gs://bucket/key`: Google Cloud Storage.

Google's library lists, since only it gives each object's generation and encoding. obstore reads,
since that takes much less CPU time.
"""

import gzip
import os
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import IO, Any

import google.auth
import pyarrow.fs
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import DefaultCredentialsError
from obstore.auth.google import GoogleCredentialProvider
from obstore.store import GCSStore, HTTPStore

from ingest.storage import GZIP_MAGIC, MAX_SAMPLE_BYTES
from ingest.storage.changes import CHANGED
from ingest.storage.drivers import File, Listing, PermanentError, versioned
from ingest.storage.spans import PART_BYTES
from ingest.storage.stores.base import (
    SILENCE_SECONDS,
    Address,
    Store,
    client_settings,
    is_unusual,
    with_scheme,
)

_OUR_OPTIONS = {"endpoint_override", "scheme", "project_id", "retry_limit_seconds"}
_GOOGLE = "https://storage.googleapis.com"
_SCOPE = "https://www.googleapis.com/auth/devstorage.read_only"
_FIELDS = "nextPageToken,prefixes,items(name,size,generation,contentEncoding)"
_ONE_TRY: dict[str, Any] = {"retry": None, "timeout": SILENCE_SECONDS}


def connect(address: Address) -> "Gcs | pyarrow.fs.FileSystem":
    if address.options.keys() - _OUR_OPTIONS:
        return address.arrow_filesystem()
    emulator = with_scheme(
        os.environ.get("STORAGE_EMULATOR_HOST")
        or os.environ.get("CLOUD_STORAGE_EMULATOR_ENDPOINT"),
        "http",
    )
    is_anonymous = address.login == "anonymous" or bool(emulator and not address.endpoint)
    return Gcs(address.endpoint or emulator or _GOOGLE, is_anonymous, address)


class _Libraries:
    """Both libraries' clients for one bucket."""

    def __init__(self, endpoint: str, bucket: str, credentials: Any) -> None:
        self._endpoint, self._name, self._credentials = endpoint, bucket, credentials
        settings = client_settings(default_headers={"Accept-Encoding": "gzip"})
        if credentials:
            tokens = GoogleCredentialProvider(credentials)
            self.get = GCSStore(
                bucket, base_url=endpoint, credential_provider=tokens, **settings
            ).get
        else:  # emulators leave out headers that GCSStore requires
            self.get = HTTPStore(f"{endpoint}/{bucket}", **settings).get

    @cached_property
    def bucket(self) -> Any:
        from google.cloud.storage import Client

        credentials = self._credentials or AnonymousCredentials()
        client = Client(None, credentials, client_options={"api_endpoint": self._endpoint})
        return client.bucket(self._name)


@dataclass(frozen=True)
class Gcs(Store):
    """Reads Google's storage. An object stored with gzip is unpacked, and has a negative stamp."""

    endpoint: str
    is_anonymous: bool
    address: Address = field(compare=False)

    @property
    def origin(self) -> str:
        return self.endpoint

    @property
    def filesystem(self) -> pyarrow.fs.FileSystem:
        if self.endpoint == _GOOGLE:
            return self.address.arrow_filesystem()
        scheme, _, host = self.endpoint.partition("://")
        return pyarrow.fs.GcsFileSystem(
            anonymous=self.is_anonymous, scheme=scheme, endpoint_override=host
        )

    def new_client(self, root: str) -> _Libraries:
        try:
            credentials = None if self.is_anonymous else google.auth.default([_SCOPE])[0]
        except DefaultCredentialsError as error:
            if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
                raise PermanentError(f"cannot get Google credentials: {error.args[0]}") from None
            credentials = None  # the bucket may be public
        return _Libraries(self.endpoint, root, credentials)

    def stat(self, path: str) -> File | None:
        with self.client_for(path) as (client, key):
            if not key:
                return None
            if (blob := client.bucket.get_blob(key, **_ONE_TRY)) is None:
                if any(client.bucket.list_blobs(prefix=f"{key}/", max_results=1, **_ONE_TRY)):
                    return None
                raise FileNotFoundError(path)
        if (file := _file(path, blob)).size < 0:
            return file._replace(size=_unpacked(self, path, file.stamp).tell())
        return file

    def list(self, folder: str, recursive: bool) -> Listing:
        with self.client_for(folder) as (client, key):
            where = {"prefix": key and f"{key}/", "delimiter": None if recursive else "/"}
            blobs = client.bucket.list_blobs(**where, fields=_FIELDS, **_ONE_TRY)
            root = self.split(folder)[0]
            files = [_file(f"{root}/{blob.name}", blob) for blob in blobs]
        return self.listing_of(folder, [f"{root}/{name}" for name in sorted(blobs.prefixes)], files)

    def read(self, file: File, offset: int, length: int) -> Any:
        if file.stamp < 0:
            if offset % PART_BYTES and file.size > PART_BYTES:
                raise PermanentError(
                    "it is stored with Content-Encoding: gzip, so its samples cannot be read one "
                    "by one; upload it again without -z or -Z"
                )
            return os.pread(_unpacked(self, file.path, file.stamp).fileno(), length, offset)
        if not is_unusual(file.path):
            return super().read(file, offset, length)
        with self.client_for(file.path) as (client, key):
            blob = _unchanged(client, key, file.path, file.stamp)
            return blob.download_as_bytes(start=offset, end=offset + length - 1, **_ONE_TRY)

    def peek(self, path: str, keeps: Callable[[int], bool]) -> tuple[Any, Any]:
        if not is_unusual(path):
            file, content = super().peek(path, keeps)
            if content is not None and content[:3] != GZIP_MAGIC:
                return file, content
        return self.stat(path), None


def _file(path: str, blob: Any) -> File:
    file = versioned(path, blob.size, str(blob.generation))
    return File(path, -1, ~file.stamp) if blob.content_encoding == "gzip" else file


def _unchanged(client: _Libraries, key: str, path: str, stamp: int) -> Any:
    """Returns the object, whose downloads are tied to its generation."""
    if (blob := client.bucket.get_blob(key, **_ONE_TRY)) is None:
        raise FileNotFoundError(path)
    if _file(path, blob).stamp != stamp:
        raise PermanentError(CHANGED)
    return blob


@lru_cache(maxsize=8)
def _unpacked(store: Gcs, path: str, stamp: int) -> IO[bytes]:
    """Returns a temporary file with the object's content, positioned at its end."""
    content = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    with store.client_for(path) as (client, key), tempfile.TemporaryFile() as stored:
        _unchanged(client, key, path, stamp).download_to_file(stored, raw_download=True, **_ONE_TRY)
        stored.seek(0)
        try:
            with gzip.open(stored) as stream:
                while content.write(stream.read(PART_BYTES)):
                    if content.tell() > MAX_SAMPLE_BYTES:
                        raise PermanentError("it unpacks to over the limit of 2 GiB")
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise PermanentError(f"its Content-Encoding is gzip, but: {error}") from None
    return content
