"""`s3://bucket/key`: Amazon S3, and the servers that speak its protocol."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import cached_property, lru_cache, partial
from typing import Any
from urllib.parse import quote, urlencode

import botocore.config
import botocore.credentials
import botocore.exceptions
import botocore.session
import numpy as np
import pyarrow.fs
from botocore.configprovider import ConfiguredEndpointProvider
from obstore.store import S3Store

from actors.blocks import buffer_pool
from ingest.storage.changes import CHANGED
from ingest.storage.curl import Get
from ingest.storage.drivers import File, Listing, PermanentError, versioned
from ingest.storage.spans import Span
from ingest.storage.stores.base import (
    SILENCE_SECONDS,
    Address,
    Store,
    UnusualKey,
    client_settings,
    is_forked,
    is_unusual,
    plain,
    with_scheme,
)

_OUR_OPTIONS = {"endpoint_override", "scheme", "region", "allow_bucket_creation"}
# obstore asks again five minutes before this. So botocore, which knows the real end, decides.
_ASK_AGAIN = timedelta(minutes=5, seconds=1)
_ETAG = re.compile(rb"(?im)^etag: *(.*)\r$")
_EPOCH = datetime.fromtimestamp(0, UTC)


def connect(address: Address) -> "S3 | pyarrow.fs.FileSystem":
    options = address.options
    with _settings_errors():
        session = botocore.session.Session()
        endpoint = options.get("endpoint_override") or _configured_endpoint(session)
        usual = os.environ.get("AWS_REGION") or session.get_config_variable("region")
    region = options.get("region") or usual or "us-east-1"
    store = S3(endpoint, options.get("scheme"), region, address.user_and_secret, address)
    if not endpoint and "region" not in options:
        store = replace(store, region=store.region_of(address.root))
    return store.filesystem if options.keys() - _OUR_OPTIONS else store


def _configured_endpoint(session: Any) -> str:
    """Finds the server as AWS's own tools do: in the variables, and then in the profile."""
    if session.get_config_variable("ignore_configured_endpoint_urls"):
        return ""
    found = ConfiguredEndpointProvider(session.full_config, session.get_scoped_config(), "s3")
    return found.provide() or ""


@contextmanager
def _settings_errors() -> Iterator[None]:
    try:
        yield
    except (botocore.exceptions.ConnectionError, botocore.exceptions.HTTPClientError):
        raise
    except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError) as error:
        raise PermanentError(f"cannot get AWS credentials or settings: {error}") from None


@dataclass(frozen=True)
class S3(Store):
    """Reads S3.

    Its origin and versions equal those of pyarrow's filesystem, so both find one cache. botocore
    serves where obstore cannot: for unusual keys, and in a forked process, such as a worker of
    torch's DataLoader.
    """

    endpoint: str
    scheme: str | None
    region: str
    login: tuple[str, str] = field(repr=False)
    address: Address = field(compare=False)

    @property
    def origin(self) -> str:
        return repr(["S3FileSystem", self.endpoint, *[None] * 5])

    @cached_property
    def filesystem(self) -> pyarrow.fs.FileSystem:
        options = {**self.address.options, "region": self.region}
        if self.endpoint:
            options["endpoint_override"] = self.endpoint
        return replace(self.address, query=urlencode(options)).arrow_filesystem()

    def region_of(self, bucket: str) -> str:
        """Asks the configured region, which is the only one that some networks can reach."""
        try:
            answer = _botocore(self).head_bucket(Bucket=bucket)
        except botocore.exceptions.ClientError as refusal:  # it names the region too
            answer = refusal.response
        except botocore.exceptions.BotoCoreError:  # the first listing will retry and report it
            return self.region
        return answer["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region", self.region)

    def new_client(self, root: str) -> S3Store:
        settings = client_settings()
        if endpoint := self._url:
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
        with self._botocore_for(path) as (client, bucket, key):
            page = client.list_objects_v2(Bucket=bucket, Prefix=key, MaxKeys=1)
        return next((self._listed(bucket, item) for item in page.get("Contents", ())), None)

    def stat(self, path: str) -> File | None:
        if not is_forked() and not is_unusual(path):
            with suppress(UnusualKey):
                return super().stat(path)
        with suppress(FileNotFoundError), self._botocore_for(path) as (client, bucket, key):
            if key:
                return self.describe(path, _meta(client.head_object(Bucket=bucket, Key=key)))
        self.list(path, False)
        return None

    def list(self, folder: str, recursive: bool) -> Listing:
        if not is_forked() and not is_unusual(f"{folder}/"):
            with suppress(UnusualKey):
                return super().list(folder, recursive)
        folders, files = [], []
        with self._botocore_for(folder) as (client, bucket, key):
            where = {"Prefix": key and f"{key}/", **({} if recursive else {"Delimiter": "/"})}
            for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, **where):
                folders += [f"{bucket}/{one['Prefix']}" for one in page.get("CommonPrefixes", ())]
                files += [self._listed(bucket, item) for item in page.get("Contents", ())]
        return self.listing_of(folder, folders, files)

    def read(self, file: File, offset: int, length: int) -> Any:
        if not is_forked() and not is_unusual(file.path):
            return super().read(file, offset, length)
        with self._botocore_for(file.path) as (client, bucket, key):
            span = f"bytes={offset}-{offset + length - 1}"
            answer = client.get_object(Bucket=bucket, Key=key, Range=span)
            size = int(answer["ContentRange"].rpartition("/")[2])
            if self.has_changed(file, _meta(answer) | {"size": size}):
                raise PermanentError(CHANGED)
            return answer["Body"].read()

    def plain_gets(self, spans: Sequence[Span]) -> Iterator[Get | None]:
        """Describes reads for libcurl. Whatever goes wrong is left for `read` to report."""
        try:
            with self.client_for(spans[0].file.path) as (client, _):
                keys = client.credential_provider and client.credential_provider()
        except OSError:
            yield from [None] * len(spans)
            return
        signing = keys and (
            f"aws:amz:{self.region}:s3",
            f"{keys['access_key_id']}:{keys['secret_access_key']}",
        )
        token = [f"x-amz-security-token: {keys['token']}"] if keys and keys["token"] else []
        url = self._url or f"https://s3.{self.region}.amazonaws.com"
        memory = buffer_pool.empty((sum(span.length for span in spans),), np.uint8)
        used = 0
        for file, offset, length in spans:
            where = f"{offset}-{offset + length - 1}"
            room, used = memory[used : used + length], used + length
            headers = [f"Range: bytes={where}", *token]
            accepts = partial(self._accepts, file, where)
            route = _route(file.path)
            yield Get(url + route, headers, signing, room, accepts) if route else None

    def _accepts(self, file: File, where: str, written: int, head: bytes) -> bool:
        if f"bytes {where}/{file.size}\r".encode() not in head:
            return False
        if self.is_old(written):
            return True
        tag = match[1].decode() if (match := _ETAG.search(head)) else ""
        meta = {
            "size": file.size,
            "last_modified": datetime.fromtimestamp(written, UTC),
            "e_tag": tag,
        }
        return file in (self.describe(file.path, meta, listed) for listed in (False, True))

    def peek(self, path: str, keeps: Callable[[int], bool]) -> tuple[Any, Any]:
        if is_forked() or is_unusual(path):
            return self.stat(path), None
        return super().peek(path, keeps)

    @cached_property
    def _url(self) -> str | None:
        china = self.region.startswith("cn-") and f"s3.{self.region}.amazonaws.com.cn"
        return with_scheme(self.endpoint or china or None, self.scheme)

    def _listed(self, bucket: str, item: Any) -> File:
        return self.describe(f"{bucket}/{item['Key']}", _meta(item), listed=True)

    @contextmanager
    def _botocore_for(self, path: str) -> Iterator[tuple[Any, str, str]]:
        try:
            yield _botocore(self), *self.split(path)
        except Exception as error:
            raise plain(error) from None

    def _credentials(self) -> Any:
        if all(self.login):
            return botocore.credentials.Credentials(*self.login)
        with _settings_errors():
            if credentials := botocore.session.Session().get_credentials():
                credentials.get_frozen_credentials()
        return credentials


@lru_cache(maxsize=16)
def _botocore(store: S3) -> Any:
    session = botocore.session.Session()
    if all(store.login):
        session.set_credentials(*store.login)
    config = botocore.config.Config(
        signature_version=None if store._credentials() else botocore.UNSIGNED,
        retries={"total_max_attempts": 1},
        connect_timeout=10,
        read_timeout=SILENCE_SECONDS,
    )
    return session.create_client("s3", store.region, endpoint_url=store._url, config=config)


os.register_at_fork(after_in_child=_botocore.cache_clear)


@lru_cache(maxsize=4096)
def _route(path: str) -> str | None:
    return None if is_unusual(path) else f"/{quote(path)}"


def _meta(answer: Any) -> dict[str, Any]:
    """Translates botocore's description of an object into obstore's."""
    size = answer.get("Size", answer.get("ContentLength"))
    return {"size": size, "last_modified": answer["LastModified"], "e_tag": answer.get("ETag")}


def _current(credentials: Any) -> Any:
    now = credentials.get_frozen_credentials()
    return {
        "access_key_id": now.access_key,
        "secret_access_key": now.secret_key,
        "token": now.token,
        "expires_at": datetime.now(UTC) + _ASK_AGAIN,
    }
