"""Works out which format a location holds, and opens it."""

import logging
import posixpath
import re
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from actors.failures import Unreadable
from ingest.errors import ConfigError, IngestError, SourceError
from ingest.sources import shard_lists
from ingest.sources.catalog import Catalog
from ingest.sources.formats import (
    arrayrecord,
    features,
    mds,
    packs,
    pairs,
    table_files,
    tfds,
    tfrecord,
    volumes,
)
from ingest.sources.formats.folders import NoImages, open_folder
from ingest.sources.formats.manifests import open_manifest
from ingest.sources.formats.tables import open_tables
from ingest.sources.formats.webdataset import open_tars
from ingest.sources.request import Request
from ingest.sources.shard_lists import MANIFEST_NAME, SHARD_NAME, visible
from ingest.sources.splits import find_split, is_split_name, match_split, summarise
from ingest.storage import GZIP_MAGIC, File, Listing, Storage, reading
from ingest.storage.documents import read_json

_SHARDED: dict[str, Callable[[Request, list[File]], Catalog]] = {
    "webdataset": open_tars,
    "parquet": partial(open_tables, table_files.Parquet()),
    "arrow": partial(open_tables, table_files.Arrow()),
    "tfrecord": tfrecord.open_tfrecords,
    "array_record": arrayrecord.open_arrayrecords,
}
_FOLDERS: dict[str, Callable[[Request, str], Catalog]] = {
    "class_folders": partial(open_folder, labelled=True),
    "images": partial(open_folder, labelled=False),
}
_MANIFESTS = ("manifest", "csv", "jsonl")
_PAIRS = ("pairs", "ade20k")
FORMATS = (*_FOLDERS, *_PAIRS, "mds", "tfds", "nnunet", "pack", "features", *_SHARDED, *_MANIFESTS)

_HEAD_BYTES = 4096
_VERSION = re.compile(r"\d+\.\d+\.\d+")
_log = logging.getLogger("ingest")


def open_paths(request: Request, paths: Sequence[str], format: str | None) -> Catalog:
    storage = request.storage
    if len(paths) == 1:
        (path,) = paths
        try:
            file = storage.stat(path)
        except Unreadable as error:
            if not shard_lists.is_pattern(path):
                raise SourceError(f"cannot list {storage.uri(path)}: {error}") from None
        else:
            if file is None or format in _FOLDERS:
                return _open_folder(request, path, format)
            if posixpath.basename(path) in (mds.INDEX, tfds.INFO):
                return _open_folder(request, posixpath.dirname(path), format)
            return _open_files(request, [path], format)
    expanded = [found for path in paths for found in shard_lists.expand(storage, path)]
    return _open_files(request, expanded, format)


def _open_files(request: Request, paths: list[str], format: str | None) -> Catalog:
    storage = request.storage
    files = storage.files(paths)
    where = storage.uri(paths[0])
    format = format or _sniff(storage, max(files[:8], key=lambda file: bool(file.size)))
    if format in _MANIFESTS:
        if len(files) > 1:
            names = summarise([posixpath.basename(path) for path in paths])
            raise SourceError(f"there are several manifests, {names}; open one of them")
        return open_manifest(request, paths[0])
    if format not in _SHARDED:
        raise SourceError(f"{where} is a file, but the format {format!r} is a folder")
    if request.split is not None:
        raise ConfigError(f"{where} is a shard, which has no splits; leave split= out")
    catalog = _SHARDED[format](request, files)
    if not len(catalog):
        raise SourceError(f"{where} holds no samples")
    return catalog


def _sniff(storage: Storage, file: File) -> str:
    where = storage.uri(file.path)
    with reading(where):
        head = bytes(storage.fetch(file, 0, min(file.size, _HEAD_BYTES)))
    if head.startswith(GZIP_MAGIC):
        with suppress(zlib.error):
            head = zlib.decompressobj(wbits=31).decompress(head, _HEAD_BYTES)
    marks = {
        "parquet": head.startswith(table_files.PARQUET_MAGIC),
        "arrow": head.startswith((table_files.ARROW_FILE_MAGIC, table_files.ARROW_STREAM_MAGIC)),
        "webdataset": head[257:262] == b"ustar",
        "tfrecord": tfrecord.starts_a_record(head),
        "array_record": head.startswith(arrayrecord.MAGIC),
        "manifest": bool(re.search(r"\.(txt|json)$", file.path) or MANIFEST_NAME.search(file.path)),
    }
    if format := next((format for format, found in marks.items() if found), None):
        return format
    raise SourceError(
        f"{where} is neither a folder, a manifest nor a shard of a known format, "
        f"or it is damaged at byte 0: it starts with {head[:12]!r}"
    )


def _open_folder(request: Request, folder: str, format: str | None) -> Catalog:
    if format in _FOLDERS:
        return _FOLDERS[format](request, folder)
    listing = request.storage.list(folder)
    if described := _open_described(request, folder, listing, format):
        return described
    if format in (None, *_PAIRS) and (
        paired := pairs.find_pairs(request, folder, listing, bool(format))
    ):
        return paired
    if format is not None or request.names_columns:
        return _open_listed(request, folder, listing, format) or _no_match(request, folder, format)
    # Images come first: a folder of them often has an archive or a table lying in it too.
    try:
        catalog = open_folder(request, folder)
    except SourceError as error:
        has_split = request.split is None or match_split(request.split, listing.folders)
        may_be_other = isinstance(error, NoImages) or not has_split
        if may_be_other and (other := _open_listed(request, folder, listing, None)):
            return other
        raise
    manifests = [name for name in visible(listing.files) if MANIFEST_NAME.search(name)]
    if manifests and len(catalog.classes or ()) < 2:
        _log.warning(
            "%s was opened as a folder of images. For the labels in %s, open that file",
            request.storage.uri(folder),
            manifests[0],
        )
    return catalog


def _open_described(
    request: Request, folder: str, listing: Listing, format: str | None
) -> Catalog | None:
    """Formats with a file that describes them."""
    storage, split = request.storage, request.split
    folders = visible(listing.folders)
    if format in (None, "tfds") and (found := _tfds_folder(storage, folder, listing)):
        return tfds.open_tfds(request, found)
    if format == "nnunet" or (format is None and volumes.holds_volumes(listing)):
        return volumes.open_volumes(request, folder, listing)
    if format is None and "dataset.json" in listing.files and "imagesTr" in folders:
        raise SourceError(f"{storage.uri(folder)} is a raw task; run `ingest prepare` on it first")
    if format not in (None, "mds", "pack", "features"):
        return None
    if split is not None and match_split(split, folders):
        folder = posixpath.join(folder, find_split(split, folders, storage.uri(folder)))
        listing, split = storage.list(folder), None
    if format == "pack" or (format is None and packs.DESCRIPTION in listing.files):
        return packs.open_pack(request, folder, split)
    if format == "features" or (format is None and features.holds_features(listing)):
        return features.open_features(replace(request, split=split), folder)
    has_shards = any(".mds" in name for name in listing.files)
    if mds.INDEX not in listing.files:
        return None
    if not (format or has_shards):
        with suppress(IngestError, TypeError):  # someone else's file of that name
            has_shards = "shards" in read_json(storage, posixpath.join(folder, mds.INDEX))
    if has_shards and split is not None:
        raise SourceError(f"{storage.uri(folder)} is one split's own folder; leave split= out")
    return mds.open_mds(request, folder) if format or has_shards else None


def _tfds_folder(storage: Storage, folder: str, listing: Listing) -> str | None:
    """The folder itself, or its latest version, perhaps below its only configuration."""
    if tfds.INFO in listing.files and "state.json" not in listing.files:  # that is Hugging Face's
        has_shards = any(re.search(r"\.(tfrecord|array_record)", name) for name in listing.files)
        return folder if has_shards or "features.json" in listing.files else None
    folders = visible(listing.folders)
    if versions := [name for name in folders if _VERSION.fullmatch(name)]:
        below = max(versions, key=lambda name: [*map(int, name.split("."))])
    elif len(folders) == 1 and not visible(listing.files) and not is_split_name(folders[0]):
        below = folders[0]
    else:
        return None
    below = posixpath.join(folder, below)
    return _tfds_folder(storage, below, storage.list(below))


def _open_listed(
    request: Request, folder: str, listing: Listing, format: str | None
) -> Catalog | None:
    """Shards or a manifest: in the folder, in the split's folder, or in `data`."""
    storage, split, where = request.storage, request.split, request.storage.uri(folder)
    names = visible(listing.files)
    shards = [n for n in names if SHARD_NAME.search(n) and not n.startswith("cache-")]
    manifests = [name for name in names if MANIFEST_NAME.search(name)]
    if format in ("mds", "tfds", *_PAIRS):
        return None
    if format in _MANIFESTS:
        shards = []
    elif format in _SHARDED:
        manifests = []
    for candidates in (shards, manifests):
        if chosen := shard_lists.of_split(candidates, split, where):
            paths = [posixpath.join(folder, name) for name in chosen]
            shard_lists.check_complete(storage, paths)
            return _open_files(replace(request, split=None), paths, format)
    folders = visible(listing.folders)
    if split is not None and match_split(split, folders):
        below, request = find_split(split, folders, where), replace(request, split=None)
    elif "data" in folders and not shards:
        below = "data"
    elif len(manifests) == 1 and not shard_lists.splits_named(manifests):
        return open_manifest(request, posixpath.join(folder, manifests[0]))
    elif found := shard_lists.splits_named([*shards, *manifests]):
        raise SourceError(f"{where} has no split {split!r}; it has {summarise(found)}")
    else:
        return None
    below = posixpath.join(folder, below)
    return _open_listed(request, below, storage.list(below), format)


def _no_match(request: Request, folder: str, format: str | None) -> Catalog:
    if format is None:
        return open_folder(request, folder)  # which explains that it has no columns
    split = f" for the split {request.split!r}" if request.split else ""
    raise SourceError(f"{request.storage.uri(folder)} holds no {format} data{split}")


def split_names(request: Request, path: str) -> set[str]:
    """The usual names of splits that a location shows, in any format."""
    storage = request.storage
    with suppress(Unreadable):
        if storage.stat(path) is None:
            listing = storage.list(path)
            if volumes.holds_volumes(listing):
                return {"train", "val"}
            if found := _tfds_folder(storage, path, listing):
                listing = storage.list(found)
            elif images := pairs.images_folder(storage, path, listing):
                listing = storage.list(images)
            elif "data" in listing.folders and not any(map(is_split_name, listing.folders)):
                listing.files.update(storage.list(posixpath.join(path, "data")).files)
            files = [n for n in listing.files if SHARD_NAME.search(n) or MANIFEST_NAME.search(n)]
            folders = {name for name in listing.folders if is_split_name(name)}
            return folders or shard_lists.splits_named(files)
    return set()
