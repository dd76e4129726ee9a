"""What the stores share: obstore's clients, which send one request for a read, and their errors."""

import errno
import os
import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.client import responses
from typing import Any
from urllib.parse import parse_qsl, unquote

import pyarrow.fs

from ingest.errors import ConfigError
from ingest.storage.changes import CHANGED
from ingest.storage.drivers import File, Listing, PermanentError, ServerBusy, versioned

SILENCE_SECONDS = 30
_CLOCK_SLACK_SECONDS = 2
_YOUNG_SECONDS = 1
_STATUS = re.compile(r"status code: (\d{3})")
_UNUSUAL = re.compile(r"/\.{0,2}/|[\x00-\x1f\x7f]")
_CODE = re.compile(r"<Code>(\w+)</Code>")
_HOPELESS = re.compile(
    "InvalidCertificate|incorrectly configured region|[Hh]eader missing|[Oo]ffline mode"
    "|DefaultAzureCredential failed|invalid_grant|invalid_client|Reauthentication"
)


class NoRanges(PermanentError):
    def __str__(self) -> str:
        return "the server does not serve ranges of bytes, which shards and files over 8 MiB need"


class UnusualKey(PermanentError):
    """obstore has met a key for which `is_unusual` holds."""


@dataclass(frozen=True)
class Address:
    scheme: str
    path: str
    login: str = field(repr=False)
    query: str = field(repr=False)

    @property
    def root(self) -> str:
        return self.path.partition("/")[0]

    @property
    def user_and_secret(self) -> tuple[str, str]:
        user, _, secret = self.login.partition(":")
        return unquote(user), unquote(secret)

    @property
    def options(self) -> dict[str, str]:
        return dict(parse_qsl(self.query))

    @property
    def endpoint(self) -> str | None:
        return with_scheme(self.options.get("endpoint_override"), self.options.get("scheme"))

    def arrow_filesystem(self) -> pyarrow.fs.FileSystem:
        """Connects to the bucket alone, as a path may hold braces and spaces, which no URI may."""
        login, query = self.login and f"{self.login}@", self.query and f"?{self.query}"
        return pyarrow.fs.FileSystem.from_uri(self.scheme + login + self.root + query)[0]


@dataclass(frozen=True)
class Store(ABC):
    """A driver for an object store.

    It holds only settings, so each process finds its own credentials.
    """

    opened: float = field(default_factory=time.time, compare=False, kw_only=True)

    @property
    @abstractmethod
    def origin(self) -> str:
        """Which server it stands for, but not its credentials, which rotate."""

    @abstractmethod
    def new_client(self, root: str) -> Any:
        """Makes the client for a bucket or a host, which is usually one of obstore's stores."""

    @property
    def filesystem(self) -> pyarrow.fs.FileSystem:
        raise ConfigError(f"{self.origin} can only be read; write to a bucket or a disk")

    def path(self, path: str, query: str) -> str:
        return path

    def split(self, path: str) -> tuple[str, str]:
        """Splits a path into what chooses the client, and the key within it."""
        root, _, key = path.partition("/")
        return root, key

    def describe(self, path: str, meta: Any, listed: bool = False) -> File:
        tag = (meta["e_tag"] or "").strip('"')
        # Without either, a file may have changed at any time, so each opening reads it anew.
        return versioned(
            path, meta["size"], tag or meta["last_modified"].timestamp() or self.opened
        )

    def stat(self, path: str) -> File | None:
        try:
            with self.client_for(path) as (client, key):
                return self.describe(path, client.head(key)) if key else None
        except FileNotFoundError:
            with self.client_for(path) as (client, key):
                if not next(iter(client.list(key, chunk_size=1)), None):
                    raise
        return None

    def list(self, folder: str, recursive: bool) -> Listing:
        with self.client_for(folder) as (client, key):
            if recursive:
                folders = []
                objects = (m for page in client.list(key, chunk_size=1000) for m in page)
            else:
                found = client.list_with_delimiter(key)
                folders, objects = found["common_prefixes"], found["objects"]
            root = self.split(folder)[0]
            files = (self.describe(f"{root}/{m['path']}", m, listed=True) for m in objects)
            return self.listing_of(folder, (f"{root}/{name}" for name in folders), files)

    def listing_of(self, folder: str, folders: Iterable[str], files: Iterable[File]) -> Listing:
        """Makes a listing from whole paths.

        Some tools mark a folder with an empty object, which is no file.
        """
        start = len(folder) + 1
        names = [path[start:].rstrip("/") for path in folders]
        if "" in names:  # two slashes in a row; what lies behind them counts as this folder's own
            files = [*files, *self.list(f"{folder}/", True).files.values()]
        found = {file.path[start:]: file for file in files}
        if not names and not found and "/" in folder:
            raise FileNotFoundError(folder)
        if empty := [name for name, file in found.items() if not file.size]:
            parents = {"", *names}
            for parent in {name.rpartition("/")[0] for name in found}:
                while parent not in parents:
                    parents.add(parent)
                    parent = parent.rpartition("/")[0]
            for name in empty:
                if name in parents or name.endswith("/"):
                    del found[name]
        return Listing([name for name in names if name], found)

    def read(self, file: File, offset: int, length: int) -> Any:
        options = None if length == file.size else {"range": (offset, offset + length)}
        with self.client_for(file.path) as (client, key):
            answer = client.get(key, options=options)
            if self.has_changed(file, answer.meta):
                raise PermanentError(CHANGED)
            return answer.bytes()

    def peek(self, path: str, keeps: Callable[[int], bool]) -> tuple[File, Any]:
        with self.client_for(path) as (client, key):
            answer = client.get(key)
            file = self.describe(path, answer.meta)
            return file, answer.bytes() if keeps(file.size) else None

    def has_changed(self, file: File, meta: Any) -> bool:
        """Whether the file has changed.

        A listing and an answer may date one version differently, so in doubt it looks again.
        """
        if meta["size"] != file.size:
            return True
        if self.is_old(meta["last_modified"].timestamp()):
            return False
        forms = (self.describe(file.path, meta, listed) for listed in (False, True))
        return file not in forms and self.look_again(file.path) != file

    def is_old(self, written: float) -> bool:
        """Whether a file of this Unix time is surely the one that `open` saw."""
        return 0 < written < self.opened - _CLOCK_SLACK_SECONDS

    def look_again(self, path: str) -> File | None:
        return self.stat(path)

    @contextmanager
    def client_for(self, path: str) -> Iterator[tuple[Any, str]]:
        """Gives the client and the path's key.

        Errors leave as `OSError`s that quote no credentials.
        """
        root, key = self.split(path)
        try:
            yield _clients.get(self, root), key
        except Exception as error:
            failure = plain(error)
            if isinstance(failure, PermissionError):
                _clients.forget(self, root)
            raise failure from None


class _Clients:
    """Shares clients, since Ray unpickles a reader for every task and each would connect anew."""

    def __init__(self) -> None:
        self.are_lost = False
        self._lock = threading.Lock()
        self._made: dict[tuple[Store, str], tuple[Any, float]] = {}

    def get(self, store: Store, root: str) -> Any:
        if self.are_lost:
            raise PermanentError(
                "a forked process cannot use its parent's connections; start it with 'spawn', "
                "as in multiprocessing_context='spawn'"
            )
        with self._lock:
            if (made := self._made.get((store, root))) is None:
                made = self._made[store, root] = store.new_client(root), time.monotonic()
        return made[0]

    def forget(self, store: Store, root: str) -> None:
        """Drops a client so that credentials are looked up anew, though not on every refusal."""
        with self._lock:
            made = self._made.get((store, root))
            if made and time.monotonic() - made[1] > _YOUNG_SECONDS:
                del self._made[store, root]

    def after_fork(self) -> None:
        """Drops all clients in a forked child, where they would hang without their threads."""
        self.are_lost, self._lock = self.are_lost or bool(self._made), threading.Lock()


_clients = _Clients()
os.register_at_fork(after_in_child=_clients.after_fork)


def is_forked() -> bool:
    return _clients.are_lost


def client_settings(**more: Any) -> dict[str, Any]:
    """Returns obstore's settings: it makes no retries, and times out only on silence."""
    times = {"connect_timeout": "10s", "read_timeout": f"{SILENCE_SECONDS}s", "timeout": "1h"}
    return {
        "client_options": {"allow_http": True, **times, **more},
        "retry_config": {"max_retries": 0},
    }


def with_scheme(endpoint: str | None, scheme: str | None) -> str | None:
    if not endpoint:
        return None
    return (endpoint if "://" in endpoint else f"{scheme or 'https'}://{endpoint}").rstrip("/")


def is_unusual(path: str) -> bool:
    """Whether obstore refuses a legal key: one with `//`, a part `.` or a control character."""
    return bool(_UNUSUAL.search(path))


def plain(error: Exception) -> Exception:
    """Rewrites a client's error without the secrets in its URL and the server's answer."""
    text = str(error)
    if (
        isinstance(error, PermanentError | ServerBusy | MemoryError)
        or type(error) is PermissionError
    ):
        return error
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        return PermanentError(f"{error.strerror} for a temporary file")
    if type(error).__name__ == "NotSupportedError":
        return NoRanges()
    code = match[1] if (match := _CODE.search(text)) else ""
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(code)
    if isinstance(response := getattr(error, "response", None), dict):  # botocore's
        status = response["ResponseMetadata"]["HTTPStatusCode"]
        return answered(status, response["Error"].get("Code", ""))
    if response is not None:
        failure = answered(response.status_code, code)
        if isinstance(failure, ServerBusy):
            failure.seconds = _asked_pause(response.headers)
        return failure
    if match := _STATUS.search(text):
        return answered(int(match[1]), code)
    summary, _, details = text.partition("\n\nDebug source:")
    causes = re.findall(r'(?:message|error): "([^"]+)"|(InvalidCertificate)', details)
    reason = ": ".join([summary, *map("".join, causes[-1:])])
    reason = re.sub(r"\?\S*|(?<=://)[^/\s]*@", "", reason)
    if re.search("InvalidPath|not parse path", text):
        return UnusualKey(reason)
    return PermanentError(reason) if _HOPELESS.search(text) else ConnectionError(reason)


def _asked_pause(headers: Mapping[str, str]) -> float:
    """Reads `Retry-After: 7`, or `RateLimit: "api";r=0;t=7` for a ration that is used up."""
    times = re.findall(r"r=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))
    times += re.findall(r"^\d+$", headers.get("Retry-After", ""))
    return max(map(float, times), default=0)


def answered(status: int, code: str = "") -> OSError:
    reason = f"the server answers {status} {code or responses.get(status, '')}"
    if status == 404:
        return FileNotFoundError(reason)
    if status in (401, 403) or code in ("ExpiredToken", "InvalidToken", "TokenRefreshRequired"):
        return PermissionError(f"{reason}; check the credentials on {os.uname().nodename}")
    if status in (408, 429) or status >= 500 or code == "RequestTimeout":
        return ServerBusy(reason)
    return PermanentError(CHANGED if status == 416 else reason)
