"""`s3://bucket/key`: Amazon S3, and the servers that speak its protocol."""

import os
import posixpath
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial
from typing import Any

import pyarrow.fs
from obstore.store import S3Store

from ingest.storage.drivers import ArrowDriver, File, Listing, PermanentError, versioned
from ingest.storage.stores.base import Address, Store, client_settings, is_forked, with_scheme

_OUR_OPTIONS = {"endpoint_override", "scheme", "region", "allow_bucket_creation"}
# obstore asks again five minutes before this. So botocore, which knows the real end, decides.
_ASK_AGAIN = timedelta(minutes=5, seconds=1)
_EPOCH = datetime.fromtimestamp(0, UTC)


def connect(address: Address) -> "S3 | pyarrow.fs.FileSystem":
    options = address.options
    if options.keys() - _OUR_OPTIONS:
        return address.arrow_filesystem()
    endpoint = (
        options.get("endpoint_override")
        or os.environ.get("AWS_ENDPOINT_URL_S3")
        or os.environ.get("AWS_ENDPOINT_URL")
    )
    region = options.get("region") or _region(address.root, endpoint)
    return S3(endpoint or "", options.get("scheme"), region, address.user_and_secret, address)


def _region(bucket: str, endpoint: str | None) -> str:
    if not endpoint:
        return str(pyarrow.fs.resolve_s3_region(bucket))
    return os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"


@dataclass(frozen=True)
class S3(Store):
    """Reads S3.

    Its origin and versions equal those of pyarrow's filesystem, so both find one cache.
    """

    endpoint: str
    scheme: str | None
    region: str
    login: tuple[str, str] = field(repr=False)
    address: Address = field(compare=False)

    @property
    def origin(self) -> str:
        return repr(["S3FileSystem", self.endpoint, *[None] * 5])

    @property
    def filesystem(self) -> pyarrow.fs.FileSystem:
        return self._arrow.filesystem

    def new_client(self, root: str) -> S3Store:
        settings = client_settings()
        if endpoint := with_scheme(self.endpoint, self.scheme):
            settings |= {"endpoint": endpoint, "aws_endpoint_url_s3": endpoint}
        if bundle := os.environ.get("AWS_CA_BUNDLE"):
            with open(bundle, "rb") as certificates:
                settings["client_options"]["root_certificate"] = certificates.read()
        if credentials := self._credentials():
            settings["credential_provider"] = partial(_current, credentials)
        else:
            settings["skip_signature"] = True  # the bucket may be public
        return S3Store(root, region=self.region, **settings)

    def describe(self, path: str, meta: Any, listed: bool = False) -> File:
        nanoseconds = (meta["last_modified"] - _EPOCH) // timedelta(microseconds=1) * 1000
        if listed:
            return versioned(path, meta["size"], nanoseconds)
        return versioned(path, meta["size"], nanoseconds, meta["e_tag"].encode(), None)

    def look_again(self, path: str) -> File | None:
        with self.client_for(path) as (client, key):
            pages = client.list(posixpath.dirname(key), offset=key[:-1], chunk_size=1)
            found = next((meta for page in pages for meta in page if meta["path"] >= key), None)
        return found and self.describe(path, found, listed=True)

    # A forked process, such as a worker of torch's DataLoader, goes through pyarrow.

    def stat(self, path: str) -> File | None:
        return self._arrow.stat(path) if is_forked() else super().stat(path)

    def list(self, folder: str, recursive: bool) -> Listing:
        return (
            self._arrow.list(folder, recursive) if is_forked() else super().list(folder, recursive)
        )

    def read(self, file: File, offset: int, length: int) -> Any:
        read = self._arrow.read if is_forked() else super().read
        return read(file, offset, length)

    def peek(self, path: str, keeps: Callable[[int], bool]) -> tuple[Any, Any]:
        return (self.stat(path), None) if is_forked() else super().peek(path, keeps)

    @cached_property
    def _arrow(self) -> ArrowDriver:
        return ArrowDriver(self.address.arrow_filesystem())

    def _credentials(self) -> Any:
        import botocore.credentials
        import botocore.exceptions
        import botocore.session

        if all(self.login):
            return botocore.credentials.Credentials(*self.login)
        try:
            credentials = botocore.session.Session().get_credentials()
            if credentials:
                credentials.get_frozen_credentials()
        except (botocore.exceptions.ConnectionError, botocore.exceptions.HTTPClientError):
            raise
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError) as error:
            raise PermanentError(f"cannot get AWS credentials: {error}") from None
        return credentials


def _current(credentials: Any) -> Any:
    now = credentials.get_frozen_credentials()
    return {
        "access_key_id": now.access_key,
        "secret_access_key": now.secret_key,
        "token": now.token,
        "expires_at": datetime.now(UTC) + _ASK_AGAIN,
    }
