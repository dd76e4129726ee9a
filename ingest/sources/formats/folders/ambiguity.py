"""Signs that a folder's folders are no classes. Sure ones are refused, and others reported."""

import logging
import re

from ingest.errors import SourceError
from ingest.sources.discovery.location import Location
from ingest.sources.formats.segmentation.matcher import IMAGE_FOLDERS, MAP_FOLDER, is_like_maps_of
from ingest.sources.labels import columns
from ingest.sources.split_names import match_split, split_meant, summarise

_ANNOTATIONS = ("annotations", "annotation", "labels", "masks", "ImageSets", "meta", "metadata")
_OF_IMAGES = re.compile(r"(images?|imgs?)([-_ ].*)?", re.IGNORECASE)
_PART = re.compile(
    r"(.*[-_ ])?(images?|imgs?|part|shard|batch|chunk|fold|subset)[-_ ]?\d+", re.IGNORECASE
)
_MARKED_SPLIT = re.compile(r"([Tt]rain|[Vv]al|[Tt]est)([A-Z]|[-_]?\d+)")
_LOOKED_AT, _MOST_KINDS = 4, 12
_log = logging.getLogger("ingest")


def check_classes(location: Location, filled: list[str], is_part: bool) -> None:
    """Refuses folders that may not be classes.

    `filled` are the folders with images. `is_part` says that other splits have more classes.
    """
    empty = sorted({*location.folders} - {*filled})
    notes = columns.match(_ANNOTATIONS, empty)
    if notes and any(inner.files for inner in location.below(notes).tree()):
        raise SourceError(
            f"{location.where} has {notes!r} beside {summarise(filled, 3)}, so its folders "
            "seem to be "
            f"no classes, and those annotations cannot be read. "
            f"Open {location.join(filled[0])} or a "
            "manifest, pass label=False for the images alone, or name the classes in classes="
        )
    _check_names(location, filled)
    first = [*map(location.below, filled[:_LOOKED_AT])]
    if len(filled) == 1 and not is_part:
        _check_only_class(location, first[0])
    elif len(filled) <= (_MOST_KINDS if any(map(_OF_IMAGES.fullmatch, filled)) else _LOOKED_AT):
        _check_for_maps(location, [*map(location.below, filled)])
    if len(filled) > 1 and all(inner.folders and not inner.images for inner in first):
        _check_deeper_folders(location, first)
    if empty:
        _log.warning("%s: classes without images: %s", location.where, summarise(empty))


def _two_ways(
    location: Location, other: str, folders: str = "its folders as classes"
) -> SourceError:
    return SourceError(
        f"{location.where} can be read in two ways. For {other}; "
        f"for {folders}, pass format='class_folders'"
    )


def _check_names(location: Location, names: list[str]) -> None:
    if len(names) < 2:
        return
    are_numbers = all(name.isdecimal() for name in names)
    # FFHQ starts a folder for each thousand images.
    are_thousands = are_numbers and not int(names[0]) and not any(int(n) % 1000 for n in names)
    if are_thousands or all(map(_PART.fullmatch, names)):
        other = f"{summarise(names, 3)} as parts of one set, pass label=False, or a table's label="
        raise _two_ways(location, other)
    marked = {match[0]: match[1].lower() for match in map(_MARKED_SPLIT.fullmatch, names) if match}
    if marked and (
        "val" in marked.values() or len({*marked.values(), *filter(split_meant, names)}) > 1
    ):
        raise _two_ways(location, f"splits such as {min(marked)!r}, choose one with split=")
    if are_numbers and len(names) > 10 and {*names} == {*map(str, range(len(names)))}:
        _log.warning(
            "%s: its classes are in byte order, as in torchvision, so '10' has the id 2. "
            "If the names are the ids, pass classes=[*map(str, range(%d))]",
            location.where,
            len(names),
        )


def _check_only_class(location: Location, only: Location) -> None:
    if len(only.folders) > 1 and not only.images:
        other = f"the classes {summarise(only.folders, 3)}, open {only.where}"
        raise _two_ways(location, other, f"{only.name!r} as one class")
    _log.warning(
        "%s: %r is the only class. For no labels, pass label=False", location.where, only.name
    )


def _check_for_maps(location: Location, folders: list[Location]) -> None:
    for maps in folders:
        for images in (other for other in folders if not MAP_FOLDER.fullmatch(other.name)):
            is_named = _OF_IMAGES.fullmatch(images.name)
            files = ((is_named and maps.first_with_images) or maps).images
            if images is maps or not is_like_maps_of(images.images, files):
                continue
            other = f"{maps.name!r} as label maps, open {images.where} with label_maps="
            are_photos = all(name.lower().endswith((".jpg", ".jpeg")) for name in images.images)
            if is_named or are_photos or MAP_FOLDER.fullmatch(maps.name):
                raise _two_ways(location, other)


def _has_images_and_maps(location: Location) -> bool:
    """Whether folders are named like images and label maps, even with more words: masks_png."""
    names = [*location.folders, *(name.partition("_")[0] for name in location.folders)]
    return bool(columns.match(IMAGE_FOLDERS, names)) and any(map(MAP_FOLDER.fullmatch, names))


def _check_deeper_folders(location: Location, first: list[Location]) -> None:
    inner = first[0]
    if all(map(_has_images_and_maps, first)):
        raise _two_ways(
            location,
            f"images with their annotations, open each folder such as {inner.where}, and mix",
        )
    # Places365 and SUN397 file their classes under the first letter.
    names = [(p.name, name) for p in first for name in p.folders]
    if all(letter == name[0] and re.fullmatch("[a-z_-]{3,}", name) for letter, name in names):
        example = "/".join(names[0])
        raise _two_ways(location, f"classes such as {example!r}, open the list of its images")
    shared = set.intersection(*({*p.folders} for p in first))
    if len(shared) > 1:
        kind = "splits" if any(map(split_meant, shared)) else "the classes"
        other = f"{summarise(shared, 3)} as {kind}, open each folder such as {inner.where}"
        raise _two_ways(location, other)


def refuse_flat_validation(location: Location) -> None:
    if split_meant(location.name) != "val":
        return
    for train in map(location.above.below, match_split("train", location.above.folders)):
        if len(train.folders) > 1:
            raise SourceError(
                f"{location.where} has no class folders, unlike {train.where}, "
                "and no file of labels "
                "that is known. Open a manifest that lists them, or for the images alone pass "
                "label=False or format='images'"
            )
