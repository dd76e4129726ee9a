"""The answers so far, kept beside the output so that a killed run can go on."""

import io
import logging
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import xxhash

from ingest.tools import Output

LIKELY = 0.5
"""An image has the tags whose probability is above this."""
_VERSION = 1
_OWN_FILE = re.compile(r"v\d+-[0-9a-f]{32}-[0-9a-f]{32}\.npy")
_SAVE_SECONDS = 1, 60
_log = logging.getLogger("ingest")


def empty_rows(count: int, tags: int) -> np.ndarray:
    """Returns rows without an answer, which is the class -1. They have a score for each tag."""
    fields = [("id", "<i8"), ("class", "<i4"), ("score", "<f4")]
    rows = np.zeros(count, [*fields, ("tags", "<f4", (tags,))] if tags else fields)
    rows["class"] = -1
    return rows


def class_counts(rows: np.ndarray, classes: int) -> np.ndarray:
    if "tags" in (rows.dtype.names or ()):
        return np.asarray((rows["tags"] > LIKELY).sum(0))
    return np.bincount(rows["class"][rows["class"] >= 0], minlength=classes)


class SavedAnswers:
    """Keeps the answers so far, in files that are named after the model and the data."""

    def __init__(self, folder: Output, identity: dict[str, str], rows: np.ndarray) -> None:
        self._folder = folder
        self._prefix = f"v{_VERSION}-{xxhash.xxh3_128_hexdigest(repr(identity).encode())}-"
        self._unsaved: list[np.ndarray] = []
        self._started = self._saved = time.monotonic()
        self.rows = rows
        names = self._own_files()
        if not all(name.startswith(self._prefix) for name in names):
            _log.info("the model or the data has changed since an unfinished run; starting again")
        for name in names:
            if name.startswith(self._prefix):
                with suppress(ValueError, EOFError):  # a damaged file's rows are made again
                    rows = np.load(io.BytesIO(folder.read(name)), allow_pickle=False)
                    self.rows[rows["id"]] = rows

    @classmethod
    @contextmanager
    def kept_in(
        cls, folder: Output, identity: dict[str, str], rows: np.ndarray
    ) -> Iterator["SavedAnswers"]:
        """Fills in the empty `rows` that an earlier run saved. Success removes the saved files."""
        with folder.claimed():
            progress = cls(folder, identity, rows)
            try:
                yield progress
            except BaseException:
                progress._save()
                raise
            else:
                for name in progress._own_files():
                    folder.remove(name)
            finally:
                if folder.listing() == ([], {}):
                    with suppress(OSError):
                        folder.filesystem.delete_dir(folder.folder)

    def _own_files(self) -> list[str]:
        return [*filter(_OWN_FILE.fullmatch, self._folder.listing().files)]

    def missing_batches(self, size: int) -> list[int]:
        """Returns the numbers of the batches that lack an answer.

        A batch is run whole, since its size can change the last digit of a score.
        """
        return [*np.unique(np.flatnonzero(self.rows["class"] < 0) // size).tolist()]

    def add(self, rows: np.ndarray) -> None:
        self.rows[rows["id"]] = rows
        self._unsaved.append(rows)
        now = time.monotonic()
        # Less often as the run goes on, which keeps the files few.
        if now - self._saved > np.clip((now - self._started) / 50, *_SAVE_SECONDS):
            self._save()

    def _save(self) -> None:
        unsaved, self._unsaved, self._saved = self._unsaved, [], time.monotonic()
        if unsaved:
            name = f"{self._prefix}{uuid.uuid4().hex}.npy"
            self._folder.write_array(name, np.concatenate(unsaved))
