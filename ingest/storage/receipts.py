"""Receipts, whose digests tell the files that a command wrote from those of the user."""

import json
import posixpath
from contextlib import suppress
from typing import Any

import xxhash

from ingest.storage import Storage, reading
from ingest.storage.cache import key_of
from ingest.storage.spans import PART_BYTES

RECEIPTS = ".ingest"
"""The hidden folder beside the files."""
_VERSION = 1


def receipt_name(name: str) -> str:
    return f"{key_of(name)}.json"


def receipt_for(name: str, digests: list[str]) -> dict[str, Any]:
    return {"version": _VERSION, "name": name, "digests": digests}


def digests_in(receipt: bytes) -> list[str]:
    """Returns the digests that the file may have, if it is ours. A damaged receipt has none."""
    with suppress(ValueError, LookupError, TypeError):
        return [*json.loads(receipt)["digests"]]
    return []


def digest_of(data: Any) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def digest_of_file(storage: Storage, path: str) -> str:
    with reading(storage.uri(path)):
        stream = storage.stream(storage.file(path))
        digest = xxhash.xxh3_128()
        while piece := stream.read(PART_BYTES):
            digest.update(piece)
    return digest.hexdigest()


def is_predictions(storage: Storage, path: str) -> bool:
    """Whether this file on disk is as `ingest predict` wrote it. No other command writes a CSV."""
    if not (storage.is_local and path[-4:].lower() == ".csv"):
        return False
    folder, name = posixpath.split(path)
    receipt = posixpath.join(folder, RECEIPTS, receipt_name(name))
    with suppress(OSError), open(receipt, "rb") as file:
        return digest_of_file(storage, path) in digests_in(file.read())
    return False
