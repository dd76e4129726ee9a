"""`https://host/path`: a web server, which can be read but not listed."""

import base64
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from obstore.exceptions import NotSupportedError
from obstore.store import HTTPStore

from ingest.errors import SourceError
from ingest.storage.drivers import File, Listing, PermanentError
from ingest.storage.stores.base import Address, NoRanges, Store, client_settings

# A folder shows only the files that describe a dataset, and so name the others.
_DESCRIPTIONS = ("_pack.json", "index.json", "dataset_info.json", "features.json")


def connect(address: Address) -> "Web":
    return Web(address.scheme, address.root, address.user_and_secret, address.query)


@dataclass(frozen=True)
class Web(Store):
    scheme: str
    host: str
    login: tuple[str, str] = field(repr=False)
    query: str = field(repr=False)
    """The URL's query. Like the login, it goes with every request to `host`, and to no other."""

    @property
    def origin(self) -> str:
        return self.scheme + self.host

    def path(self, path: str, query: str) -> str:
        if query and (query != self.query or self.split(path)[0] != self.host):
            raise SourceError(
                f"{self.scheme}{path} has a query of its own; all URLs must share one"
            )
        return unquote(path)

    def new_client(self, root: str) -> HTTPStore:
        url, headers = f"{self.scheme}{root}/", {}
        if root == self.host and self.query:
            url += f"?{self.query}"
        if root == self.host and any(self.login):
            token = base64.b64encode(":".join(self.login).encode()).decode()
            headers["Authorization"] = f"Basic {token}"
        return HTTPStore(url, **client_settings(default_headers=headers))

    def stat(self, path: str) -> File | None:
        try:
            return self._file(path)
        except (FileNotFoundError, PermissionError) as error:
            if self.list(path, False).files:
                return None
            if isinstance(error, _IsAPage):
                raise PermanentError(
                    "it is a web page, and a web server cannot be listed. Name a manifest, "
                    "a pack, an MDS folder, or shards as in train-{000..127}.tar"
                ) from None
            raise

    def list(self, folder: str, recursive: bool) -> Listing:
        listing = Listing([], {})
        for name in _DESCRIPTIONS:
            with suppress(FileNotFoundError, PermissionError):
                listing.files[name] = self._file(f"{folder}/{name}")
        return listing

    def read(self, file: File, offset: int, length: int) -> Any:
        try:
            return super().read(file, offset, length)
        except NoRanges:
            if offset:
                raise
        with self.client_for(file.path) as (client, key):
            return next(iter(client.get(key).stream(length)))[:length]

    def _file(self, path: str) -> File:
        """Describes a file by a GET, since a signed URL allows no HEAD."""
        with self.client_for(path) as (client, key):
            try:
                answer = client.get(key, options={"range": (0, 1)})
            except Exception as error:
                if not isinstance(error, NotSupportedError) and "code: 416" not in str(error):
                    raise
                answer = client.get(key)  # whose body is never read
        if answer.attributes.get("Content-Type", "").startswith("text/html"):
            raise _IsAPage(path)
        return self.describe(path, answer.meta)


class _IsAPage(FileNotFoundError):
    """The server gave a web page, as many do for a folder or in place of a 404."""
