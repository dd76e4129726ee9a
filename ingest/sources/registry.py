"""The formats, and the choice among their readings of a location."""

import logging
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from actors.blocks.failures import Unreadable
from ingest.errors import ConfigError, IngestError, SourceError
from ingest.sources.catalog import Catalog
from ingest.sources.discovery import media, shard_lists
from ingest.sources.discovery.location import Location
from ingest.sources.discovery.readings import Evidence, Format, Reading
from ingest.sources.formats import (
    caption_files,
    coco_captions,
    detection,
    features,
    packs,
    ucf101,
    volumes,
)
from ingest.sources.formats.folders import folders, imagenet, split_lists, unread
from ingest.sources.formats.manifest import manifests
from ingest.sources.formats.mds import mds
from ingest.sources.formats.segmentation import cityscapes, pairs, voc
from ingest.sources.formats.tables import tables
from ingest.sources.formats.tfds import arrayrecord, tfds, tfrecord
from ingest.sources.formats.webdataset import timm_shards, webdataset
from ingest.sources.labels.classes import shared_names
from ingest.sources.request import Request
from ingest.sources.split_names import match_split, split_meant
from ingest.storage.documents import recording

_log = logging.getLogger("ingest")

FORMATS: list[Format] = [
    folders.FORMAT,
    split_lists.FORMAT,
    pairs.FORMAT,
    imagenet.FORMAT,
    ucf101.FORMAT,
    cityscapes.FORMAT,
    voc.FORMAT,
    *detection.FORMATS,
    coco_captions.FORMAT,
    mds.FORMAT,
    tfds.FORMAT,
    volumes.FORMAT,
    packs.FORMAT,
    features.FORMAT,
    webdataset.FORMAT,
    timm_shards.FORMAT,
    tables.PARQUET,
    tables.ARROW,
    tfrecord.FORMAT,
    arrayrecord.FORMAT,
    manifests.FORMAT,
]
_BUILT_IN = {name for format in FORMATS for name in format.names}


def register_format(format: Format) -> None:
    """Lets `ingest.open` recognise a format in this process. Workers need no registration.

    Args:
        format: It replaces one that was registered under the same names, as when a module is
            reloaded.

    Raises:
        ConfigError: One of ingest's own formats has one of its names.
    """
    if taken := _BUILT_IN & {*format.names}:
        raise ConfigError(f"there is a format {min(taken)!r} already; choose another name")
    FORMATS[:] = [*(other for other in FORMATS if other.names != format.names), format]


def owners_of(option: str) -> list[str]:
    """Returns the formats that take this option."""
    return [name for format in FORMATS if option in format.options for name in format.names]


def require_own_options(request: Request, reading: Reading) -> None:
    for option in request.options:
        if reading.format not in (owners := owners_of(option)):
            raise ConfigError(
                f"{option}= is an option of the format {' or '.join(map(repr, sorted(owners)))}, "
                f"but the data is read as {reading.format!r}, because {reading.reason}"
            )


def format_names() -> list[str]:
    """Returns what `format=` takes."""
    return [*dict.fromkeys(name for format in FORMATS for name in format.names)]


def best_reading(request: Request, paths: Sequence[str]) -> Reading:
    location = _location_at(request, paths)
    readings = _ranked(location)
    if not readings:
        raise SourceError(_unknown(location))
    best, *others = readings
    rivals = [r for r in others if r.evidence == best.evidence and r.format != best.format]
    if best.evidence == Evidence.IMAGES:  # numbered shards beside them would be left out
        rivals += [r for r in others if r.evidence == Evidence.SERIES]
    if rivals and best.evidence >= Evidence.SERIES:
        raise SourceError(
            f"{location.where} can be read in two ways. Pass "
            + ", or ".join(f"format={r.format!r} because {r.reason}" for r in (best, rivals[0]))
        )
    if best.format == "images":
        with recording():
            for within in _searched(location):
                manifests.refuse_unread_labels(within)
    if best.format in folders.FORMAT.names:
        return best._replace(open=partial(_open_folders, request, [*_searched(location)], best))
    if not location.given and any(best.format in one.names[:1] for one in detection.FORMATS):
        return best._replace(open=partial(_or_images_alone, best))
    return best


def _open_folders(request: Request, searched: list[Location], reading: Reading) -> Catalog:
    catalog = reading.open()
    if request.media is None:
        media.refuse_both(searched[0], catalog)
    if reading.evidence <= Evidence.IMAGES:
        unread.refuse_annotations(searched, catalog)
    return caption_files.with_captions(searched, catalog)


def _or_images_alone(reading: Reading) -> Catalog:
    """Adds the last way out to a refusal that names none."""
    try:
        return reading.open()
    except SourceError as error:
        if re.search(r"\b(split|label|format|root|allow_incomplete)=|=True", str(error)):
            raise
        raise SourceError(f"{error}. For the images alone, pass label=False") from None


def with_shared_classes(request: Request, paths: Sequence[str], catalog: Catalog) -> Catalog:
    """Gives all splits of shards the classes that any of them has, where labels are names."""
    root, own = paths[0], request.split
    if own is None:
        root, name = posixpath.split(root)
        own = name if split_meant(name) else min(shard_lists.splits_named([name]), default=None)
    if not catalog.has_gathered_classes or own is None:
        return catalog
    splits = split_names(replace(request, split=None), root)
    by_split = {own: catalog.classes or []}
    for split in sorted(splits - {*match_split(own, splits)}):
        try:
            other = best_reading(
                replace(request, split=split, allow_incomplete=True), [root]
            ).open()
            names = other.classes or [] if other.has_gathered_classes else []
            # A test's only label is a stand-in.
            by_split[split] = [] if len(names) == 1 and split_meant(split) == "test" else names
        except IngestError as error:
            if split_meant(split) == "train":
                raise SourceError(
                    f"the ids of {own!r} must be those of {split!r}, which cannot be opened: "
                    f"{error}. Name the classes with classes= instead"
                ) from None
            _log.warning(
                "the classes of the split %r are unknown, and may differ: %s", split, error
            )
    classes = shared_names(request.storage.uri(root), by_split, bool(request.tags))
    # Training's come first, so that its ids do not depend on which other splits are there.
    trained = {name for split in match_split("train", by_split) for name in by_split[split]}
    classes.sort(key=lambda name: name not in trained)
    if classes == by_split[own]:
        return catalog
    return best_reading(replace(request, classes=classes), paths).open()


def split_names(request: Request, path: str) -> set[str]:
    """Returns the splits that a location shows. If it cannot be listed, opening it will say why."""
    try:
        location = _location_at(request, [path])
    except SourceError:
        return set()
    return next(
        (splits for reading in _ranked(location)[:1] if (splits := {*reading.splits()})), set()
    )


def readings_at(request: Request, path: str) -> list[Reading]:
    """Returns the ways in which a location could be read, best first."""
    return _ranked(_location_at(request, [path]))


def _location_at(request: Request, paths: Sequence[str]) -> Location:
    storage = request.storage
    if len(paths) == 1:
        try:
            file = storage.stat(paths[0])
        except Unreadable as error:
            if not shard_lists.is_pattern(paths[0]):
                raise SourceError(f"cannot list {storage.uri(paths[0])}: {error}") from None
        else:
            return Location(request, paths[0], [file]) if file else _folder(request, paths[0])
    expanded = [found for path in paths for found in shard_lists.expand(storage, path)]
    # Braces, lists and patterns such as 0000*.tar choose some shards on purpose.
    if len(paths) == 1 and re.fullmatch(r"[^{]*(?<![\d\]])\*(?![\d\[])[^{*]*", paths[0]):
        shard_lists.check_complete(request, expanded)
    return Location(request, expanded[0], storage.files(expanded))


def _folder(request: Request, path: str) -> Location:
    """Returns a folder. Its videos are the samples if it has no images, and no shards either."""
    location = Location(request, path)
    if request.media or not (count := media.videos_without_images(location)):
        return location
    enough = Evidence.SERIES if count > media.HANDFUL else Evidence.ARCHIVE
    others = (r for r in _ranked(location) if r.format not in folders.FORMAT.names)
    return location if any(r.evidence >= enough for r in others) else media.as_videos(location)


def _ranked(location: Location) -> list[Reading]:
    asked = [format for format in FORMATS if location.request.format in (None, *format.names)]
    with recording():  # a look at a file is no use of it
        found = [r for within in _searched(location) for f in asked for r in f.recognise(within)]
    return sorted(found, key=lambda reading: -reading.evidence)


def _searched(location: Location, depth: int = 3) -> Iterator[Location]:
    """Returns where to look: the location, its split's folder, and any folder that wraps it."""
    yield location
    if location.of_split:
        yield from _searched(location.of_split, depth)
    elif depth and (inner := location.wrapped):
        yield from _searched(inner, depth - 1)


def _unknown(location: Location) -> str:
    format, split = location.request.format, location.request.split
    if not location.given:
        part = f" for the split {split!r}" if split else ""
        return f"{location.where} holds no {format} data{part}"
    if format:
        return f"{location.where} is a file, but the format {format!r} is a folder"
    return (
        f"{location.where} is neither a folder, a manifest nor a shard of a known format, "
        f"or it is damaged at byte 0: it starts with {location.head(location.given)[:12]!r}"
    )
