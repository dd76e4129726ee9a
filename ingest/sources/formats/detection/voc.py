"""Pascal VOC's boxes: an XML file for each image, in a folder of their own or beside the images."""

import io
import json
import re
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from actors.codecs import shapes
from ingest.errors import SourceError
from ingest.sources.catalog import Catalog
from ingest.sources.discovery.location import Location
from ingest.sources.discovery.readings import Evidence, Format, Reading
from ingest.sources.discovery.walk import is_hidden
from ingest.sources.formats.detection.images import annotated, stem_of, wants_objects
from ingest.sources.labels import annotations
from ingest.sources.labels.classes import sorted_names
from ingest.sources.request import Request
from ingest.sources.split_names import find_split, match_split, split_meant, summarise
from ingest.storage import reading
from ingest.storage.documents import described_by, read_text

NAME = "voc-boxes"
_CORNERS = "xmin", "ymin", "xmax", "ymax"


class _Document(NamedTuple):
    sides: tuple[int, ...]
    names: list[str]
    corners: list[list[float]]
    difficult: list[bool]


def _recognise(location: Location) -> Iterator[Reading]:
    request = location.request
    if not wants_objects(location):
        return
    root = location.find("VOCdevkit") or location
    years = [name for name in root.folders if re.fullmatch(r"VOC20\d\d", name)]
    root = root.below(years[0]) if len(years) == 1 else root
    notes, images = root.find("Annotations") or root, root.find("JPEGImages", "images") or root
    splits = {name: name for name in images.split_folders if notes.find(name)}
    lists = root.find("ImageSets/Segmentation" if request.masks else "ImageSets/Main")
    if lists and not splits:
        stems = (name.removesuffix(".txt") for name in lists.files)
        splits = {stem: stem for stem in stems if split_meant(stem) or stem == "trainval"}
    first = (
        next((part for part in notes.tree() if _documents(part)), None) if notes != root else root
    )
    if not first or not _documents(first) or not images.first_with_images:
        return
    document = root.storage.files([first.join(min(_documents(first).values()))])
    if b"<annotation" not in first.head(document).replace(b"\0", b""):
        return
    evidence = Evidence.LAYOUT
    if request.masks or (lists and request.format != "voc"):
        evidence = Evidence.ARGUMENT if request.masks else Evidence.DESCRIPTION
    elif root.find("SegmentationClass") and not request.format:
        return
    opener = partial(_open, request, root, notes, images, lists, [*splits])
    yield Reading(NAME, evidence, f"{notes.where} holds boxes in XML", opener, splits.copy)


FORMAT = Format((NAME, "voc"), _recognise)


def _documents(folder: Location) -> dict[str, str]:
    return {n[:-4]: n for n in folder.files if n.lower().endswith(".xml") and not is_hidden(n)}


def _open(
    request: Request,
    root: Location,
    notes: Location,
    images: Location,
    lists: Location | None,
    splits: list[str],
) -> Catalog:
    if request.keypoints:
        raise SourceError(f"{root.where}: Pascal VOC has no keypoints; leave keypoints=True out")
    if request.split is None and len(splits) > 1:
        raise SourceError(f"{root.where} holds the splits {summarise(splits)}; choose with split=")
    listed, split = None, request.split or "".join(splits)
    if split and match_split(split, images.split_folders):
        split = find_split(split, splits, root.where)
        notes, images = notes.find(split) or notes, images.below(split)
    elif split:
        stems = [name.removesuffix(".txt") for name in lists.files] if lists else []
        split = find_split(split, stems, root.where)
        text = read_text(request.storage, (lists or root).join(f"{split}.txt"), request.encoding)
        # The lists of single classes have a second column.
        listed = {re.sub(r"\s+(-1|0|1)$", "", line.strip()) for line in text.splitlines()} - {""}
    documents, files = _documents(notes), sorted(images.images)
    pictured = {*map(stem_of, files)}
    for lacking, what in ((pictured, "image"), (documents, "XML file")):
        if listed and (missing := listed - {*lacking}) and (what == "image" or not _is_test(split)):
            raise SourceError(
                f"{root.where}: {split!r} lists {summarise(missing)} without an {what}"
            )
    names = [name for name in files if listed is None or stem_of(name) in listed]
    # All of them, so that every split has the same classes.
    parsed = request.storage.map(partial(_parse, notes), documents.values())
    by_stem = dict(zip(documents, parsed, strict=True))
    classes = sorted_names(name for document in parsed for name in document.names)
    label_of = {name: label for label, name in enumerate(classes)}
    own = [by_stem.get(stem_of(name), _Document((0, 0), [], [], [])) for name in names]
    found = annotations.Annotations(
        notes.where,
        np.array([len(document.names) for document in own]),
        np.array([box for document in own for box in document.corners]),
        np.array([label_of[name] for document in own for name in document.names]),
        classes,
        annotations.ids_from(names),
        np.array([flag for document in own for flag in document.difficult]),
        np.array([document.sides for document in own]).reshape(-1, 2),
    )
    if request.masks:
        if not (maps := root.find("SegmentationObject")):
            raise SourceError(f"{root.where} has no SegmentationObject; leave masks=True out")
        pairs = zip(names, found.counts.tolist(), strict=True)
        found.masks = request.storage.map(lambda pair: _masks(maps, *pair), pairs)
    orphans = [documents[stem] for stem in documents.keys() - pictured] if listed is None else []
    uris = [request.storage.uri(notes.join(name)) for name in orphans]
    ignored = request.leave_out(root.where, "XML files without an image", uris, "no image for it")
    if listed is None:
        nested = (part for name in notes.folders for part in notes.below(name).tree())
        deeper = [part.join(name) for part in nested for name in _documents(part).values()]
        ignored |= request.leave_out(root.where, "unread XML files in subfolders", deeper)
    catalog = annotated(request, images.path, names, found.table(), notes.where, ignored)
    catalog.has_gathered_classes = listed is None and not request.classes
    return catalog


def _is_test(split: str) -> bool:
    return split_meant(split) == "test"


def _parse(folder: Location, name: str) -> _Document:
    storage, path = folder.storage, folder.join(name)
    with reading(storage.uri(path)):
        data = storage.load_whole(storage.file(path), bytes)
    with described_by(storage.uri(path), "Pascal VOC's XML"):
        try:
            encoding = folder.request.encoding
            tree = ElementTree.fromstring(data.decode(encoding) if encoding else data)
        except ElementTree.ParseError as error:
            raise ValueError(error) from None

        def text(element: ElementTree.Element, way: str) -> str:
            if not (value := element.findtext(way, "").strip()):
                raise ValueError(f"an object has no <{way}>")
            return value

        objects = tree.findall("object")
        corners = [[float(text(one, f"bndbox/{key}")) for key in _CORNERS] for one in objects]
        sides = (tree.findtext(f"size/{key}", "").strip() or 0 for key in ("height", "width"))
        return _Document(
            tuple(round(float(side)) for side in sides),
            [text(one, "name") for one in objects],
            # The first pixel is 1, and a box includes its last. Some tools start from 0.
            [[x - bool(x), y - bool(y), *ends] for x, y, *ends in corners],
            [one.findtext("difficult", "").strip().lower() in ("1", "true") for one in objects],
        )


def _masks(folder: Location, image: str, count: int) -> bytes:
    """Reads an instance map, in which the n-th object has the value n."""
    from pycocotools import mask

    storage, path = folder.storage, folder.join(f"{stem_of(image)}.png")
    with reading(storage.uri(path)):
        data = storage.load_whole(storage.file(path), bytes)
    try:
        pixels = np.asarray(Image.open(io.BytesIO(data), formats=["PNG"]), order="F")
    except OSError as error:
        raise SourceError(f"{storage.uri(path)} cannot be read as a PNG: {error}") from None
    if pixels.ndim != 2:
        raise SourceError(f"{storage.uri(path)} holds colours, not the objects' numbers")
    runs = (mask.encode((pixels == number + 1).view(np.uint8)) for number in range(count))
    return shapes.stored([json.dumps(one, default=bytes.decode).encode() for one in runs])
