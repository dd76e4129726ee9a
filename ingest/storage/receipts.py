"""Where the commands keep a receipt for each file that they wrote into a folder."""

import os

from ingest.storage import Storage
from ingest.storage.cache import key_of

RECEIPTS = ".ingest"


def receipt_name(name: str) -> str:
    return f"{key_of(name)}.json"


def is_predictions(storage: Storage, path: str) -> bool:
    """Whether `ingest predict` wrote this file on disk. No other command writes a CSV file."""
    if not (storage.is_local and path[-4:].lower() == ".csv"):
        return False
    folder, name = os.path.split(path)
    return os.path.exists(os.path.join(folder, RECEIPTS, receipt_name(name)))
