"""`gs://bucket/key`: Google Cloud Storage.

Listings come from its JSON API and bytes from plain URLs, as its emulators lack the XML API.
"""

import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

import google.auth
import google.auth.exceptions
import google.auth.transport.requests
import pyarrow.fs
import requests
from obstore.store import HTTPStore

from ingest.storage.drivers import File, Listing, PermanentError, versioned
from ingest.storage.stores.base import (
    SILENCE_SECONDS,
    Address,
    Store,
    client_settings,
    listing_of,
    with_scheme,
)

_OUR_OPTIONS = {"endpoint_override", "scheme", "project_id", "retry_limit_seconds"}
_GOOGLE = "https://storage.googleapis.com"
_SCOPE = "https://www.googleapis.com/auth/devstorage.read_only"
_FIELDS = "nextPageToken,prefixes,items(name,size,generation)"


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


class _Client:
    """Replaces its connections when the token changes, about once an hour."""

    def __init__(self, endpoint: str, bucket: str, credentials: Any) -> None:
        self._endpoint, self._bucket, self._credentials = endpoint, bucket, credentials
        self._lock = threading.Lock()
        self._session = requests.Session()
        self._store: tuple[dict[str, str], HTTPStore] | None = None

    def get(self, key: str, **options: Any) -> Any:
        return self._signed()[1].get(key, **options)

    def ask(self, route: str, **parameters: str | None) -> Any:
        url = f"{self._endpoint}/storage/v1/b/{self._bucket}/{route}"
        headers = self._signed()[0]
        answer = self._session.get(url, params=parameters, headers=headers, timeout=SILENCE_SECONDS)
        answer.raise_for_status()
        return answer.json()

    def pages(self, key: str, **parameters: str | None) -> Iterator[Any]:
        parameters |= {"prefix": key and f"{key}/", "fields": _FIELDS}
        yield (page := self.ask("o", **parameters))
        while token := page.get("nextPageToken"):
            yield (page := self.ask("o", **parameters, pageToken=token))

    def _signed(self) -> tuple[dict[str, str], HTTPStore]:
        with self._lock:
            is_due = self._credentials and not self._credentials.valid
            if is_due or self._store is None:
                headers = self._headers()
                url = f"{self._endpoint}/{self._bucket}"
                self._store = headers, HTTPStore(url, **client_settings(default_headers=headers))
            return self._store

    def _headers(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        try:
            if self._credentials:
                self._credentials.refresh(google.auth.transport.requests.Request())
                self._credentials.apply(headers)
        except google.auth.exceptions.RefreshError as error:
            if error.retryable or isinstance(
                error.__cause__, google.auth.exceptions.TransportError
            ):
                raise
            raise PermanentError(f"cannot get Google credentials: {error.args[0]}") from None
        return headers


@dataclass(frozen=True)
class Gcs(Store):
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

    def new_client(self, root: str) -> _Client:
        try:
            credentials = None if self.is_anonymous else google.auth.default([_SCOPE])[0]
        except google.auth.exceptions.DefaultCredentialsError as error:
            if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
                raise PermanentError(f"cannot get Google credentials: {error.args[0]}") from None
            credentials = None  # the bucket may be public
        return _Client(self.endpoint, root, credentials)

    def stat(self, path: str) -> File | None:
        try:
            with self.client_for(path) as (client, key):
                return _file(path, client.ask(f"o/{quote(key, safe='')}")) if key else None
        except FileNotFoundError:
            with self.client_for(path) as (client, key):
                if not any(page.get("items") for page in client.pages(key, maxResults="1")):
                    raise
        return None

    def list(self, folder: str, recursive: bool) -> Listing:
        bucket, folders, files = self.split(folder)[0], [], []
        with self.client_for(folder) as (client, key):
            for page in client.pages(key, delimiter=None if recursive else "/"):
                folders += [f"{bucket}/{prefix}" for prefix in page.get("prefixes", ())]
                files += [_file(f"{bucket}/{item['name']}", item) for item in page.get("items", ())]
        return listing_of(folder, dict.fromkeys(folders), files)


def _file(path: str, item: dict[str, Any]) -> File:
    return versioned(path, int(item["size"]), item["generation"])
