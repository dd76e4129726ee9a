"""WebDataset: tar files whose members form a sample if their names agree up to the first dot."""

import io
import json
import os
import posixpath
import re
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actors import blocks
from actors.failures import BadSample
from ingest.errors import SourceError
from ingest.sources import columns, compression
from ingest.sources.catalog import Catalog
from ingest.sources.labels import Labels, make_labels, typed
from ingest.sources.records import ABSENT, Index, Parts, RecordCatalog
from ingest.sources.request import SHARD, Request
from ingest.sources.sharded import Sharded
from ingest.sources.walking import IMAGE_EXTENSIONS
from ingest.storage import File, Storage

_TYPES = {
    **dict.fromkeys(("txt", "text", "transcript", "caption"), pa.large_string()),
    **dict.fromkeys(("cls", "cls2", "class", "count", "index", "inx", "id"), pa.int64()),
    "json": blocks.JSON,
    "npy": blocks.ARRAYS,
}
_PICKLES = ("pyd", "pickle", "pkl", "pth", "pt")
_HIDDEN = re.compile(r"(^|/)(\.[^/]*$|__MACOSX/|__[^/]*__($|/))")
_MOST_KINDS = 64
_MOST_LABEL_BYTES = 1 << 20
_SPAN = pa.list_(pa.int64())


def open_tars(request: Request, files: list[File]) -> Catalog:
    storage, where = request.storage, request.storage.uri(files[0].path)
    wanted = columns.LABEL_NAMES if request.label is None else request.label
    scan = partial(_scan, tuple(name.lower() for name in wanted))
    table = request.workshop.index(storage, files, scan, "tar", wanted)
    members, texts = _prefixed(table, "member:"), _prefixed(table, "text:")
    pictures = [name for name in members if _is_picture(name)]
    # A shard may mix .jpg and .png, so all plain image endings count as the one image.
    plain = [name for name in pictures if "." not in name]
    chosen = columns.choose(request, where, {**members, **texts}, pictures, (sorted(plain), ()))
    if chosen.image is None:
        raise SourceError(columns.no_image(where, members))
    alike = set(plain) - {*chosen.labels, *chosen.columns.values()}
    is_open = request.image is None and chosen.image in plain
    parts = {"image": pc.coalesce(*(members[n] for n in [chosen.image, *sorted(alike) * is_open]))}
    types = {"image": pa.large_binary()}
    has_map = len(chosen.labels) == 1 and _is_picture(chosen.labels[0])
    if has_map:
        parts["label"], types["label"] = members[chosen.labels[0]], pa.large_binary()
    for key, name in chosen.columns.items():
        ending = name.rpartition(".")[2]
        if ending in _PICKLES:
            raise SourceError(f"{where}: {name!r} holds pickles, which would run code")
        parts[key], types[key] = members[name], _TYPES.get(ending, pa.large_binary())
    # What has neither image nor label, such as a README, is no sample.
    is_sample = np.asarray(parts["image"].is_valid())
    for name in chosen.labels:
        is_sample = is_sample | np.asarray({**members, **texts}[name].is_valid())
    rows = np.flatnonzero(is_sample)
    shards, keys = table[SHARD].to_numpy()[rows], blocks.whole(table["key"]).take(rows)

    def name_row(row: int) -> str:
        return f"{storage.uri(files[shards[row]].path)}#{os.fsdecode(keys[row].as_py())}"

    labels = Labels(None, request.classes)
    if chosen.labels and not has_map:
        if unread := [name for name in chosen.labels if name not in texts]:
            raise SourceError(f"{where}: {unread[0]!r} is no text, so it cannot be the label")
        values = {
            name: typed(name, texts[name].take(rows).to_pylist(), request.classes, name_row)
            for name in chosen.labels
        }
        labels = make_labels(values, request.classes, name_row)
    spans = np.stack([_spans(part.take(rows)) for part in parts.values()], axis=1)
    index = Index(np.bincount(shards, minlength=len(files)), spans, keys=keys)
    packings = compression.gzip_packings(table, SHARD, files)
    ignored = {"not a sample": len(table) - len(rows)} if len(table) > len(rows) else {}
    return RecordCatalog(request, files, index, _Parser(types), labels, packings, ignored)


def _is_picture(member: str) -> bool:
    return "." + member.rpartition(".")[2] in IMAGE_EXTENSIONS


def _prefixed(table: pa.Table, prefix: str) -> dict[str, pa.Array]:
    names = (name for name in table.column_names if name.startswith(prefix))
    return {name.removeprefix(prefix): blocks.whole(table[name]) for name in names}


def _spans(column: pa.Array) -> np.ndarray:
    spans = np.full((len(column), 2), (0, ABSENT), np.int64)
    spans[np.asarray(column.is_valid())] = column.flatten().to_numpy().reshape(-1, 2)
    return spans


class _StrictInfo(tarfile.TarInfo):
    """tarfile takes a damaged or missing header for the archive's end."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(error) from None


def _scan(labels: tuple[str, ...], storage: Storage, file: File) -> pa.Table:
    """A row for each key, with the place of each kind of member, and the text of the labels."""
    with compression.maybe_gzipped(storage, file) as (stream, gzipped):
        samples = _read_headers(stream, labels, gzipped)
        kinds = dict.fromkeys(kind for sample in samples.values() for kind in sample)
        if len(kinds) > _MOST_KINDS:
            raise BadSample(
                f"its members have over {_MOST_KINDS} endings; a key ends at a name's first dot"
            )
        found = {"key": pa.array(map(os.fsencode, samples), pa.large_binary())}
        for kind in kinds:
            values = [sample.get(kind) for sample in samples.values()]
            found[kind] = pa.array(values, pa.string() if kind.startswith("text:") else _SPAN)
        return compression.with_unpacked_size(pa.table(found), stream, gzipped)


def _read_headers(
    stream: IO[bytes], labels: tuple[str, ...], gzipped: bool
) -> dict[str, dict[str, Any]]:
    samples: dict[str, dict[str, Any]] = {}
    at = 0
    try:
        with tarfile.open(fileobj=stream, mode="r:", tarinfo=_StrictInfo) as archive:
            for member in archive:
                at = member.offset
                compression.check_unpacked(at + member.size if gzipped else 0)
                folder, name = posixpath.split(member.name)
                if member.isdir() or "." not in name or _HIDDEN.search(member.name):
                    continue
                if not member.isreg() or member.issparse():
                    raise BadSample(f"{member.name} at byte {at:,} is a link or a sparse file")
                stem, ending = name.split(".", 1)
                ending = ending.lower().encode(errors="replace").decode()
                sample = samples.setdefault(posixpath.join(folder, stem), {})
                if f"member:{ending}" in sample:
                    raise BadSample(f"it holds {member.name} twice, again at byte {at:,}")
                sample[f"member:{ending}"] = member.offset_data, member.size
                if not _is_picture(ending) and member.size <= _MOST_LABEL_BYTES:
                    sample |= _label_texts(stream, member, ending, labels)
        # A header that was wiped, or two archives joined, would end it early without a word.
        at = stream.tell()
        while rest := stream.read(_MOST_LABEL_BYTES):
            compression.check_unpacked(stream.tell() if gzipped else 0)
            if rest.strip(b"\0"):
                raise ValueError("data follows its end marker")
    except (tarfile.TarError, ValueError) as error:
        raise BadSample(f"it is damaged or cut short after byte {at:,}: {error}") from None
    return samples


def _label_texts(
    stream: IO[bytes], member: tarfile.TarInfo, ending: str, labels: tuple[str, ...]
) -> dict[str, str]:
    """A label is a whole member, or with a name like "json.class", a key in one."""
    keys = [name for name in labels if ending == "json" and name.startswith("json.")]
    if ending not in labels and not keys:
        return {}
    text = stream.read(member.size).decode().strip()
    if not keys:
        return {f"text:{ending}": text}
    document = json.loads(text)
    values = {f"json.{k}".lower(): v for k, v in document.items()} if type(document) is dict else {}
    return {f"text:{key}": str(values[key]) for key in keys if values.get(key) is not None}


@dataclass(frozen=True)
class _Parser:
    types: Mapping[str, pa.DataType]

    def __call__(self, parts: Parts, offset: int) -> Mapping[str, Any]:
        values = {}
        for (name, kind), part in zip(self.types.items(), parts, strict=True):
            if part is None:
                raise BadSample(f"it has no member for {name!r}")
            try:
                values[name] = _value(part, kind)
            except (ValueError, OverflowError, EOFError, RecursionError) as error:
                raise BadSample(f"its member for {name!r} is damaged: {error}") from None
        return values


def _value(data: memoryview, kind: pa.DataType) -> Any:
    if kind == pa.large_binary():
        return data
    if kind == blocks.ARRAYS:
        return np.load(io.BytesIO(data), allow_pickle=False)
    text = str(data, "utf-8")
    if kind == blocks.JSON:
        json.loads(text)
    return int(np.int64(text)) if kind == pa.int64() else text


FORMAT = Sharded("webdataset", "tar|tgz", lambda head: head[257:262] == b"ustar", open_tars).format
