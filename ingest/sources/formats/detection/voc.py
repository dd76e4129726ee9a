"""Pascal VOC's boxes: an XML file for each image, in a folder of their own or beside the images."""

import io
import math
import re
from collections.abc import Iterator
from functools import partial
from xml.etree.ElementTree import Element

import numpy as np
from PIL import Image

from ingest.errors import SourceError
from ingest.sources.catalog import Catalog
from ingest.sources.discovery.location import Location
from ingest.sources.discovery.readings import Evidence, Format, Reading
from ingest.sources.discovery.walk import ending_of, file_name, is_hidden, spread, stem_of
from ingest.sources.formats.detection import images, objects
from ingest.sources.formats.detection.objects import ImageObjects, Object
from ingest.sources.formats.segmentation.voc import YEAR_FOLDER
from ingest.sources.labels.annotations import corners_of
from ingest.sources.labels.classes import sorted_names
from ingest.sources.request import Request
from ingest.sources.split_names import find_split, refuse_splits, split_meant, summarise
from ingest.storage import reading
from ingest.storage.documents import described_by, mark_used, read_lines, read_xml

NAME = "voc-boxes"
_START = re.compile(rb"<annotation[\s/>]")


def _recognise(location: Location) -> Iterator[Reading]:
    request = location.request
    if not images.wants_objects(location):
        return
    root, pictures, notes = _folders(location)
    splits = [name for name in pictures.split_folders if notes.find(name)]
    lists = root.find("ImageSets/Segmentation" if request.masks else "ImageSets/Main")
    if splits:
        lists = None
    elif lists:
        splits = [
            stem for stem in lists.text_files if split_meant(stem) or stem.lower() == "trainval"
        ]
    first = root if notes is root else next(filter(_documents, notes.tree()), root)
    if not _documents(first):
        if request.split is None:
            sidecar = images.first_sidecar(root, root, ".xml", _START)
            opener = partial(_open, root, root, root)
            yield from images.beside_images(root, NAME, sidecar, opener)
        return
    if not pictures.first_with_images or not _holds_voc(first):
        return
    evidence = Evidence.LAYOUT
    if request.masks or (lists and request.format != "voc"):
        evidence = Evidence.ARGUMENT if request.masks else Evidence.DESCRIPTION
    elif root.find("SegmentationClass") and not request.format:
        return
    opener = partial(_open, root, pictures, notes, lists, (*splits,))
    yield Reading(NAME, evidence, f"{notes.where} holds boxes in XML", opener, splits.copy)


FORMAT = Format((NAME, "voc"), _recognise)


def _folders(location: Location) -> tuple[Location, Location, Location]:
    """Returns the dataset's root, the folder of its images, and that of their XML files."""
    root = location.find("VOCdevkit") or location
    years = [name for name in root.folders if YEAR_FOLDER.fullmatch(name)]
    root = root.below(years[0]) if len(years) == 1 else root
    notes = root.find("Annotations") or root
    if notes is root and not _documents(root):
        others = filter(None, map(root.find, ("labels", "xml", "xmls")))
        notes = next(filter(_documents, others), root)
    return root, root.find("JPEGImages", "images") or root, notes


def _holds_voc(folder: Location) -> bool:
    """Whether one of a few of its XML files starts as VOC's do."""
    files = folder.storage.files(spread(_documents(folder)))
    return any(_START.search(folder.head([file]).replace(b"\0", b"")) for file in files)


def _documents(folder: Location) -> list[str]:
    return [folder.join(n) for n in folder.files if ending_of(n) == ".xml" and not is_hidden(n)]


def _open(
    root: Location,
    pictures: Location,
    notes: Location,
    lists: Location | None = None,
    splits: tuple[str, ...] = (),
) -> Catalog:
    request, listed = root.request, None
    if request.split is None and len(splits) > 1:
        refuse_splits(splits, root.where)
    if lists and (split := request.split or "".join(splits)):
        split = find_split(split, lists.text_files, root.where)
        lines = read_lines(request.storage, lists.text_files[split], request.encoding)
        # The lists of single classes have a second column.
        listed = {file_name(re.sub(r"\s+(-1|0|1)$", "", line)) for line in lines if line[0] != "#"}
    else:
        pictures, notes = images.of_split(pictures, notes)
    found, documents = images.paired(pictures, notes, ".xml", listed)
    if listed and (missing := listed - {*documents}) and split_meant(split) != "test":
        raise SourceError(f"{root.where}: {split!r} lists {summarise(missing)} without an XML file")
    # All of them, so that every split has the same classes.
    parsed = request.storage.map(partial(_parse, request), documents.values())
    classes = sorted_names(one.label for image in parsed for one in image.objects)
    by_stem = dict(zip(documents, parsed, strict=True))
    own = [by_stem.get(stem_of(name), ImageObjects()) for name in found.names]
    if request.masks:
        if not (maps := root.find("SegmentationObject")):
            raise SourceError(f"{root.where} has no SegmentationObject; leave masks=True out")
        own = request.storage.map(
            lambda pair: _masked(maps, *pair), zip(found.names, own, strict=True)
        )
        mark_used(maps.join(f"{stem_of(name)}.png") for name in found.names)
    catalog = objects.open_objects(request, notes.where, found, own, classes)
    catalog.has_gathered_classes = listed is None and not request.classes
    return catalog


def _parse(request: Request, path: str) -> ImageObjects:
    tree = read_xml(request.storage, path, request.encoding)
    with described_by(request.storage.uri(path), "Pascal VOC's XML"):
        if tree.tag != "annotation":
            raise ValueError(f"it starts with <{tree.tag}>, not with <annotation>")
        sides = (tree.findtext(f"size/{key}", "").strip() or 0 for key in ("height", "width"))
        found = [*map(_object, tree.iter("object"))]
        return ImageObjects(found, [round(float(side)) for side in sides])


def _object(element: Element) -> Object:
    def text(way: str) -> str:
        if not (value := element.findtext(way, "").strip()):
            raise ValueError(f"an object has no <{way}>")
        return value

    if element.find("robndbox") is not None:  # as roLabelImg writes it
        *box, angle = (float(text(f"robndbox/{key}")) for key in ("cx", "cy", "w", "h", "angle"))
        corners = [*corners_of(np.array(box), "cxcywh")[0]]
        degrees = math.degrees(angle)
    else:
        x, y, *ends = (float(text(f"bndbox/{key}")) for key in ("xmin", "ymin", "xmax", "ymax"))
        # The first pixel is 1, and a box includes its last. Some tools start from 0.
        corners = [x - bool(x), y - bool(y), *ends]
        degrees = float(element.findtext("attributes/attribute[name='rotation']/value") or 0)
    if not all(map(math.isfinite, corners)):
        raise ValueError("a box has a coordinate that is not a finite number")
    is_difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
    return Object(text("name"), objects.turned(corners, degrees), crowd=is_difficult)


def _masked(folder: Location, name: str, image: ImageObjects) -> ImageObjects:
    """Adds masks from an instance map, in which the n-th object has the value n."""
    from pycocotools import mask

    storage = folder.storage
    path = folder.join(f"{stem_of(name)}.png")
    with reading(storage.uri(path)):
        data = storage.load_whole(storage.file(path), bytes)
    try:
        pixels = np.asarray(Image.open(io.BytesIO(data), formats=["PNG"]), order="F")
    except OSError as error:
        raise SourceError(f"{storage.uri(path)} cannot be read as a PNG: {error}") from None
    if pixels.ndim != 2:
        raise SourceError(f"{storage.uri(path)} holds colours, not the objects' numbers")
    found = []
    for number, one in enumerate(image.objects, 1):
        runs = mask.encode((pixels == number).view(np.uint8))
        found.append(one._replace(mask=runs | {"counts": runs["counts"].decode()}))
    return image._replace(objects=found)
