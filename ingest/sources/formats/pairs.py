"""A folder of images and one of label maps, matched by stem. ADE20K is laid out so."""

import os
import posixpath
from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow as pa

from ingest.errors import ConfigError, SourceError
from ingest.sources.files import FileCatalog
from ingest.sources.labels import Labels
from ingest.sources.places import Place
from ingest.sources.readings import Evidence, Format, Reading
from ingest.sources.request import Request
from ingest.sources.shard_lists import visible
from ingest.sources.splits import find_split, is_split_name, match_split, summarise
from ingest.sources.walking import PATH, Walker
from ingest.storage.documents import read_text

_ADE_ROOT, _ADE_NAMES = "ADEChallengeData2016", "objectInfo150.txt"
_IMAGE_FOLDERS = ("images", "image", "imgs", "img", "JPEGImages")
_MAP_FOLDERS = ("annotations", "masks", "mask", "labels", "label_maps", "SegmentationClass")


def _recognise(place: Place) -> Iterator[Reading]:
    request = place.request
    if request.label_maps is not None:
        opener = partial(open_pairs, request, place.path, request.label_maps, request.split)
        yield Reading("pairs", Evidence.ARGUMENT, "label_maps= names their folder", opener)
        return
    place = place.find(_ADE_ROOT) or place
    images, maps = place.find(*_IMAGE_FOLDERS), place.find(*_MAP_FOLDERS)
    is_ade = _ADE_NAMES in place.files or place.name == _ADE_ROOT
    if images is None or (maps is None and not is_ade):
        return
    classes = _ade_names(request, place.path) if _ADE_NAMES in place.files else None
    opener = partial(
        open_pairs, request, images.path, maps.path if maps else None, request.split, classes
    )
    if is_ade or request.format or len(images.split_folders) > 1 or opener(demanded=False):
        reason = f"{images.name} lies beside {maps.name if maps else _ADE_NAMES}"
        yield Reading("pairs", Evidence.LAYOUT, reason, opener, images.split_folders.copy)


FORMAT = Format(("pairs", "ade20k"), _recognise)


def open_pairs(
    request: Request,
    images: str,
    maps: str | None,
    split: str | None,
    classes: list[str] | None = None,
    demanded: bool = True,
) -> Any:
    """Unless `demanded`, None if no stem matches: the two folders are then classes."""
    storage, walker = request.storage, Walker(request.storage)
    splits = visible(storage.list(images).folders)
    if split is not None:
        found = visible(storage.list(maps).folders) if maps else []
        if not demanded and not match_split(split, splits):
            return None
        images = posixpath.join(images, find_split(split, splits, storage.uri(images)))
        has_maps = maps is not None and match_split(split, found)
        maps = posixpath.join(maps, find_split(split, found, maps)) if maps and has_maps else None
    elif sum(map(is_split_name, splits)) > 1:
        raise SourceError(
            f"{storage.uri(images)} holds the splits {summarise(splits)}; choose one with split="
        )
    if request.names_columns and not demanded:
        return None
    if request.names_columns:
        raise ConfigError("folders have no columns, so image=, label= and columns= do not fit")
    listed = walker.images_below(images, "")
    labels = Labels(None, request.classes or classes)
    if maps is None or request.label == ():
        catalog = FileCatalog(request, images, listed, labels, ignored=walker.ignored)
    else:
        listed_maps = walker.images_below(maps, "")
        if not demanded and not _stems(listed).keys() & _stems(listed_maps).keys():
            return None
        listed, matched = _match(request, images, listed, maps, listed_maps)
        catalog = FileCatalog(request, images, listed, labels, maps=matched, ignored=walker.ignored)
    if not len(catalog):
        raise SourceError(f"{storage.uri(images)} holds no images")
    return catalog


def _stems(files: pa.Table) -> dict[bytes, list[int]]:
    rows: dict[bytes, list[int]] = {}
    for row, path in enumerate(files[PATH].to_pylist()):
        rows.setdefault(os.path.splitext(path)[0], []).append(row)
    return rows


def _match(
    request: Request, root: str, images: pa.Table, map_root: str, maps: pa.Table
) -> tuple[pa.Table, pa.Table]:
    """The images, and their maps with paths that start from the images' folder."""
    sides = (root, images, "label map", map_root), (map_root, maps, "image", root)
    stems = _stems(images), _stems(maps)
    for (folder, files, lacking, other), own, others in zip(sides, stems, stems[::-1], strict=True):

        def name(row: int, files: pa.Table = files, folder: str = folder) -> str:
            return request.storage.uri(
                posixpath.join(folder, os.fsdecode(files[PATH][row].as_py()))
            )

        if twice := next((rows for rows in own.values() if len(rows) > 1), None):
            raise SourceError(
                f"{summarise([*map(name, twice)], 3)} have one stem, so they cannot be paired"
            )
        alone = [rows[0] for stem, rows in own.items() if stem not in others]
        lack, excuse = f"no {lacking} in {request.storage.uri(other)}", request.on_unpaired
        if refused := [n for n in map(name, alone) if not (excuse and excuse(n, lack))]:
            raise SourceError(f"{lack} for {summarise(refused, 3)}")
    shared = [stem for stem in stems[0] if stem in stems[1]]
    images, matched = (
        files.take(pa.array([own[stem][0] for stem in shared], pa.int64()))
        for files, own in zip((images, maps), stems, strict=True)
    )
    way = os.fsencode(posixpath.relpath(f"/{map_root}", f"/{root}"))
    paths = (way + b"/" + path for path in matched[PATH].to_pylist())
    return images, matched.set_column(0, PATH, pa.array(paths, pa.large_binary()))


def _ade_names(request: Request, folder: str) -> list[str]:
    """A class is known by its first synonym."""
    path = posixpath.join(folder, _ADE_NAMES)
    rows = (line.split(None, 4) for line in read_text(request.storage, path).splitlines())
    names = {
        int(r[0]): r[4].split(",")[0].strip() for r in rows if len(r) == 5 and r[0].isdecimal()
    }
    if sorted(names) != [*range(1, len(names) + 1)] or not names:
        raise SourceError(f"{request.storage.uri(path)} does not number its classes from 1 on")
    return ["background", *(names[number] for number in sorted(names))]
