"""Images with label maps, in a folder beside theirs or among them. ADE20K is laid out so."""

import re
from collections.abc import Iterator
from functools import partial
from typing import NoReturn

from ingest.errors import SourceError
from ingest.sources.discovery.location import Location
from ingest.sources.discovery.readings import Evidence, Format, Reading, refuse
from ingest.sources.discovery.walk import stem_of
from ingest.sources.formats.segmentation.matcher import (
    IMAGE_FOLDERS,
    MAP_FOLDER,
    MAP_WORDS,
    Pairing,
)
from ingest.sources.request import Request
from ingest.sources.split_names import (
    find_split,
    match_split,
    refuse_splits,
    split_meant,
    summarise,
)
from ingest.storage.documents import read_text

_ADE_ROOT, _ADE_NAMES = "ADEChallengeData2016", "objectInfo150.txt"
_MAP_STEM = re.compile(rf"(?P<stem>.+)[-_. ]({MAP_WORDS})", re.IGNORECASE)
_LOOKED_AT = 256


def _recognise(location: Location) -> Iterator[Reading]:
    request = location.request
    if request.label_maps is not None:
        if not (location.is_split or location.is_wrapped):
            maps = Location(request, request.label_maps)
            yield from _beside(location, maps, None, Evidence.ARGUMENT)
        return
    if request.names_columns and not (request.format or request.label):
        return
    location = location.find(_ADE_ROOT) or location
    images = location.find(*IMAGE_FOLDERS)
    by_split: dict[str, list[Location]] = {}
    for name in location.folders:
        if (match := MAP_FOLDER.fullmatch(name)) and location.below(name).first_with_images:
            by_split.setdefault(match["split"], []).append(location.below(name))
    maps_found = by_split.pop("", [])
    class_list = location.file(_ADE_NAMES)
    if images and (class_list or location.name.lower() == _ADE_ROOT.lower()):
        classes = _ade_names(request, class_list) if class_list else None
        yield from _beside(images, location.find("annotations"), classes, Evidence.DESCRIPTION)
    elif images and len(maps_found) > 1 and request.label != ():
        names = summarise([maps.name for maps in maps_found])
        message = (
            f"{location.where} has label maps in {names}; open {images.where} with label_maps="
        )
        yield Reading("pairs", Evidence.LAYOUT, f"it has {names}", partial(refuse, message))
    elif images and maps_found:
        maps = maps_found[0].find("trimaps") or maps_found[0]  # as Oxford's pets have them
        yield from _beside(images, maps, None, Evidence.LAYOUT)
    elif images and request.label == () and images.split_folders:
        yield from _beside(images, None, None, Evidence.LAYOUT)
    elif splits := {s: found[0] for s, found in by_split.items() if split_meant(s)}:
        yield from _named_after_splits(location, splits)
    elif not (location.split_folders or location.is_wrapped):
        yield from _among_the_images(location)


FORMAT = Format(("pairs", "ade20k"), _recognise)


def _beside(
    images: Location, maps: Location | None, classes: list[str] | None, evidence: Evidence
) -> Iterator[Reading]:
    request, splits = images.request, images.split_folders
    reason = f"{images.name!r} has label maps in {maps.name!r}" if maps else "of its folders"
    is_sure = evidence > Evidence.LAYOUT or bool(request.format)
    if request.split is not None and images.of_split:
        images, maps = images.of_split, maps and maps.of_split
    elif request.split is not None or len(splits) > 1:
        if is_sure or splits:
            opener = partial(_refuse_splits, images.where, images.folders, request.split)
            yield Reading("pairs", evidence, reason, opener, splits.copy)
        return
    pairing = Pairing(request, images.path, maps.path if maps else None, classes)
    if request.label and not is_sure:  # it may name a suffix, but more often a manifest's column
        evidence = Evidence.NONE if images.above.files else evidence
    if is_sure or maps is None or pairing.is_plausible:
        yield Reading("pairs", evidence, reason, pairing.open, splits.copy)


def _refuse_splits(where: str, folders: list[str], split: str | None) -> NoReturn:
    if split is not None:
        find_split(split, folders, where)
    refuse_splits(folders, where)


def _named_after_splits(location: Location, maps: dict[str, Location]) -> Iterator[Reading]:
    request = location.request
    splits = [name for name in location.folders if split_meant(name)]
    if request.split is None and splits:
        opener = partial(refuse_splits, splits, location.where)
        yield Reading("pairs", Evidence.LAYOUT, "its splits have label maps", opener, splits.copy)
    elif request.split and location.of_split and (found := match_split(request.split, maps)):
        pairing = Pairing(request, location.of_split.path, maps[found[0]].path)
        reason = f"{location.of_split.name!r} has label maps in {maps[found[0]].name!r}"
        yield Reading("pairs", Evidence.LAYOUT, reason, pairing.open)


def _among_the_images(location: Location) -> Iterator[Reading]:
    if location.request.split or not (first := location.first_with_images):
        return
    names = (stem_of(name) for name in first.images[:_LOOKED_AT])
    marked = {match["stem"]: match[0] for name in names if (match := _MAP_STEM.fullmatch(name))}
    stems = (stem_of(name) for name in first.images) if marked else ()
    if stem := next((stem for stem in stems if stem in marked), None):
        pairing = Pairing(
            location.request, location.path, location.path, suffix=marked[stem][len(stem) :]
        )
        reason = f"{marked[stem]!r} seems to be the label map of {stem!r}"
        yield Reading("pairs", Evidence.LAYOUT, reason, pairing.open)


def _ade_names(request: Request, path: str) -> list[str]:
    """Reads ADE20K's class names, each of which is the first of its synonyms."""
    rows = (line.split(None, 4) for line in read_text(request.storage, path).splitlines())
    names = {
        int(r[0]): r[4].split(",")[0].strip() for r in rows if len(r) == 5 and r[0].isdecimal()
    }
    if sorted(names) != [*range(1, len(names) + 1)] or not names:
        raise SourceError(f"{request.storage.uri(path)} does not number its classes from 1 on")
    return ["background", *(names[number] for number in sorted(names))]
