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
    return _Tars(request, files).catalog()


def _index(request: Request, files: list[File]) -> pa.Table:
    """Returns a row for each key, with where its members lie and the text of possible labels."""
    wanted = columns.LABEL_NAMES if request.label is None else request.label
    # Whoever names a field such as "0.jpg" says that a key ends at the first dot.
    at_first_dot = any("." in name for name in (request.image or "", *request.columns))
    scan = partial(tar_members.scan, tuple(name.lower() for name in wanted), at_first_dot)
    return request.index_cache.index(request.storage, files, scan, "tar", wanted, at_first_dot)


class _Tars:
    """The members of some tar files, and which of them are a sample's image, label and columns."""

    def __init__(self, request: Request, files: list[File]) -> None:
        self._request, self._files = request, files
        self._where = request.storage.uri(files[0].path)
        self._table = _index(request, files)
        self._members = _prefixed(self._table, "member:")
        self._texts = _prefixed(self._table, "text:")
        self._choose_members()
        # What has neither image nor label, such as a README, is no sample.
        self._is_sample = np.asarray(self._image.is_valid())
        for name in self._chosen.labels:
            label = {**self._members, **self._texts}[name]
            self._is_sample = self._is_sample | np.asarray(label.is_valid())
        self._rows = np.flatnonzero(self._is_sample)
        self._shards = self._table[SHARD].to_numpy()[self._rows]
        self._keys = blocks.whole(self._table["key"]).take(self._rows)

    def _choose_members(self) -> None:
        request, where, members = self._request, self._where, self._members
        images = [name for name in members if _is_picture(name)]
        videos = [name for name in members if is_video_name(f".{name}")]
        self._holds_videos = columns.are_videos(request, where, images, videos)
        self._pictures = videos if self._holds_videos else images
        # A shard may mix .jpg and .png, so all plain image endings count as the one image.
        plain = [name for name in self._pictures if "." not in name]
        fields, usual = {**members, **self._texts}, (sorted(plain), ())
        self._chosen = chosen = columns.choose(request, where, fields, self._pictures, usual)
        if chosen.image is None:
            raise SourceError(columns.no_image(where, members))
        self._endings: set[str] = set()
        """The endings that all count as the image, unless the user has chosen one."""
        if request.image is None and chosen.image in plain:
            self._endings = set(plain) - {*chosen.labels, *chosen.columns.values()}
        names = chosen.image, *sorted(self._endings)
        self._image = pc.coalesce(*(members[name] for name in names))
        self._has_map = len(chosen.labels) == 1 and _is_picture(chosen.labels[0])

    def catalog(self) -> Catalog:
        request, files, table = self._request, self._files, self._table
        parts, types = self._parts()
        labels = self._labels()
        parser, has_caption = _Parser(types), None
        if (caption := self._caption()) is not None:
            parts[columns.CAPTION] = caption
            parser = _Parser({**types, columns.CAPTION: pa.large_string()}, True, request.encoding)
            has_caption = np.asarray(caption.is_valid())[self._rows]
        has_only_pictures = not self._has_map and self._members.keys() <= {*self._pictures}
        if has_only_pictures and request.label is None and not request.format:
            _refuse_class_folders(self._where, files, self._keys)
        spans = np.stack([_spans(part.take(self._rows)) for part in parts.values()], axis=1)
        index = Index(np.bincount(self._shards, minlength=len(files)), spans, keys=self._keys)
        packings = compression.gzip_packings(table, SHARD, files)
        ignored = self._ignored()
        in_json = _json_keys(request.storage, files, table, self._members.get("json"))
        fields = [*self._members, *in_json]
        catalog = RecordCatalog(request, files, index, parser, labels, packings, ignored, fields)
        catalog.holds_videos = self._holds_videos
        catalog.read_sizes = partial(
            img2dataset.stated_sizes, request.storage, request.index_cache, files, self._keys
        )
        if has_caption is None:
            return catalog
        return without_gaps(request, self._where, catalog, has_caption)

    def _parts(self) -> tuple[dict[str, pa.Array], dict[str, pa.DataType]]:
        """Returns where each field that workers read lies, and its type."""
        parts, types = {"image": self._image}, {"image": pa.large_binary()}
        if self._has_map:
            parts["label"] = self._members[self._chosen.labels[0]]
            types["label"] = pa.large_binary()
        for key, name in self._chosen.columns.items():
            ending = name.rpartition(".")[2]
            if ending in _PICKLES:
                raise SourceError(f"{self._where}: {name!r} holds pickles, which would run code")
            parts[key] = self._members[name]
            types[key] = _TYPES.get(ending, pa.large_binary())
        return parts, types

    def _name_row(self, row: int) -> str:
        shard = self._request.storage.uri(self._files[self._shards[row]].path)
        return f"{shard}#{os.fsdecode(self._keys[row].as_py())}"

    def _labels(self) -> Labels:
        request, names = self._request, self._chosen.labels
        if not names or self._has_map:
            return Labels(None, request.classes)
        if unread := [name for name in names if name not in self._texts]:
            raise SourceError(f"{self._where}: {unread[0]!r} is no text, so it cannot be the label")
        values = {
            name: typed(name, self._texts[name].take(self._rows), request, self._name_row)
            for name in names
        }
        (name, column), *others = values.items()
        are_ids = pa.types.is_integer(column.type) and not (others or request.classes)
        if are_ids and self._training_has_names(name):
            values[name] = column.cast(pa.large_string())
        return make_labels(values, request.classes, self._name_row, tags=request.tags)

    def _training_has_names(self, label: str) -> bool:
        """Whether this label holds words in the training split, so that numbers are names too."""
        trained = {}
        with suppress(SourceError):
            if first := _training_shard(self._request.storage, self._files[0]):
                trained = _prefixed(_index(self._request, first), "text:")
        return label in trained and not are_numbers(trained[label].unique().to_pylist())

    def _caption(self) -> pa.Array | None:
        """Returns where the captions lie, if they are read."""
        request, chosen = self._request, self._chosen
        name = columns.caption_among(request, [*filter(_is_text, self._members)], chosen)
        if not name:
            return None
        has = np.asarray(self._members[name].is_valid())[self._rows]
        is_read = captions.are_read(request, self._where, has, bool(chosen.labels))
        return self._members[name] if is_read else None

    def _ignored(self) -> dict[str, int]:
        """Counts what is left out, by reason."""
        ignored = {}
        if others := len(self._table) - len(self._rows):
            ignored["not a sample"] = others
        if extra := self._second_pictures():
            ignored["second pictures of a sample"] = extra
        for ending, member in self._members.items():
            if is_unreadable(reason := why_left_out(f"image.{ending}")):
                lost = np.asarray(member.is_valid()) & ~self._is_sample
                if lost.any():
                    ignored[reason] = int(lost.sum())
        return ignored

    def _second_pictures(self) -> int:
        """Counts or refuses them: a .png beside a .jpg is more often a label map than a copy."""
        rows = len(self._table)
        pictures = sum(rows - self._members[ending].null_count for ending in self._endings)
        extra: int = max(0, pictures - (rows - self._image.null_count))
        if extra and self._request.label != () and not self._request.allow_incomplete:
            raise SourceError(
                f"{self._where}: {extra:,} samples have several pictures, ending in "
                f"{summarise(self._endings)}. Choose the image with image=, and any label map "
                "with label="
            )
        return extra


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
