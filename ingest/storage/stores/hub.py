"""`hf://datasets/owner/name[@revision]/path`: one commit of a dataset on the Hugging Face Hub."""

import posixpath
import threading
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from obstore.store import HTTPStore

from ingest.storage.drivers import File, Listing, PermanentError, versioned
from ingest.storage.stores.base import Address, Store, client_settings, listing_of, plain

_ALIASES = {"~parquet": "refs/convert/parquet"}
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

    def new_client(self, root: str) -> HTTPStore:
        """Makes a client, which drops the token when it is redirected to another host."""
        url = f"{self.endpoint}/datasets/{self.name}/resolve/{self.commit}"
        headers = _library().utils.build_hf_headers(library_name="ray-ingest")
        return HTTPStore(url, **client_settings(default_headers=headers))

    def has_changed(self, file: File, meta: Any) -> bool:
        return False  # a commit never does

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


@lru_cache(maxsize=64)
def _tree(store: Hub, folder: str, recursive: bool) -> Listing:
    hub, folders, files = _library(), [], []
    options: dict[str, Any] = {"revision": store.commit, "repo_type": "dataset"}
    with store.client_for(folder) as (_, key):
        api = hub.HfApi(store.endpoint)
        for entry in api.list_repo_tree(store.name, key or None, recursive=recursive, **options):
            path = f"{store.root}/{entry.path}"
            if isinstance(entry, hub.hf_api.RepoFile):
                files.append(versioned(path, entry.size, entry.blob_id))
            else:
                folders.append(path)
    return listing_of(folder, folders, files)


def _library() -> Any:
    try:
        import huggingface_hub.errors
        import huggingface_hub.hf_api
    except ImportError:
        raise PermanentError("hf:// needs pip install 'ray-ingest[hub]'") from None
    return huggingface_hub
