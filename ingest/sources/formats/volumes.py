"""A folder of volumes as nnU-Net prepares them: `<case>_x.npy`, with `_y` or `_meta` beside it."""

import posixpath
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from actors import blocks
from actors.blocks.failures import BadSample, RowFailure
from actors.kinds import CaseName, Volume, VolumeLabels, volume
from actors.kinds.schema import Schema
from actors.kinds.volume_labels import VoxelIndices, foreground_boxes
from actors.operations import Canvas, Draw, Window
from ingest import arguments, extras
from ingest.errors import ConfigError, SourceError
from ingest.medical import config
from ingest.sources.catalog import Catalog, Load, Reader, load_now
from ingest.sources.discovery.location import Location
from ingest.sources.discovery.readings import Evidence, Format, Reading, refuse
from ingest.sources.discovery.shard_lists import visible
from ingest.sources.readers import npy
from ingest.sources.readers.row_by_row import encoded_block
from ingest.sources.request import Request, version_of
from ingest.sources.split_names import match_split, summarise
from ingest.storage import File, Listing, Storage
from ingest.storage.documents import read_json

_TASK_FOLDER = re.compile(r"\d+_[23]d(_tf2)?")
_SUFFIXES = {"image": "_x.npy", "label": "_y.npy", "meta": "_meta.npy"}
_DTYPES: dict[str, np.dtype] = {"image": np.dtype(np.float32), "label": np.dtype(np.uint8)}
_FOLD_SEED = 12345
_SCANNED = pa.schema(
    [
        ("shape", pa.list_(pa.int64())),
        ("dtype", pa.string()),
        ("fortran", pa.bool_()),
        ("offset", pa.int64()),
        ("numbers", pa.list_(pa.int64())),  # a label's boxes, or the meta array
    ]
)


def _recognise(location: Location) -> Iterator[Reading]:
    names = location.files
    if (
        config.UNFINISHED in names
        or (config.NAME in names and bool({"val", "test"} & {*location.folders}) and len(names) < 3)
        or any(name.endswith(_SUFFIXES["image"]) for name in names)
        or any(_TASK_FOLDER.fullmatch(name) for name in location.folders)
    ):
        opener = partial(open_volumes, location.request, location.path)
        reason = "it has prepared volumes"
        yield Reading("nnunet", Evidence.DESCRIPTION, reason, opener, lambda: ("train", "val"))
    elif "dataset.json" in names and "imagesTr" in location.folders:
        refusal = partial(
            refuse, f"{location.where} is a raw task; run `ingest prepare` on it first"
        )
        yield Reading("nnunet", Evidence.DESCRIPTION, "it has a task's dataset.json", refusal)


FORMAT = Format(("nnunet",), _recognise, options=("fold", "nfolds"))


def open_volumes(request: Request, folder: str) -> Catalog:
    listing = request.storage.list(folder)
    storage, split = request.storage, request.split
    request.require_no_columns("volumes")
    tasks = [name for name in listing.folders if _TASK_FOLDER.fullmatch(name)]
    if not _cases(listing, "image") and tasks:
        if len(tasks) > 1:
            raise SourceError(f"{storage.uri(folder)} holds {summarise(tasks)}; open one of them")
        folder = posixpath.join(folder, tasks[0])
        listing = storage.list(folder)
    if split is not None and match_split(split, ["test"]):
        split = None
        if "test" in listing.folders:
            folder = posixpath.join(folder, "test")
            listing = storage.list(folder)
        elif _cases(listing, "label"):
            raise SourceError(f"{storage.uri(folder)} has no test; prepare it with --mode test")
    settings = _config_of(storage, folder, listing)
    cases = _paired_cases(storage.uri(folder), listing)
    kinds = [kind for kind in _SUFFIXES if _cases(listing, kind)]
    chosen = _fold(
        storage.uri(folder), len(cases), split, _folds(**request.options), "label" in kinds
    )
    if request.label == () and "label" in kinds:
        kinds.remove("label")
    parts = {kind: _index(request, folder, cases, kind).take(chosen) for kind in kinds}
    catalog = _Volumes(request, [cases[case] for case in chosen], parts, settings)
    names = None
    if config.UNFINISHED in listing.files:
        names = read_json(storage, posixpath.join(folder, config.UNFINISHED)).get("classes")
    catalog.classes = request.classes or names or [str(n) for n in range(settings.n_class)]
    return catalog


def _cases(listing: Listing, kind: str) -> set[str]:
    suffix = _SUFFIXES[kind]
    return {name.removesuffix(suffix) for name in visible(listing.files) if name.endswith(suffix)}


def _paired_cases(where: str, listing: Listing) -> list[str]:
    images = _cases(listing, "image")
    if not images:
        raise SourceError(f"{where} holds no <case>{_SUFFIXES['image']} files")
    for kind, suffix in _SUFFIXES.items():
        if found := _cases(listing, kind):
            missing = [case + suffix for case in images - found]
            missing += [case + _SUFFIXES["image"] for case in found - images]
            if missing:
                raise SourceError(f"{where} lacks {summarise(missing)}")
    # As the original sorts them, by file name, on which the folds depend.
    return sorted(images, key=lambda case: case + _SUFFIXES["image"])


def _config_of(storage: Storage, folder: str, listing: Listing) -> config.Config:
    if config.NAME not in listing.files:
        if config.UNFINISHED in listing.files:
            raise SourceError(f"{storage.uri(folder)} is unfinished; run `ingest prepare` again")
        if posixpath.basename(folder) in ("val", "test"):
            folder = posixpath.dirname(folder)
    return config.read_config(storage, posixpath.join(folder, config.NAME))


def _fold(
    where: str, cases: int, split: str | None, folds: tuple[int, int] | None, labelled: bool
) -> np.ndarray:
    """Returns the ids of the split's cases, as scikit-learn's shuffled KFold deals them."""
    if split is None and folds is None:
        return np.arange(cases)
    if split is None and labelled:
        raise ConfigError("fold= needs split='train' or split='val'")
    if not (meant := match_split(split or "val", ["train", "val"])):
        raise SourceError(f"{where} has no split {split!r}; it has 'train' and 'val'")
    fold, count = folds or (0, 5)
    if count > cases:
        raise ConfigError(f"{where} has {cases} cases, too few for nfolds={count}")
    held_out = np.array_split(np.random.RandomState(_FOLD_SEED).permutation(cases), count)[fold]
    return np.flatnonzero(np.isin(np.arange(cases), held_out) == (meant == ["val"]))


def _index(request: Request, folder: str, cases: list[str], kind: str) -> pa.Table:
    files = request.storage.files(posixpath.join(folder, c + _SUFFIXES[kind]) for c in cases)
    found = request.index_cache.index(
        request.storage, files, _scan, "volumes", light=kind != "label"
    )
    listed = pa.Table.from_pylist([file._asdict() for file in files])
    return pa.table({n: t[n] for t in (listed, found) for n in t.column_names if n[0] != "_"})


def _scan(storage: Storage, file: File) -> pa.Table:
    header, numbers = npy.read_header(storage, file), []
    if file.path.endswith(_SUFFIXES["meta"]):
        if header.shape != [3, 3]:
            raise BadSample(f"its shape is {header.shape}, not [3, 3]")
        numbers = npy.read_all(storage, file).astype(np.int64).ravel().tolist()
    elif len(header.shape) != 4 or 0 in header.shape:
        raise BadSample(f"its shape is {header.shape}, not [depth, height, width, channels]")
    elif file.path.endswith(_SUFFIXES["label"]):
        labels = npy.read_all(storage, file)
        if header.shape[3] != 1 or (labels.astype(np.uint8) != labels).any():
            raise BadSample("it must hold one channel of class ids from 0 to 255")
        extras.require("medical", "reading volumes", only="scipy")
        numbers = foreground_boxes(labels)
    return pa.Table.from_pylist([{**header._asdict(), "numbers": numbers}], _SCANNED)


class _Volumes(Catalog):
    def __init__(
        self,
        request: Request,
        cases: list[str],
        parts: Mapping[str, pa.Table],
        settings: config.Config,
    ) -> None:
        self._storage, self.setup = request.storage, request.setup
        self.waits = not request.storage.is_local
        self._cases = cases
        self._parts = {kind: blocks.whole(t.to_struct_array()) for kind, t in parts.items()}
        lead = Volume(tuple(settings.patch_size), settings.in_channels)
        self.schema = Schema.usual(self.read([]), image=lead, label=VolumeLabels(), case=CaseName())
        images, labels = (parts.get(kind, parts["image"]).to_pylist() for kind in _DTYPES)
        for image, label in zip(images, labels, strict=True):
            if image["shape"][:3] != label["shape"][:3]:
                raise SourceError(
                    f"{self._storage.uri(image['path'])} has the shape {image['shape']}, "
                    f"but {self._storage.uri(label['path'])} has {label['shape']}"
                )

    def __len__(self) -> int:
        return len(self._cases)

    def name(self, i: int) -> str:
        return self._cases[i]

    def locate(self, ids: np.ndarray, load: Load = load_now) -> pa.Table:
        cases = pa.array([self._cases[i] for i in ids], pa.large_string())
        return pa.table({"case": cases, **{f"__{k}": p.take(ids) for k, p in self._parts.items()}})

    def reader(self) -> Reader:
        return _VolumeReader(self._storage, None)

    def reader_for(self, draw: Draw) -> Reader:
        return _VolumeReader(self._storage, draw)

    def identify(self) -> Iterable[bytes | memoryview]:
        yield ascii([self._cases, self._parts["image"].field("shape").to_pylist()]).encode()

    def version(self) -> str:
        entries = (entry for part in self._parts.values() for entry in part.to_pylist())
        return version_of(self._storage, map(_file, entries))


def _file(entry: Mapping[str, Any]) -> File:
    return File(*(entry[name] for name in File._fields))


@dataclass(frozen=True)
class _VolumeReader:
    storage: Storage
    draw: Draw | None

    def __call__(self, ticket: pa.Table) -> pa.Table:
        started, rows = time.perf_counter(), ticket.to_pylist()
        kinds = [kind for kind in _DTYPES if f"__{kind}" in ticket.column_names]
        writers = {kind: blocks.ArrayWriter(len(rows)) for kind in kinds}
        notes, failures = [], []
        for row in rows:
            sides = row["__image"]["shape"][:3]
            boxes = row.get("__label", {}).get("numbers", [])
            window = None
            arrays = {}
            failure = None
            try:
                window = self._first_window(row, sides, boxes)
                part = window or Window((0, 0, 0), tuple(sides))
                arrays = {k: self._read(row[f"__{k}"], part, writers[k], _DTYPES[k]) for k in kinds}
            except RowFailure as error:
                failure = blocks.describe(error)
            for kind, writer in writers.items():
                writer.append(arrays.get(kind))
            notes.append({"sides": sides, "start": window and window.start, "boxes": boxes})
            failures.append(failure)
        columns = {kind: writer.finish() for kind, writer in writers.items()}
        columns |= {blocks.NOTES + kind: pa.array(notes, volume.NOTES) for kind in kinds}
        if "__meta" in ticket.column_names:
            metas = [np.reshape(row["__meta"]["numbers"], (3, 3)) for row in rows]
            columns["meta"] = blocks.column_of(metas, blocks.ARRAYS)
        return encoded_block(ticket, columns, failures, started)

    def _first_window(
        self, row: Mapping[str, Any], sides: list[int], boxes: list[int]
    ) -> Window | None:
        """Returns the window that the sample's first operation takes, which is all to be read."""
        if self.draw is None:
            return None
        canvas = Canvas(*sides)
        canvas.followers["label"] = VoxelIndices(np.empty(0), canvas.sides, boxes)
        first = next(self.draw(row[blocks.KEY], canvas), None)
        return first if isinstance(first, Window) else None

    def _read(
        self, entry: Mapping[str, Any], window: Window, writer: blocks.ArrayWriter, dtype: np.dtype
    ) -> np.ndarray:
        header = npy.NpyHeader(*(entry[name] for name in npy.NpyHeader._fields))
        inside, target = window.overlap(tuple(header.shape))
        out = writer.room((*window.sides, header.shape[3]), dtype)
        if out[target].shape != out.shape:
            out[...] = 0
        part = (*inside, slice(0, header.shape[3]))
        npy.read_part(self.storage, _file(entry), header, part, out[target])
        return out


def _folds(fold: int | None = None, nfolds: int | None = None) -> tuple[int, int] | None:
    if fold is None and nfolds is None:
        return None
    count = arguments.integer("nfolds", 5 if nfolds is None else nfolds, least=2)
    if (fold := arguments.integer("fold", 0 if fold is None else fold, least=0)) >= count:
        raise ConfigError(f"fold must lie between 0 and {count - 1}, not {fold}")
    return fold, count
