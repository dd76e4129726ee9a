"""A source of one file per sample."""

import os
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import tenacity

from actors import blocks
from actors.failures import BadSample, RowFailure, Unreadable
from ingest.sources.base import Reader, Source

MAX_FILE_BYTES = 1 << 31
_PATH = "__path"


class FileSource(Source):
    """Paths are relative to `root`, and bytes because a file name need not be UTF-8."""

    def __init__(
        self,
        root: str,
        paths: pa.LargeBinaryArray,
        labels: np.ndarray | None,
        classes: list[str] | None,
        ignored: Mapping[str, int],
    ) -> None:
        self._root = root
        self._paths = paths
        self._labels = labels
        self.classes = classes
        self.ignored = dict(ignored)

    def __len__(self) -> int:
        return len(self._paths)

    def _name(self, i: int) -> str:
        return os.path.join(self._root, os.fsdecode(self._paths[i].as_py()))

    def _locate(self, ids: np.ndarray) -> pa.Table:
        labels = {} if self._labels is None else {"label": self._labels[ids].astype(np.int64)}
        return pa.table({_PATH: self._paths.take(ids), **labels})

    def _reader(self) -> Reader:
        return _FileReader(os.fsencode(self._root))

    def _identify(self) -> Iterable[bytes | memoryview]:
        yield blocks.BytesReader(self._paths).span(0, len(self)).data
        if self._labels is not None:
            yield self._labels.astype("<i4", copy=False).data


@dataclass(frozen=True)
class _FileReader:
    root: bytes

    def __call__(self, ticket: pa.Table) -> pa.Table:
        started = time.perf_counter()
        files = blocks.BytesWriter(len(ticket), bytes_per_row=1 << 17)
        failures: list[blocks.Failure | None] = []
        storage_failure = None
        for path in ticket[_PATH].to_pylist():
            # The rank stops at a storage failure, so later rows need not wait through retries.
            size, failure = 0, storage_failure
            if failure is None:
                try:
                    size = _read(os.path.join(self.root, path), files)
                except RowFailure as error:
                    failure = blocks.describe(error)
                    storage_failure = failure if isinstance(error, Unreadable) else None
            files.commit(size)
            failures.append(failure)
        seconds = np.full(len(ticket), (time.perf_counter() - started) / max(len(ticket), 1))
        return (
            ticket.drop_columns(_PATH)
            .append_column("image", files.finish())
            .append_column(blocks.FAILURE, blocks.failure_column(failures))
            .append_column(blocks.SECONDS, pa.array(seconds))
        )


def _read(path: bytes, into: blocks.BytesWriter) -> int:
    try:
        return _read_once(path, into)
    except OSError:
        pass  # the first try goes without tenacity, which costs more than reading a small file
    try:
        return _read_patiently(path, into)
    except OSError as error:
        raise Unreadable(f"{error.strerror or error} on {os.uname().nodename}") from None


def _read_once(path: bytes, into: blocks.BytesWriter) -> int:
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        if size > MAX_FILE_BYTES:
            raise BadSample(f"its {size:,} bytes are over the limit of 2 GiB")
        room = into.reserve(size).data
        while room:
            if not (count := file.readinto(room)):
                raise OSError(f"the read ended {len(room)} bytes short")
            room = room[count:]
        return size


_read_patiently = tenacity.retry(
    retry=tenacity.retry_if_exception_type(OSError),
    stop=tenacity.stop_after_attempt(5),
    wait=tenacity.wait_exponential(multiplier=0.1),
    reraise=True,
)(_read_once)
