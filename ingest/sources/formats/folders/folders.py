"""`<class>/<file>` folders, and folders of unlabelled images."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from ingest.errors import ConfigError, SourceError
from ingest.sources.discovery import shard_lists
from ingest.sources.discovery.location import Location
from ingest.sources.discovery.readings import Evidence, Format, Reading
from ingest.sources.discovery.walk import (
    EXTENSIONS,
    PATH,
    Walker,
    is_hidden,
    is_unreadable,
    remedy_for,
)
from ingest.sources.formats.folders import ambiguity
from ingest.sources.formats.segmentation.matcher import IMAGE_FOLDERS
from ingest.sources.labels import columns
from ingest.sources.labels.classes import Labels, ids_among, shared_names, sorted_names
from ingest.sources.readers.files import FileCatalog
from ingest.sources.request import Request
from ingest.sources.split_names import (
    find_split,
    is_split_name,
    match_split,
    refuse_splits,
    split_meant,
    summarise,
    twin_splits,
)
from ingest.storage.cache import key_of

# With fewer, threads list them sooner than Ray could start.
_MANY_FOLDERS = 4096
_NO_CLASS = (*IMAGE_FOLDERS, "unknown", "unlabeled", "unlabelled", "test", "test_images")


def _recognise(location: Location) -> Iterator[Reading]:
    request = location.request
    if location.given or location.of_split or (location.is_wrapped and not location.split_folders):
        return
    evidence = Evidence.IMAGES if location.has_many_images else Evidence.FEW_IMAGES
    # Where a folder only wraps the splits, the reading from within it is the better one.
    wraps_splits = (
        len(location.folders) == 1 and location.wrapped and location.wrapped.split_folders
    )
    if request.split or request.names_columns or not location.first_with_images:
        evidence = Evidence.NONE
    elif wraps_splits and not (location.images or request.format or request.label == ()):
        return
    media = request.media or "images"
    format = "class_folders"
    reason = f"its {media} lie in folders: {summarise(location.folders, 3)}"
    labelled = None
    if request.format or request.label == ():
        format = request.format or "images"
        reason = "the arguments say so"
        labelled = format == "class_folders" if request.format else None
    elif location.images:
        format, reason = "images", f"its {media} lie in no folders"
    elif request.classes is None and (why := _why_no_classes(location)):
        format, reason, labelled = "images", why, False
    opener = partial(_open, location, labelled)
    yield Reading(format, evidence, reason, opener, location.split_folders.copy)


FORMAT = Format(("class_folders", "images"), _recognise)


def _why_no_classes(location: Location) -> str | None:
    if location.folders and {f"{name}_stats.json" for name in location.folders} <= {
        *location.files
    }:
        return "its folders are img2dataset's shards"
    is_root = location.split_folders and not location.is_split
    if (
        (_names_no_class(location.folders) or _holds_unlabelled_tests(location))
        and not is_root
        and location.below(location.folders[0]).images
    ):
        return f"its only folder, {location.folders[0]!r}, is no class"
    return None


def _names_no_class(folders: Sequence[str]) -> bool:
    return len(folders) == 1 and columns.match(_NO_CLASS, folders) is not None


def _holds_unlabelled_tests(location: Location) -> bool:
    """Whether it is like test/all, which people make because torchvision needs a class folder."""
    splits = ("val", "test") if location.folders == ["all"] else ("test",)
    if split_meant(location.name) not in splits or len(location.folders) != 1:
        return False
    above = location.above.above if location.above.name == location.name else location.above
    trained = (above.below(name).undoubled.folders for name in match_split("train", above.folders))
    return any(len(own) > 1 and not columns.match(location.folders, own) for own in trained)


def open_classes(location: Location) -> FileCatalog:
    """Opens all class folders of a location, whatever split was asked for."""
    return _open(Location(replace(location.request, split=None), location.path), True)


def _open(location: Location, labelled: bool | None) -> FileCatalog:
    """Opens a folder.

    With `labelled=None`, where the images lie decides whether folders are classes.
    """
    request, storage, root = location.request, location.storage, location.path
    classes, is_split = request.classes, location.is_split
    request.require_no_columns("image folders")
    media, where = request.media or "images", storage.uri(root)
    walker = Walker(storage, media)
    folders, loose = walker.counted(root, location.entries).folders, location.images
    if request.split is not None:
        find_split(request.split, folders, where)  # which says what there is instead
    is_guess = labelled is None and classes is None
    if is_guess and not is_split and folders and (splits := location.split_folders):
        refuse_splits(splits, where, ". If they really are classes, pass format='class_folders'")
    below, counts, ignored = _list_folders(location)
    ignored.update(walker.ignored)
    filled = [name for name in folders if counts[name]]
    if request.label == ():
        labelled = False
    if labelled is None:
        if loose and filled:
            raise SourceError(
                f"{where} has {media} both in folders ({summarise(filled)}) and beside them "
                f"({summarise(loose, 3)}). Pass format='class_folders' to leave out those "
                "beside them, or format='images' to take all without labels"
            )
        labelled = bool(filled)
    if not filled and (labelled or not loose):
        raise _no_images(where, media, ignored, labelled)
    if not labelled:
        if request.label != () and not request.format:
            ambiguity.refuse_flat_validation(location)
        images = pa.concat_tables([location.entries.images, below]).sort_by(PATH)
        return FileCatalog(request, root, images, Labels(None, classes), ignored=ignored)

    if loose:
        ignored["outside the class folders"] += len(loose)
    if classes is None:
        classes = shared_classes(request, root, folders, is_split)
    if is_guess:
        ambiguity.check_classes(location, filled, len(classes) > len(folders))
    labels = _class_ids(where, filled, classes).repeat([counts[name] for name in filled])
    return FileCatalog(request, root, below, Labels(labels, classes), ignored=ignored)


def _no_images(where: str, media: str, ignored: Counter[str], labelled: bool) -> SourceError:
    unreadable = "".join(
        f", among them {kind}. {remedy_for(kind)}" for kind in filter(is_unreadable, ignored)
    )
    return SourceError(
        f"{where} holds no {media}{' in class folders' if labelled else ''} "
        f"({ignored.total()} other entries were ignored{unreadable}). "
        f"{media.capitalize()} end in {' '.join(sorted(EXTENSIONS[media]))}"
    )


def _class_ids(where: str, folders: list[str], classes: list[str]) -> np.ndarray:
    ids = ids_among(folders, classes).astype(np.int32)
    if unknown := [name for name, label in zip(folders, ids, strict=True) if label < 0]:
        raise ConfigError(
            f"{where} has class folders that classes= does not name: {summarise(unknown)}. "
            "Name them all, and use .select() to keep only some samples"
        )
    return ids


def _list_folders(location: Location) -> tuple[pa.Table, dict[str, int], Counter[str]]:
    """Returns the folders' images in order, how many each folder has, and what was ignored."""
    request, storage, root = location.request, location.storage, location.path
    folders, media = location.folders, request.media or "images"

    def list_one(folder: str) -> pa.Table:
        walker = Walker(storage, media)
        images = walker.images_below(root, folder)
        return images.replace_schema_metadata({"ignored": json.dumps(walker.ignored)})

    def list_all() -> pa.Table:
        large = not storage.is_local and len(folders) > _MANY_FOLDERS
        tables = request.index_cache.parallel_map(list_one, folders, title="listing", large=large)
        ignored: Counter[str] = Counter()
        for table in tables:
            ignored.update(json.loads(table.schema.metadata[b"ignored"]))
        summary = json.dumps([[len(table) for table in tables], ignored])
        whole = pa.concat_tables([location.entries.images[:0], *tables]).combine_chunks()
        del tables
        pa.default_memory_pool().release_unused()
        return whole.replace_schema_metadata({"summary": summary})

    key = key_of("listing", storage.origin, root, folders, media)
    table = request.index_cache.shared(key, list_all)
    counts, ignored = json.loads(table.schema.metadata[b"summary"])
    return table, dict(zip(folders, counts, strict=True)), Counter(ignored)


def shared_classes(request: Request, root: str, own: list[str], is_split: bool) -> list[str]:
    """Returns the class folders of this split and its siblings."""
    storage, (parent, name) = request.storage, os.path.split(root)
    if not is_split and not split_meant(name):
        above = Location(request, root).above.folders if shard_lists.splits_named([name]) else ()
        if name not in twin_splits(above):
            return sorted_names(own, as_written=True)
    if os.path.basename(parent) == name:
        parent = os.path.dirname(parent)
    try:
        listing = storage.list(parent)
    except SourceError as error:
        raise SourceError(
            f"{error}, so the classes of the other splits are unknown. Pass classes= instead"
        ) from None
    entries = (*listing.folders, *listing.files)
    usual = [*filter(is_split_name, entries)] or [*filter(split_meant, listing.folders)]
    usual = usual or [*twin_splits(listing.folders)]
    by_split = {}
    for sibling in usual or listing.folders:
        if sibling in listing.folders and not is_hidden(sibling):
            other = Location(request, os.path.join(parent, sibling)).undoubled
            if not set(own).isdisjoint(other.folders) or (
                usual and not (_names_no_class(other.folders) or _holds_unlabelled_tests(other))
            ):
                by_split[sibling] = other.folders
    shared = shared_names(storage.uri(parent), by_split, as_written=True)
    # A split of another name comes last, since the usual ones do not look at it.
    return shared + [n for n, i in zip(own, ids_among(own, shared), strict=True) if i < 0]
