"""One class map for splits whose files each list their own classes."""

import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from ingest.errors import SourceError
from ingest.sources.discovery.location import Location
from ingest.sources.labels.classes import joined_lists
from ingest.sources.request import Request

_SPLIT = re.compile("(?<![a-z])(train(ing)?|val(id(ation)?)?|test(ing)?)(?![a-z])", re.IGNORECASE)
_LAST_NAMES = 3


def with_shared_classes(
    request: Request, path: str, own: list[str], read_classes: Callable[[str], list[str]]
) -> Request:
    """Returns the request with the classes of all splits, training's first, if they differ.

    `own` are this file's classes.
    """
    if request.classes or request.label == ():
        return request
    lists = {}
    for split, other in sorted(_of_each_split(request, path)):
        try:
            lists[split.lower()[:2] != "tr", other] = own if other == path else read_classes(other)
        except SourceError as error:
            if split.lower().startswith("train"):
                raise SourceError(
                    f"the ids of {request.storage.uri(path)} must be those of training, but "
                    f"{error}. Name the classes with classes= instead"
                ) from None
    shared = joined_lists(request.storage.uri(path), [*map(lists.__getitem__, sorted(lists)), own])
    return request if shared == own else replace(request, classes=shared)


def _of_each_split(request: Request, path: str) -> Iterator[tuple[str, str]]:
    """Yields the files whose paths differ from this only in a split's name, with that name."""
    folder, rest = path, ""
    for _ in range(_LAST_NAMES):
        folder, name = posixpath.split(folder)
        with suppress(SourceError):  # a folder above may be closed
            listing = request.storage.list(folder) if folder and _SPLIT.search(name) else None
            for other in (*listing.folders, *listing.files) if listing else ():
                is_alike = _SPLIT.sub("", other).lower() == _SPLIT.sub("", name).lower()
                if is_alike and (split := _SPLIT.search(other)):
                    way = other + _SPLIT.sub(split[0], rest)
                    if found := _file_at(Location(request, folder), way):
                        yield split[0], found
        rest = f"/{name}{rest}"


def _file_at(folder: Location, way: str) -> str | None:
    """Returns the path of a file such as "a/b.json" below the folder, in any letter case."""
    if folder.storage.is_file(path := folder.join(way)):  # which spares listing a split's images
        return path
    parents, name = posixpath.split(way)
    home = folder.find(parents) if parents else folder
    return home.file(name) if home else None
