"""A source of one file per sample, or two with a label map."""

import copy
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from actors import blocks
from actors.blocks.failures import BadSample, RowFailure, Unreadable
from actors.process import heartbeat, memory
from ingest.sources.catalog import WITHOUT_MEDIA, Catalog, Load, MediaSpans, Reader, load_now
from ingest.sources.discovery.walk import PATH, SIZE, STAMP, Paths, file_name, path_column
from ingest.sources.labels.classes import Labels
from ingest.sources.readers.row_by_row import encoded_block, read_rows
from ingest.sources.request import Request, version_of
from ingest.storage import MAX_SAMPLE_BYTES, File, Span, Storage, check_length
from ingest.storage.cache import key_of

_ROWS_AT_ONCE = 1 << 15
_MAP_NAME = blocks.NOTES + "label"


def file_table(paths: Iterable[str]) -> pa.Table:
    return pa.table({PATH: path_column(paths)})


class FileCatalog(Catalog):
    """A catalog of image files, whose paths start from `root`."""

    def __init__(
        self,
        request: Request,
        root: str,
        images: pa.Table,
        labels: Labels,
        *,
        maps: pa.Table | None = None,
        columns: Mapping[str, pa.Array] | None = None,
        ignored: Mapping[str, int] | None = None,
    ) -> None:
        self._storage, self.setup = request.storage, request.setup
        self.waits = not request.storage.is_local
        self._root = root
        self.holds_videos = request.media == "videos"
        self._files = {"image": blocks.whole(images.to_struct_array())}
        if maps is not None:
            self._files["label"] = blocks.whole(maps.to_struct_array())
        self._labels = labels
        self._columns = dict(columns or {})
        self.classes = labels.classes
        self.ignored = dict(ignored or {})

    def __len__(self) -> int:
        return len(self._files["image"])

    def name(self, i: int) -> str:
        return self._storage.uri(_listed(self._root, self._files["image"][i].as_py()).path)

    def locate(self, ids: np.ndarray, load: Load = load_now) -> pa.Table:
        files = {f"__{name}": column.take(ids) for name, column in self._files.items()}
        columns = {name: column.take(ids) for name, column in self._columns.items()}
        return pa.table({**files, **self._labels.column(ids), **columns})

    def reader(self) -> Reader:
        return _FileReader(self._storage, self._root, tuple(self._files))

    def identify(self) -> Iterable[bytes | memoryview]:
        for files in self._files.values():
            yield blocks.BytesReader(files.field(PATH)).span(0, len(self)).data
        yield from self._labels.identify()

    def version(self) -> str:
        starts = range(0, len(self), _ROWS_AT_ONCE)

        def files(column: pa.Array) -> Iterator[File]:
            for at in starts:
                entries = column[at : at + _ROWS_AT_ONCE].to_pylist()
                listed = [_listed(self._root, entry) for entry in entries]
                is_stamped = STAMP in column.type.names
                yield from listed if is_stamped else self._storage.files(f.path for f in listed)

        versions = [version_of(self._storage, files(column)) for column in self._files.values()]
        columns = [
            key_of(name, column[at : at + _ROWS_AT_ONCE].to_pylist())
            for name, column in self._columns.items()
            for at in starts
        ]
        return key_of(versions, self.fingerprint, columns)

    def files(self) -> Iterable[str]:
        paths = (path for files in self._files.values() for path in Paths(files.field(PATH)))
        return (self._storage.uri(join(self._root, path)) for path in paths)

    def without_images(self) -> Catalog:
        if "label" not in self._files:
            return self
        light = copy.copy(self)
        light.fingerprint = self.fingerprint
        light._files = dict.fromkeys(self._files, self._files["label"])
        return light

    def media_spans(self, ids: np.ndarray) -> MediaSpans:
        entries = self._files["image"].take(ids).to_pylist()
        files = [_listed(self._root, entry) for entry in entries]
        if STAMP not in self._files["image"].type.names:
            files = self._storage.files(file.path for file in files)
        return MediaSpans(self._storage, [Span(file, 0, file.size) for file in files])

    def listed_labels(self) -> np.ndarray | None:
        return self._labels.values


def join(root: str, path: str | bytes) -> str:
    """Joins paths, and resolves "..", which a bucket takes for a name and a link misleads."""
    return os.path.normpath(os.path.join(root, file_name(os.fsdecode(path))))


def _listed(root: str, entry: Mapping[str, bytes | int]) -> File:
    path = entry[PATH]
    size = entry.get(SIZE, -1)
    stamp = entry.get(STAMP, 0)
    assert isinstance(path, bytes)
    # In a store's own key, two slashes are not one.
    if STAMP in entry and b"//" in b"/" + path:
        return File(f"{root}/{os.fsdecode(path)}", int(size), int(stamp))
    return File(join(root, path), int(size), int(stamp))


def _read(storage: Storage, file: File) -> memoryview:
    if file.size < 0:
        file = storage.file(file.path)
    check_length(file.size)
    memory.will_read(file.size)
    return storage.load_whole(file, memoryview)


@dataclass(frozen=True)
class _FileReader:
    storage: Storage
    root: str
    names: tuple[str, ...]

    def __call__(self, ticket: pa.Table) -> pa.Table:
        if WITHOUT_MEDIA in ticket.column_names:
            return encoded_block(ticket, {}, [None] * len(ticket), time.perf_counter())
        if self.storage.is_local and not self.storage.cache and self.names == ("image",):
            # After a failure the general way retries, and says which file failed.
            with suppress(OSError, RowFailure):
                return self._read_in_place(ticket)
        started = time.perf_counter()
        files = {
            name: [_listed(self.root, entry) for entry in ticket[f"__{name}"].to_pylist()]
            for name in self.names
        }
        rows = zip(*files.values(), strict=True)
        storage = self.storage.ahead(Span(file, 0, file.size) for row in rows for file in row)

        def read(row: int) -> dict[str, object]:
            values: dict[str, object] = {"image": _read(storage, files["image"][row])}
            if "label" in files:
                name = storage.uri(files["label"][row].path)
                try:
                    values |= {"label": _read(storage, files["label"][row]), _MAP_NAME: name}
                except (BadSample, Unreadable) as failure:
                    raise type(failure)(f"its label map {name}: {failure}") from None
            return values

        types = dict.fromkeys(self.names, pa.large_binary())
        if "label" in files:
            types[_MAP_NAME] = pa.large_string()
        return read_rows(ticket, read, types, storage, started)

    def _read_in_place(self, ticket: pa.Table) -> pa.Table:
        started = time.perf_counter()
        files = blocks.BytesWriter(len(ticket), bytes_per_row=1 << 17)
        root = os.fsencode(os.path.join(self.root, ""))
        paths = blocks.whole(ticket["__image"]).field(PATH).to_pylist()

        def read(row: int) -> int:
            whole = path if (path := paths[row])[:1] == b"/" else root + path
            file = os.open(os.path.normpath(whole) if b".." in path else whole, os.O_RDONLY)
            try:
                size = os.lseek(file, 0, os.SEEK_END)
                if size > MAX_SAMPLE_BYTES:
                    raise OSError("not read in one go")
                memory.will_read(size)
                if os.preadv(file, [files.reserve(size).data], 0) != size:
                    raise OSError("not read in one go")
            finally:
                os.close(file)
            return size

        for size in map(heartbeat.reading(ticket, read), range(len(paths))):
            files.commit(size)
        return encoded_block(ticket, {"image": files.finish()}, [None] * len(ticket), started)
