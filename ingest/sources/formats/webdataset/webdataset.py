"""WebDataset: tar files whose members form a sample if their names agree but for the ending."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actors import blocks
from actors.blocks.failures import BadSample
from ingest.errors import SourceError
from ingest.sources.catalog import Catalog
from ingest.sources.discovery.shard_lists import sibling_splits, split_of
from ingest.sources.discovery.sharded import Sharded
from ingest.sources.discovery.walk import (
    IMAGE_EXTENSIONS,
    Paths,
    is_unreadable,
    is_video_name,
    why_left_out,
)
from ingest.sources.formats.webdataset import img2dataset, tar_members
from ingest.sources.labels import captions, columns
from ingest.sources.labels.cells import are_numbers, typed
from ingest.sources.labels.classes import Labels, make_labels
from ingest.sources.readers import compression, npy
from ingest.sources.readers.records import ABSENT, Index, Parts, RecordCatalog
from ingest.sources.request import SHARD, Request
from ingest.sources.split_names import split_meant, summarise
from ingest.sources.wrappers.captioned import caption_in, without_gaps
from ingest.storage import File, Storage, reading
from ingest.storage.documents import parse_json

_TYPES = {
    **dict.fromkeys(("txt", "text", "transcript", "caption"), pa.large_string()),
    **dict.fromkeys(("cls", "cls2", "class", "count", "index", "inx", "id"), pa.int64()),
    "json": blocks.JSON,
    "npy": blocks.ARRAYS,
}
_MOST_JSON_BYTES = 1 << 20
_PICKLES = ("pyd", "pickle", "pkl", "pth", "pt")


def open_tars(request: Request, files: list[File]) -> Catalog:
    storage = request.storage
    where = request.storage.uri(files[0].path)
    wanted = columns.LABEL_NAMES if request.label is None else request.label
    # Whoever names a field such as "0.jpg" says that a key ends at the first dot.
    at_first_dot = any("." in name for name in (request.image or "", *request.columns))
    scan = partial(tar_members.scan, tuple(name.lower() for name in wanted), at_first_dot)

    def index_of(files: list[File]) -> pa.Table:
        return request.index_cache.index(storage, files, scan, "tar", wanted, at_first_dot)

    table = index_of(files)
    members, texts = _prefixed(table, "member:"), _prefixed(table, "text:")
    pictures = [name for name in members if _is_picture(name)]
    videos = [name for name in members if is_video_name(f".{name}")]
    if holds_videos := columns.are_videos(request, where, pictures, videos):
        pictures = videos
    # A shard may mix .jpg and .png, so all plain image endings count as the one image.
    plain = [name for name in pictures if "." not in name]
    chosen = columns.choose(request, where, {**members, **texts}, pictures, (sorted(plain), ()))
    if chosen.image is None:
        raise SourceError(columns.no_image(where, members))
    alike = set(plain) - {*chosen.labels, *chosen.columns.values()}
    is_open = request.image is None and chosen.image in plain
    names = [chosen.image, *sorted(alike)] if is_open else [chosen.image]
    parts = {"image": pc.coalesce(*(members[name] for name in names))}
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
    shards = table[SHARD].to_numpy()[rows]
    keys = blocks.whole(table["key"]).take(rows)

    def name_row(row: int) -> str:
        return f"{storage.uri(files[shards[row]].path)}#{os.fsdecode(keys[row].as_py())}"

    labels = Labels(None, request.classes)
    if chosen.labels and not has_map:
        if unread := [name for name in chosen.labels if name not in texts]:
            raise SourceError(f"{where}: {unread[0]!r} is no text, so it cannot be the label")
        values = {
            name: typed(name, texts[name].take(rows), request, name_row) for name in chosen.labels
        }
        (name, column), *others = values.items()
        if pa.types.is_integer(column.type) and not (others or request.classes):
            trained = {}
            with suppress(SourceError):  # numbers are names here if they are in training
                first = _training_shard(storage, files[0])
                trained = _prefixed(index_of(first), "text:") if first else {}
            if name in trained and not are_numbers(trained[name].unique().to_pylist()):
                values[name] = column.cast(pa.large_string())
        labels = make_labels(values, request.classes, name_row, tags=request.tags)
    has, parser = None, _Parser(types)
    if caption := columns.caption_among(request, [*filter(_is_text, members)], chosen):
        has = np.asarray(members[caption].is_valid())[rows]
        if captions.are_read(request, where, has, bool(chosen.labels)):
            parts[columns.CAPTION] = members[caption]
            parser = _Parser({**types, columns.CAPTION: pa.large_string()}, True, request.encoding)
        else:
            has = None
    if request.label is None and not (has_map or request.format or members.keys() - {*pictures}):
        _refuse_class_folders(where, files, keys)
    spans = np.stack([_spans(part.take(rows)) for part in parts.values()], axis=1)
    index = Index(np.bincount(shards, minlength=len(files)), spans, keys=keys)
    packings = compression.gzip_packings(table, SHARD, files)
    ignored = {"not a sample": len(table) - len(rows)} if len(table) > len(rows) else {}
    # Of a .jpg and a .png with one key, the second is more often a label map than a copy.
    counts = [
        len(table) - column.null_count
        for column in (parts["image"], *map(members.__getitem__, alike))
    ]
    if is_open and (extra := sum(counts[1:]) - counts[0]) > 0:
        if request.label != () and not request.allow_incomplete:
            raise SourceError(
                f"{where}: {extra:,} samples have several pictures, ending in {summarise(alike)}. "
                "Choose the image with image=, and any label map with label="
            )
        ignored["second pictures of a sample"] = extra
    for ending, member in members.items():
        reason = why_left_out(f"image.{ending}")
        if is_unreadable(reason) and (
            lost := int((np.asarray(member.is_valid()) & ~is_sample).sum())
        ):
            ignored[reason] = lost
    fields = [*members, *_json_keys(storage, files, table, members.get("json"))]
    catalog = RecordCatalog(request, files, index, parser, labels, packings, ignored, fields)
    catalog.holds_videos = holds_videos
    catalog.read_sizes = partial(
        img2dataset.stated_sizes, storage, request.index_cache, files, keys
    )
    return catalog if has is None else without_gaps(request, where, catalog, has)


def _json_keys(
    storage: Storage, files: list[File], table: pa.Table, spans: pa.Array | None
) -> list[str]:
    """Returns the keys of the first sample's JSON member, as `label=` names them."""
    if spans is None or split_of(files[0].path):  # they are needed only to find splits
        return []
    row = pc.index(spans.is_valid(), True).as_py()
    file = files[table[SHARD][row].as_py()]
    offset, length = spans[row].as_py()
    with (
        reading(storage.uri(file.path)),
        suppress(ValueError),
        compression.maybe_gzipped(storage, file) as (stream, _),
    ):
        stream.seek(offset)
        document = parse_json(stream.read(min(length, _MOST_JSON_BYTES)).decode())
        return [f"json.{key}".lower() for key in document] if type(document) is dict else []
    return []


def _refuse_class_folders(where: str, files: list[File], keys: pa.Array) -> None:
    folders = {key.rpartition("/")[0] for key in Paths(keys[:: len(keys) // 1024 + 1])}
    are_classes = len(files) > 1 and all(re.search(r"/n\d{8}\.tar$", file.path) for file in files)
    if are_classes or sum(not name.rpartition("/")[2].isdecimal() for name in folders) > 1:
        raise SourceError(
            f"{where} has no labels: folders in a tar, and the names of tars, are no classes. "
            "Unpack it to use them. For the images alone, pass label=False or format='webdataset'"
        )


def _training_shard(storage: Storage, file: File) -> list[File]:
    """Returns the training shard that is named like this shard of another split."""
    siblings = (
        sibling_splits(storage, file.path) if split_meant(split_of(file.path)) != "train" else []
    )
    return storage.files(path for path in siblings if split_meant(split_of(path)) == "train")[:1]


def _is_picture(member: str) -> bool:
    return "." + member.rpartition(".")[2] in IMAGE_EXTENSIONS


def _is_text(member: str) -> bool:
    return _TYPES.get(member.rpartition(".")[2]) == pa.large_string()


def _prefixed(table: pa.Table, prefix: str) -> dict[str, pa.Array]:
    names = (name for name in table.column_names if name.startswith(prefix))
    return {name.removeprefix(prefix): blocks.whole(table[name]) for name in names}


def _spans(column: pa.Array) -> np.ndarray:
    spans = np.full((len(column), 2), (0, ABSENT), np.int64)
    spans[np.asarray(column.is_valid())] = column.flatten().to_numpy().reshape(-1, 2)
    return spans


@dataclass(frozen=True)
class _Parser:
    types: Mapping[str, pa.DataType]
    has_captions: bool = False
    encoding: str | None = None

    def __call__(self, parts: Parts, offset: int) -> Mapping[str, Any]:
        values = {}
        for (name, kind), part in zip(self.types.items(), parts, strict=True):
            if part is None:
                raise BadSample(f"it has no member for {name!r}")
            try:
                is_caption = self.has_captions and name == columns.CAPTION
                values[name] = caption_in(part, self.encoding) if is_caption else _value(part, kind)
            except (ValueError, OverflowError, BadSample) as error:
                raise BadSample(f"its member for {name!r} is damaged: {error}") from None
        return values


def _value(data: memoryview, kind: pa.DataType) -> Any:
    if kind == pa.large_binary():
        return data
    if kind == blocks.ARRAYS:
        return npy.array_in(data)
    text = str(data, "utf-8")
    if kind == blocks.JSON:
        parse_json(text)
    return int(np.int64(text)) if kind == pa.int64() else text


FORMAT = Sharded("webdataset", "tar|tgz", lambda head: head[257:262] == b"ustar", open_tars).format
