"""`hf://datasets/owner/name[@revision]/path`: one commit of a dataset on the Hugging Face Hub."""

import posixpath
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from http import HTTPStatus
from typing import Any
from urllib.parse import quote, unquote

import requests

from ingest.storage.drivers import File, Listing, PermanentError, versioned
from ingest.storage.stores.base import SILENCE_SECONDS, Address, NoRanges, Store, plain
from ingest.storage.traffic import MOST_REQUESTS

_ALIASES = {"~parquet": "refs/convert/parquet"}
_EXPIRED = (400, 401, 403, 410)
_listing = threading.Lock()


def connect(address: Address) -> "Hub":
    hub, (kind, *parts) = _library(), address.path.split("/")
    if kind != "datasets" or len(parts) < 2:
        raise PermanentError(
            "write hf://datasets/OWNER/NAME, perhaps followed by @REVISION and a path"
        )
    root = "/".join([kind, *parts[:2]])
    name, _, revision = root.removeprefix("datasets/").partition("@")
    api = hub.HfApi()
    try:
        found = api.dataset_info(name, revision=_ALIASES.get(revision, unquote(revision)) or None)
    except hub.errors.RepositoryNotFoundError:
        raise PermanentError(
            "there is no such dataset, or it needs a token: run `hf auth login`"
        ) from None
    except hub.errors.RevisionNotFoundError:
        raise PermanentError(f"it has no revision {revision}") from None
    except Exception as error:
        raise plain(error) from None
    return Hub(api.endpoint, root, name, found.sha)


@dataclass(frozen=True)
class Hub(Store):
    endpoint: str
    root: str
    name: str
    commit: str

    @property
    def origin(self) -> str:
        return self.endpoint

    def split(self, path: str) -> tuple[str, str]:
        if not f"{path}/".startswith(f"{self.root}/"):
            raise PermanentError(f"it lies outside hf://{self.root}")
        return self.root, path[len(self.root) + 1 :]

    def new_client(self, root: str) -> "_Downloads":
        return _Downloads(self.endpoint, f"/datasets/{self.name}/resolve/{self.commit}/")

    def read(self, file: File, offset: int, length: int) -> bytes:
        with self.client_for(file.path) as (client, key):
            return client.read(key, None if length == file.size else (offset, offset + length - 1))

    def peek(self, path: str, keeps: Callable[[int], bool]) -> tuple[Any, None]:
        return self.stat(path), None

    def stat(self, path: str) -> File | None:
        """Finds a file in its folder's listing, since the Hub limits how often it may be asked."""
        if path == self.root:
            return None
        folder, name = posixpath.split(path)
        with _listing:
            folders, files = _tree(self, folder, False)
        if name not in files and name not in folders:
            raise FileNotFoundError(path)
        return files.get(name)

    def list(self, folder: str, recursive: bool) -> Listing:
        folders, files = _tree(self, folder, recursive)
        return Listing([*folders], dict(files))


class _Downloads:
    """Keeps the address that the Hub redirects a shard to, since it rations those redirects."""

    def __init__(self, endpoint: str, route: str) -> None:
        self._endpoint, self._route = endpoint, route
        self._headers = _library().utils.build_hf_headers(library_name="ray-ingest")
        self._session = requests.Session()  # drops the token on a redirect to another host
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=MOST_REQUESTS))
        self._urls: dict[str, str] = {}
        self._locks: dict[str, threading.Lock] = {}

    def read(self, key: str, span: tuple[int, int] | None) -> bytes:
        resolver = self._endpoint + self._route + quote(key)
        if span is None:
            return _content(self._get(resolver, span), span)
        if url := self._urls.get(key):
            answer = self._get(url, span)
            if answer.status_code not in _EXPIRED:
                return _content(answer, span)
        with self._locks.setdefault(key, threading.Lock()):
            if self._urls.get(key) == url:  # no other thread has asked meanwhile
                content = _content(answer := self._get(resolver, span), span)
                self._urls[key] = answer.url
                return content
        return _content(self._get(self._urls[key], span), span)

    def _get(self, url: str, span: tuple[int, int] | None) -> requests.Response:
        headers = {"Accept-Encoding": "identity"}
        if url.startswith(f"{self._endpoint}/"):
            headers |= self._headers
        if span:
            headers["Range"] = f"bytes={span[0]}-{span[1]}"
        return self._session.get(url, headers=headers, timeout=SILENCE_SECONDS, stream=True)


def _content(answer: requests.Response, span: tuple[int, int] | None) -> bytes:
    with answer:
        answer.raise_for_status()
        if span and answer.status_code != HTTPStatus.PARTIAL_CONTENT:
            raise NoRanges
        return answer.content


@lru_cache(maxsize=64)
def _tree(store: Hub, folder: str, recursive: bool) -> Listing:
    hub = _library()
    folders = []
    files = []
    options: dict[str, Any] = {"revision": store.commit, "repo_type": "dataset"}
    with store.client_for(folder) as (_, key):
        api = hub.HfApi(store.endpoint)
        for entry in api.list_repo_tree(store.name, key or None, recursive=recursive, **options):
            path = f"{store.root}/{entry.path}"
            if isinstance(entry, hub.hf_api.RepoFile):
                files.append(versioned(path, entry.size, entry.blob_id))
            else:
                folders.append(path)
    return store.listing_of(folder, folders, files)


def _library() -> Any:
    try:
        import huggingface_hub.errors
        import huggingface_hub.hf_api
    except ImportError:
        raise PermanentError("hf:// needs pip install 'ray-ingest[hub]'") from None
    return huggingface_hub
