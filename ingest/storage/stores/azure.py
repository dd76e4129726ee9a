"""`az://container/key`: Azure Blob Storage. The account comes from the environment."""

import os
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import pyarrow.fs
from obstore.store import AzureStore

from ingest.errors import ConfigError
from ingest.storage.drivers import PermanentError
from ingest.storage.stores.base import Address, Store, client_settings

# By a connection string's keys: the names in Azure's command line, in obstore and in adlfs.
_VARIABLES = {
    "accountname": ("ACCOUNT", "ACCOUNT_NAME"),
    "accountkey": ("KEY", "ACCOUNT_KEY", "ACCESS_KEY"),
    "sharedaccesssignature": ("SAS_TOKEN", "SAS_KEY"),
    "blobendpoint": ("SERVICE_ENDPOINT", "ENDPOINT"),
}
_AZURITE = "devstoreaccount1"


def connect(address: Address) -> "Azure":
    if address.login or address.query:
        raise PermanentError(
            "write az://container/path, and name the account in AZURE_STORAGE_ACCOUNT"
        )
    found = _settings()
    if _uses_emulator(found):
        return Azure(_AZURITE, None)
    endpoint = found.get("blobendpoint", "").rstrip("/")
    if not (
        account := found.get("accountname") or (urlsplit(endpoint).hostname or "").split(".")[0]
    ):
        raise PermanentError("set AZURE_STORAGE_ACCOUNT or AZURE_STORAGE_CONNECTION_STRING")
    suffix = found.get("endpointsuffix", "core.windows.net")
    return Azure(account, endpoint or f"https://{account}.blob.{suffix}")


@dataclass(frozen=True)
class Azure(Store):
    account: str
    endpoint: str | None
    """The server's address, or None for Azurite at its usual one."""

    @property
    def origin(self) -> str:
        return self.endpoint or _AZURITE

    @property
    def filesystem(self) -> pyarrow.fs.FileSystem:
        if self.endpoint is None:
            raise ConfigError("to write to Azurite, give its full connection string")
        found, url = _settings(), urlsplit(self.endpoint)
        key, signature = found.get("accountkey"), found.get("sharedaccesssignature")
        # pyarrow puts the account before an authority that starts with a dot, and else after it.
        authority = url.netloc if url.path else url.netloc.removeprefix(self.account)
        return pyarrow.fs.AzureFileSystem(
            self.account,
            account_key=key,
            sas_token="?" + signature.lstrip("?") if signature and not key else None,
            blob_storage_authority=authority,
            dfs_storage_authority=authority.replace(".blob.", ".dfs."),
            blob_storage_scheme=url.scheme,
            dfs_storage_scheme=url.scheme,
        )

    def new_client(self, root: str) -> AzureStore:
        return AzureStore(root, **self._config())

    def _config(self) -> dict[str, Any]:
        found, config = _settings(), client_settings()
        if self.endpoint is None:
            return {**config, "use_emulator": True}
        config |= {"account_name": self.account, "endpoint": self.endpoint}
        if key := found.get("accountkey"):
            return {**config, "account_key": key}
        if signature := found.get("sharedaccesssignature"):
            return {**config, "sas_key": signature}
        try:
            from obstore.auth.azure import AzureCredentialProvider
        except ImportError:
            raise PermanentError(
                "without a key or a SAS token: pip install 'ray-ingest[azure]'"
            ) from None
        return {**config, "credential_provider": AzureCredentialProvider()}


def _settings() -> dict[str, str]:
    found = {
        key: value
        for key, names in _VARIABLES.items()
        for name in names
        if (value := os.environ.get(f"AZURE_STORAGE_{name}"))
    }
    parts = os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "").split(";")
    return found | {key.strip().lower(): v for key, _, v in (p.partition("=") for p in parts) if v}


def _uses_emulator(found: dict[str, str]) -> bool:
    answer = found.get("usedevelopmentstorage") or os.environ.get("AZURE_STORAGE_USE_EMULATOR", "")
    return answer.lower() in ("true", "1")
