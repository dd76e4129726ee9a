"""What `ingest features` writes. Each batch's file is a chunk, and a sample's image its vector."""

import posixpath
import time
from collections.abc import Iterable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from actors import blocks
from actors.blocks.failures import BadSample
from actors.kinds import Vector
from actors.kinds.schema import Schema
from ingest.errors import ConfigError
from ingest.sources.catalog import Catalog, Chunk, Load, Reader, load_now
from ingest.sources.discovery.location import Location
from ingest.sources.discovery.readings import Evidence, Format, Reading
from ingest.sources.labels.classes import Labels, renumbering
from ingest.sources.readers import npy
from ingest.sources.readers.row_by_row import encoded_block
from ingest.sources.request import Request, version_of
from ingest.storage import File, Storage, reading
from ingest.storage.documents import described_by, read_record

VERSION = 1
INDEX = "index.json"


class _Batch(NamedTuple):
    features: np.ndarray
    labels: np.ndarray | None


def file_names(number: int, format: str, labelled: bool) -> list[str]:
    labels = [f"label_{number}.npy"] if labelled and format == "npy" else []
    return [f"feature_{number}.{format}", *labels]


def _recognise(location: Location) -> Iterator[Reading]:
    has_batches = location.request.format or any(n.startswith("feature_") for n in location.files)
    if INDEX in location.files and has_batches and not location.of_split:
        opener = partial(open_features, location.request, location.path)
        yield Reading("features", Evidence.DESCRIPTION, f"its {INDEX} lists features", opener)


FORMAT = Format(("features",), _recognise)


def open_features(request: Request, folder: str) -> Catalog:
    storage, where = request.storage, request.storage.uri(folder)
    if request.split is not None or request.names_columns:
        raise ConfigError(f"{where} holds features, which have no splits or columns to choose")
    found = read_record(storage, posixpath.join(folder, INDEX), VERSION, "names", "features")
    with described_by(f"{where}/{INDEX}", "an index of features"):
        return _Features(request, folder, found)


class _Features(Catalog):
    def __init__(self, request: Request, folder: str, found: dict[str, Any]) -> None:
        self._storage, self.setup = request.storage, request.setup
        self._names = [*map(str, found["names"])]
        self._rows = max(1, int(found["batch_size"]))
        self._identity = ascii([found["source"], found["weights"], request.classes])
        self._labelled = bool(found["labelled"]) and request.label != ()
        self.classes = request.classes or found["classes"]
        self._renumbered = None
        if request.classes and found["classes"]:
            self._renumbered = renumbering(found["classes"], request.classes)
        starts = range(0, len(self), self._rows)
        names = [file_names(n, found["format"], self._labelled) for n in range(len(starts))]
        self._files = self._storage.files(posixpath.join(folder, n) for own in names for n in own)
        self.chunks = []
        for number, start in enumerate(starts):
            files = self._files[number * len(names[0]) : (number + 1) * len(names[0])]
            rows = min(self._rows, len(self) - start)
            load = partial(_load, self._storage, files, rows)
            self.chunks.append(Chunk(4 * rows * int(found["width"]), load))
        labels = self.chunks[0].load().labels
        self._no_labels = labels[:0] if self._labelled else None
        self.schema = Schema.usual(self.read([]), image=Vector())

    def __len__(self) -> int:
        return len(self._names)

    def name(self, i: int) -> str:
        return self._names[i]

    def chunk_of(self, ids: np.ndarray) -> np.ndarray:
        return ids // self._rows

    def locate(self, ids: np.ndarray, load: Load = load_now) -> pa.Table:
        load = cache(load)
        places = [(load(self.chunks[i // self._rows]), i % self._rows) for i in ids.tolist()]
        images = blocks.column_of([batch.features[row] for batch, row in places], blocks.ARRAYS)
        if self._no_labels is None:
            return pa.table({"image": images})
        labels = np.concatenate([self._no_labels, *(b.labels[r : r + 1] for b, r in places)])
        if self._renumbered is not None and labels.dtype.kind == "i":
            labels = np.where(labels < 0, labels, self._renumbered[labels.clip(0)])
        return pa.table({"image": images, **Labels(labels).column(np.arange(len(ids)))})

    def reader(self) -> Reader:
        return _already_read

    def identify(self) -> Iterable[bytes | memoryview]:
        yield self._identity.encode()

    def version(self) -> str:
        return version_of(self._storage, self._files) + self.fingerprint


def _already_read(ticket: pa.Table) -> pa.Table:
    return encoded_block(ticket, {}, [None] * len(ticket), time.perf_counter())


def _load(storage: Storage, files: list[File], rows: int) -> _Batch:
    arrays: list[np.ndarray] = []
    for file in files:
        with reading(storage.uri(file.path)):
            is_npy = file.path.endswith(".npy")
            arrays += (
                [npy.read_all(storage, file)] if is_npy else storage.load_whole(file, _columns)
            )
            if any(array.shape[:1] != (rows,) for array in arrays) or arrays[0].ndim != 2:
                raise BadSample(f"it does not hold {rows} rows, as {INDEX} says")
    return _Batch(arrays[0], arrays[1] if len(arrays) > 1 else None)


def _columns(data: memoryview) -> list[np.ndarray]:
    from pyarrow import parquet

    try:
        table = parquet.read_table(pa.BufferReader(data), page_checksum_verification=True)
    except (pa.ArrowException, OSError) as error:
        raise BadSample(f"it cannot be read as Parquet: {error}") from None
    names = ["feature", "label"] if "label" in table.column_names else ["feature"]
    return [np.asarray(blocks.values_of(blocks.whole(table[name]))) for name in names]
