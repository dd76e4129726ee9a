"""Finds the images that annotations speak of, and accounts for those on either side only."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

from ingest.errors import SourceError
from ingest.sources.catalog import Catalog
from ingest.sources.discovery.location import Location
from ingest.sources.discovery.readings import Evidence, Reading, refuse
from ingest.sources.discovery.walk import (
    Walker,
    ending_of,
    file_name,
    is_unreadable,
    spread,
    stem_of,
    tree_of,
)
from ingest.sources.readers.files import join
from ingest.sources.request import Request
from ingest.sources.split_names import choose_split, match_split, summarise
from ingest.storage.documents import mark_used

_SPLIT_WORD = re.compile(r"(?<![a-z])(?:train|val|test)[a-z]*\d*", re.IGNORECASE)
_FILES_LOOKED_AT, _FOLDERS_LOOKED_AT = 16, 4


class ImageFiles(NamedTuple):
    root: str
    names: Sequence[str]
    """The samples' paths from `root`."""
    ignored: Mapping[str, int] = {}
    lost: Collection[str] = ()
    """The names that have no file, and that the user allows to be left out."""


def wants_objects(location: Location) -> bool:
    """Whether to read objects.

    If the user asks for no labels, for columns or for captions, other formats take over.
    """
    request = location.request
    if location.given or request.format:
        return len(location.given) <= 1
    return not (request.label == () or request.names_columns or request.caption)


def tails(path: str) -> list[str]:
    """Returns the path without its first folder, without its first two, and so on."""
    return [path[slash.end() :] for slash in re.finditer("/+(?=[^/])", path)]


def usual_folders(request: Request, document: str, split: str) -> list[str]:
    """Returns where the images of a file of annotations may lie, the likeliest first."""
    homes = [Location(request, posixpath.dirname(document))]
    if homes[0].name.lower() in ("annotations", "annotation", "labels"):
        homes.append(homes[0].above)
    splits = [split, *_SPLIT_WORD.findall(split)] if split else []
    folders = []
    for home in homes:
        shared = [found for name in ("images", "data", "JPEGImages") if (found := home.find(name))]
        for parent in (home, *shared):
            for name in (name for own in splits for name in match_split(own, parent.folders)):
                folders += [parent.below(name), parent.below(name).find("images")]
        folders += [*shared, home]
    return [request.root] if request.root else [*dict.fromkeys(f.path for f in folders if f)]


def locate(request: Request, where: str, folders: list[str], names: Sequence[str]) -> ImageFiles:
    """Finds the folder in which the names start.

    Tools often put their own machine's folders before a name. These are then cut off.
    """
    if not (names := [file_name(name.replace("\\", "/")) for name in names]):
        raise SourceError(f"{where} lists no images")
    for name in spread(names):
        for folder in folders:
            if request.storage.is_file(join(folder, name)):
                return ImageFiles(folder, names)
    for folder in folders:
        if any(
            request.storage.is_file(join(folder, t)) for name in spread(names) for t in tails(name)
        ):
            present = {*tree_of(request.storage, folder).images}
            found = {n: next((t for t in (n, *tails(n)) if t in present), n) for n in names}
            if twice := [name for name, count in Counter(found.values()).items() if count > 1]:
                alike = summarise([name for name in found if found[name] == twice[0]], 2)
                raise SourceError(f"{where}: both of {alike} could be {twice[0]!r}; pass root=")
            return ImageFiles(folder, [found[name] for name in names])
    if request.root and (request.allow_incomplete or request.on_unpaired):
        return ImageFiles(request.root, names)  # few may be there, and `accounted` finds them
    raise SourceError(
        f"{where} lists the image {names[0]!r}, which is not in "
        f"{summarise([*map(request.storage.uri, folders)])}; name the images' folder with root="
    )


def accounted(
    request: Request, where: str, images: ImageFiles, others: bool | None = None
) -> ImageFiles:
    """Refuses listed images that are missing.

    With `others=True`, it also refuses unlisted images in their folders. With False it counts them.
    """
    storage = request.storage
    root = images.root
    walker = Walker(request.storage)

    def listed(folder: str) -> list[str]:
        with suppress(SourceError):
            return [posixpath.join(folder, name) for name in walker.scan(join(root, folder))[1]]
        return []

    def uris(names: Iterable[str]) -> list[str]:
        return sorted(storage.uri(join(root, name)) for name in names)

    names = {*images.names}
    present = {n for found in storage.map(listed, {*map(posixpath.dirname, names)}) for n in found}
    unseen = [*names - present]  # which may only lack an image's ending
    are_there = storage.map(lambda name: request.storage.is_file(join(root, name)), unseen)
    lost = {name for name, is_there in zip(unseen, are_there, strict=True) if not is_there}
    reason = "entries whose image is missing"
    lack = f"no such file, though {where} lists it"
    ignored = {**images.ignored, **request.leave_out(where, reason, uris(lost), lack)}
    if others and not any(are_there):
        ignored |= {kind: count for kind, count in walker.ignored.items() if is_unreadable(kind)}
    if others is not None:
        ignored |= replace(
            request, allow_incomplete=request.allow_incomplete or not others
        ).leave_out(
            storage.uri(root),
            "images that the annotations do not list",
            uris(present - names),
            lack=f"no entry in {where}",
            remedy=f"open {where} itself, or ",
        )
    # Otherwise `exclude=` names them, and takes them out itself.
    return images._replace(ignored=ignored, lost=lost if request.allow_incomplete else ())


def of_split(images: Location, notes: Location) -> tuple[Location, Location]:
    """Returns the split's folder within each of these, if they have folders for splits."""
    splits = [name for name in images.split_folders if notes.find(name)]
    if not (images.request.split or splits):
        return images, notes
    split = choose_split(images.request.split, splits, images.where)
    return images.below(split), notes.find(split) or notes


def paired(
    images: Location, notes: Location, ending: str, listed: Collection[str] | None = None
) -> tuple[ImageFiles, dict[str, str]]:
    """Pairs images with files that have the same path but for the ending, at any depth.

    It also returns the path of each such file, by its stem. `listed` are the stems of one split.
    """
    request = images.request
    storage = images.storage
    tree = tree_of(images.storage, images.path)
    others = tree.others if notes.path == images.path else tree_of(storage, notes.path).others
    documents = {stem_of(n): notes.join(n) for n in others if ending_of(n) == ending}
    mark_used(documents.values())
    if listed is not None:
        names = [name for name in tree.images if stem_of(name) in listed]
        if missing := {*listed} - {*map(stem_of, names)}:
            raise SourceError(f"{images.where} lacks the listed images {summarise(missing)}")
        return ImageFiles(images.path, sorted(names)), documents
    annotated = {"", *map(posixpath.dirname, documents)}
    names = sorted(name for name in tree.images if posixpath.dirname(name) in annotated)
    orphans = [storage.uri(documents[stem]) for stem in documents.keys() - {*map(stem_of, names)}]
    kind = f"{ending[1:].upper()} files"
    ignored = request.leave_out(notes.where, f"{kind} without an image", orphans, "no image for it")
    strays = [storage.uri(images.join(name)) for name in {*tree.images} - {*names}]
    ignored |= request.leave_out(
        images.where,
        f"images in folders without {kind}",
        strays,
        f"none of the {kind} in its folder",
    )
    return ImageFiles(images.path, names, ignored | tree.unreadable), documents


def first_sidecar(images: Location, notes: Location, ending: str, form: re.Pattern[bytes]) -> str:
    """Returns a file in `notes` that is called like an image and starts in this form, or ""."""
    for folder in islice(filter(lambda part: part.images, images.tree()), _FOLDERS_LOOKED_AT):
        way = folder.path.removeprefix(images.path).strip("/")
        own = notes.find(way) if way else notes
        if own and (names := [name for name in own.files if ending_of(name) == ending]):
            stems = {stem_of(name).lower() for name in folder.images}
            names = [own.join(name) for name in names if stem_of(name).lower() in stems]
            for file in own.storage.files(spread(names, _FILES_LOOKED_AT)):
                if file.size and form.search(own.head([file]).replace(b"\0", b"")):
                    return own.storage.uri(file.path)
    return ""


def beside_images(
    location: Location, format: str, sidecar: str, opener: Callable[[], Catalog]
) -> Iterator[Reading]:
    """Yields the reading of a folder in which a file of objects lies beside each image."""
    request = location.request
    inner = location.find("images") or location.wrapped
    if not sidecar or location.split_folders or (inner and inner.split_folders):
        return
    if location.has_image_folders and not (request.format or request.masks or request.keypoints):
        if {*location.folders} <= {*(request.classes or ())}:
            return
        opener = partial(
            refuse,
            f"{location.where} can be read in two ways. For the objects, as in {sidecar}, "
            f"pass format={format!r}; for its folders as classes, pass format='class_folders'",
        )
    yield Reading(format, Evidence.LISTED, f"{sidecar} holds its image's objects", opener)
