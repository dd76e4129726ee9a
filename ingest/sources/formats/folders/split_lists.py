"""Class folders with a list of each split's images, as Food-101, DTD, Indoor-67 and CUB have."""

import re
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from ingest.errors import SourceError
from ingest.sources.catalog import Catalog
from ingest.sources.discovery.location import Location
from ingest.sources.discovery.readings import Evidence, Format, Reading
from ingest.sources.discovery.walk import is_image_name, stem_of
from ingest.sources.formats.folders import folders
from ingest.sources.split_names import find_split, refuse_splits, summarise
from ingest.sources.wrappers.selection import Selection
from ingest.storage.documents import described_by, open_text, read_lines

_LIST = re.compile(r"((?:train|val|test|trainval)\d*)(?:images)?\.txt", re.IGNORECASE)
_CUB_NAMES, _CUB_SPLITS = "images.txt", "train_test_split.txt"

Lists = dict[str, Callable[[], list[str]]]
"""A map from a split to the paths of its images, with or without their endings."""


def _recognise(location: Location) -> Iterator[Reading]:
    images = location.find("images")
    if location.request.names_columns or not images or images.images or images.split_folders:
        return
    if images.folders and (lists := _lists_beside(location, images)):
        reason = f"{images.name!r} has class folders, and its splits are listed"
        opener = partial(_open, location, images, lists)
        yield Reading("class_folders", Evidence.DESCRIPTION, reason, opener, lists.keys)


FORMAT = Format(("class_folders",), _recognise)


def _lists_beside(root: Location, images: Location) -> Lists:
    if (names := root.file(_CUB_NAMES)) and (flags := root.file(_CUB_SPLITS)):
        of_cub = partial(_of_cub, root, (names, flags))
        return {"train": partial(of_cub, "1"), "test": partial(of_cub, "0")}
    for location in filter(None, (root.find("meta"), root.find("labels"), root)):
        paths = {
            m[1].lower(): location.join(m[0]) for m in map(_LIST.fullmatch, location.files) if m
        }
        if paths:
            with open_text(root.storage, min(paths.values()), root.request.encoding) as text:
                first, *_ = text.read(4096).strip().splitlines() or [""]
            folder, _, name = first.strip().partition("/")
            # With a label after the path, it is a manifest.
            if folder in images.folders and (is_image_name(name) or len(name.split()) == 1):
                return {split: partial(_lines, root, path) for split, path in paths.items()}
    return {}


def _lines(root: Location, path: str) -> list[str]:
    return read_lines(root.storage, path, root.request.encoding)


def _of_cub(root: Location, paths: tuple[str, str], flag: str) -> list[str]:
    with described_by(root.where, "CUB's lists"):
        names, flags = (dict(line.split(None, 1) for line in _lines(root, path)) for path in paths)
        return [names[number] for number, own in flags.items() if own == flag]


def _open(root: Location, images: Location, lists: Lists) -> Catalog:
    if (split := root.request.split) is None:
        refuse_splits(lists, root.where, f", or open {images.where} for all")
    listed = {*map(_stem, lists[find_split(split, lists, root.where)]())}
    whole = folders.open_classes(images)
    stems = [_stem(whole.name(i).removeprefix(f"{images.where}/")) for i in range(len(whole))]
    if missing := listed - {*stems}:
        raise SourceError(f"{images.where} lacks {summarise(missing, 3)}, of the split {split!r}")
    return Selection(whole, np.flatnonzero([stem in listed for stem in stems]))


def _stem(path: str) -> str:
    return stem_of(path) if is_image_name(path) else path
