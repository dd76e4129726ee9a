"""Finds every image to predict: those of each split, and those that lie beside the splits."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any

import ingest
from ingest.sources.discovery.readings import Evidence
from ingest.sources.discovery.shard_lists import visible
from ingest.sources.discovery.walk import is_hidden, is_image_name
from ingest.sources.formats.segmentation.matcher import MAP_FOLDER
from ingest.sources.open import chosen_splits, open_without_videos, readings
from ingest.sources.split_names import match_split
from ingest.tools.outputs import Output
from ingest.tools.spot_check import probe

_Parts = dict[str | None, ingest.Source]

_MAPS = re.compile(rf"{MAP_FOLDER.pattern}|gt(fine|coarse)|segmentation\w*", re.IGNORECASE)
_FOLDERS_OF_IMAGES = "images", "class_folders"
_log = logging.getLogger("ingest")


def open_every_image(location: str, *, split: str | None = None, **options: Any) -> ingest.Source:
    """Opens the images of all splits and those beside them, without labels, as one source.

    Args:
        location: A dataset, or one image file.
        split: The only split to open.
        **options: They go to `ingest.open`.

    Raises:
        SourceError: The location holds no images, or some that cannot be opened.
    """
    options["label"] = False
    if is_image_name(location) and os.path.isfile(location):
        return open_without_videos([location])
    found = {reading.evidence for reading in readings(location, **options)}
    has_both = Evidence.SERIES in found and max(found) == Evidence.IMAGES
    first = _as("images", options) if has_both else options  # the shards are added below
    parts = {
        split: open_without_videos(location, split=split, **first)
        for split in chosen_splits(location, split, **options)
    }
    if not split:
        parts |= _beside(location, options | {"media": "images"}, parts)
    if len(parts) > 1:
        sizes = (f"{split} ({len(part):,})" for split, part in parts.items())
        _log.info("predicting %s", ", ".join(sizes))
    filled = [*filter(len, parts.values())] or [*parts.values()][:1]
    source = ingest.mix(filled, weights=[1] * len(filled)) if len(filled) > 1 else filled[0]
    probe(source, location)
    return source


def _beside(location: str, options: dict[str, Any], splits: _Parts) -> _Parts:
    """Returns the images that belong to none of these splits."""
    taken = {part.name(sample) for part in splits.values() for sample in range(len(part))}
    found: _Parts = {}

    def add(title: str, source: ingest.Source) -> None:
        if rest := {n: name for n in range(len(source)) if (name := source.name(n)) not in taken}:
            found[title] = source.select(rest)
            taken.update(rest.values())

    first, names = min(taken, default=""), [*filter(None, splits)]
    if all(part.format in _FOLDERS_OF_IMAGES for part in splits.values()):
        if names:
            add("the rest", open_without_videos(location, **_as("images", options)))
        for split, shards in _shards(location, options):
            add(f"the shards of {split or 'no split'}", shards)
    for place in _down_to_the_splits(location, names, first) if names else ():
        folders, files = place.listing()
        used = {n.removeprefix(f"{place}/").partition("/")[0].partition("#")[0] for n in taken}
        for folder in sorted({*folders} - used):
            if not (is_hidden(folder) or _MAPS.fullmatch(folder) or match_split(folder, names)):
                for source in _in_folder(location, place, folder, options):
                    add(folder, source)
        if loose := [str(place.below(name)) for name in _loose_files({*files}, used)]:
            add(f"the files in {place}", open_without_videos(loose, **_as(None, options)))
    return found


def _shards(location: str, options: dict[str, Any]) -> Iterator[tuple[str | None, ingest.Source]]:
    """Yields each split of the numbered shards that lie in a folder of images."""
    for reading in readings(location, **options):
        if reading.evidence == Evidence.SERIES:
            own = _as(reading.format, options)
            for split in sorted(reading.splits()) or (None,):
                yield split, open_without_videos(location, split=split, **own)


def _loose_files(files: set[str], used: set[str]) -> list[str]:
    """Returns the unused files that are like the used ones, or the images if none is used.

    Images that lie among the samples are their label maps, or were left out on purpose.
    """
    endings = {PurePosixPath(name).suffix for name in used & files}
    return [
        name
        for name in visible(files - used)
        if (not endings if is_image_name(name) else PurePosixPath(name).suffix in endings)
    ]


def _as(format: str | None, options: dict[str, Any]) -> dict[str, Any]:
    return options | {"format": format}


def _down_to_the_splits(location: str, splits: list[str], sample: str) -> list[Output]:
    """Returns the location, and the folders between it and this sample's split, if it has one."""
    places = [Output.at(location)]
    if places[0].storage.stat(places[0].folder):
        return []
    for name in sample.removeprefix(f"{places[0]}/").split("/")[:-1]:
        if match_split(name, splits):
            return places
        places.append(places[-1].below(name))
    return places[:1]


def _in_folder(
    location: str, place: Output, folder: str, options: dict[str, Any]
) -> list[ingest.Source]:
    """Opens a folder as one more split, or else by itself. It may hold no images."""
    with suppress(ingest.SourceError, ingest.ConfigError):
        return [open_without_videos(location, split=folder, **options)]
    where, own = str(place.below(folder)), _as(None, options)
    if all(reading.evidence < Evidence.ARCHIVE for reading in readings(where, **own)):
        return []
    try:
        return [
            open_without_videos(where, split=s, **own) for s in chosen_splits(where, None, **own)
        ]
    except (ingest.SourceError, ingest.ConfigError) as error:
        raise ingest.SourceError(
            f"{where} lies beside the splits, but cannot be opened: {error}. "
            "To go without it, choose one split with split="
        ) from None
