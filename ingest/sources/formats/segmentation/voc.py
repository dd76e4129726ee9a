"""Pascal VOC: one folder of images, label maps for some, and a list of stems for each split."""

import re
from collections.abc import Iterator
from functools import partial

from ingest.sources.catalog import Catalog
from ingest.sources.discovery.location import Location
from ingest.sources.discovery.readings import Evidence, Format, Reading, refuse
from ingest.sources.formats.segmentation.matcher import Pairing
from ingest.sources.split_names import (
    find_split,
    is_split_name,
    match_split,
    refuse_splits,
    summarise,
)
from ingest.storage.documents import read_lines

YEAR_FOLDER = re.compile(r"VOC20\d\d", re.IGNORECASE)
_CLASSES = [
    "background",
    "aeroplane",
    "bicycle",
    "bird",
    "boat",
    "bottle",
    "bus",
    "car",
    "cat",
    "chair",
    "cow",
    "diningtable",
    "dog",
    "horse",
    "motorbike",
    "person",
    "pottedplant",
    "sheep",
    "sofa",
    "train",
    "tvmonitor",
]


def _recognise(location: Location) -> Iterator[Reading]:
    location = location.find("VOCdevkit") or location
    if len(years := [name for name in location.folders if YEAR_FOLDER.fullmatch(name)]) > 1:
        message = f"{location.where} holds {summarise(years)}; open one of them"
        yield Reading("voc", Evidence.DESCRIPTION, "of its folders", partial(refuse, message))
        return
    location = location.find(*years) or location
    images, maps = location.find("JPEGImages"), location.find("SegmentationClass")
    lists = (maps and location.find("ImageSets/Segmentation")) or location.find("ImageSets/Main")
    if images and lists and (maps or location.request.label == ()):
        splits = [name for name in lists.text_files if is_split_name(name)]
        reason = f"{lists.where} lists its splits"
        opener = partial(_open, location, images, lists)
        yield Reading("voc", Evidence.DESCRIPTION, reason, opener, splits.copy)


FORMAT = Format(("voc",), _recognise)


def _open(root: Location, images: Location, lists: Location) -> Catalog:
    request, maps = root.request, root.find("SegmentationClass")
    classes = _CLASSES if maps and YEAR_FOLDER.fullmatch(root.name) else None
    if request.split is None:
        if maps and len(maps.images) < len(images.images) and request.label != ():
            refuse_splits(lists.text_files, root.where)
        return Pairing(request, images.path, maps.path if maps else None, classes).open()
    name = find_split(request.split, lists.text_files, lists.where)
    lines = read_lines(request.storage, lists.text_files[name], request.encoding)
    # SBD's longer lists give both paths on a line, and come with maps of their own.
    stems = {re.sub(r"^/?JPEGImages/(.*?)\.\w+ .*", r"\1", line) for line in lines}
    if "aug" in name.lower():
        maps = root.find("SegmentationClassAug") or maps
    has_maps = maps and not stems.isdisjoint(file.rpartition(".")[0] for file in maps.images)
    if not has_maps and (request.label == () or match_split("test", [name])):
        maps = None
    return Pairing(request, images.path, maps.path if maps else None, classes, listed=stems).open()
