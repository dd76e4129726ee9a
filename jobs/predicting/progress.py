"""The answers so far, kept beside the output so that a killed run can go on."""

import io
import logging
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import xxhash

from jobs.outputs import Output

ROW = np.dtype([("id", "<i8"), ("class", "<i4"), ("score", "<f4")])
_VERSION = 1
_SAVE_SECONDS = 1, 60
_log = logging.getLogger("ingest")


class Progress:
    """Each file holds some rows, and is named after the model and the data that gave them."""

    def __init__(self, folder: Output, identity: dict[str, str], count: int) -> None:
        self._folder = folder
        self._prefix = f"v{_VERSION}-{xxhash.xxh3_128_hexdigest(repr(identity).encode())}-"
        self._unsaved: list[np.ndarray] = []
        self._started = self._saved = time.monotonic()
        self.rows = np.zeros(count, ROW)
        self.rows["class"] = -1
        names = [name for name in folder.listing().files if name.endswith(".npy")]
        if not all(name.startswith(self._prefix) for name in names):
            _log.info("the model or the data has changed since an unfinished run; starting again")
        for name in names:
            if name.startswith(self._prefix):
                with suppress(ValueError, EOFError):  # a damaged file's rows are made again
                    rows = np.load(io.BytesIO(folder.read(name)), allow_pickle=False)
                    self.rows[rows["id"]] = rows

    @classmethod
    @contextmanager
    def kept_in(cls, folder: Output, identity: dict[str, str], count: int) -> Iterator["Progress"]:
        """The folder is removed if the block succeeds."""
        with folder.claimed():
            progress = cls(folder, identity, count)
            is_needed = False
            try:
                yield progress
            except BaseException:
                is_needed = bool(progress._unsaved or folder.listing().files)
                progress._save()
                raise
            finally:
                if not is_needed:
                    with suppress(OSError):
                        folder.filesystem.delete_dir(folder.folder)

    def missing_batches(self, size: int) -> list[range]:
        """Always cut at the same places, since a batch's size can change a score's last digit."""
        count = len(self.rows)
        numbers = np.unique(np.flatnonzero(self.rows["class"] < 0) // size).tolist()
        return [range(number * size, min(count, (number + 1) * size)) for number in numbers]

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
