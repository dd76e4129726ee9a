"""Cityscapes: `leftImg8bit/<split>/<city>/`, with several kinds of label map in `gtFine`."""

import posixpath
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ingest.sources.discovery.location import Location
from ingest.sources.discovery.readings import Evidence, Format, Reading
from ingest.sources.formats.segmentation.matcher import Pairing
from ingest.sources.split_names import refuse_splits

_IDS = [
    "unlabeled",
    "ego vehicle",
    "rectification border",
    "out of roi",
    "static",
    "dynamic",
    "ground",
    "road",
    "sidewalk",
    "parking",
    "rail track",
    "building",
    "wall",
    "fence",
    "guard rail",
    "bridge",
    "tunnel",
    "pole",
    "polegroup",
    "traffic light",
    "traffic sign",
    "vegetation",
    "terrain",
    "sky",
    "person",
    "rider",
    "car",
    "truck",
    "bus",
    "caravan",
    "trailer",
    "train",
    "motorcycle",
    "bicycle",
]
_EVALUATED = (7, 8, 11, 12, 13, 17, *range(19, 29), 31, 32, 33)
_CLASSES = {"labelIds": _IDS, "labelTrainIds": [_IDS[label] for label in _EVALUATED]}


def _root_above(location: Location) -> Location | None:
    """Finds the dataset's root from within leftImg8bit, whose folders are cities and no classes."""
    above, name = posixpath.split(location.path)
    if location.given or location.is_split or location.is_wrapped:
        return None
    if name == "leftImg8bit":
        return Location(location.request, above)
    if posixpath.basename(above) == "leftImg8bit" and location.request.split is None:
        return Location(replace(location.request, split=name), posixpath.dirname(above))
    return None


def _recognise(location: Location) -> Iterator[Reading]:
    request = location.request
    if request.label != () and (root := _root_above(location)):
        location, request = root, root.request
    if not (images := location.find("leftImg8bit", "leftImg8bit_trainvaltest/leftImg8bit")):
        return
    folders = (location.find(way) for way in ("gtFine", "gtFine_trainvaltest/gtFine", "gtCoarse"))
    maps = next((folder.of_split for folder in folders if folder and folder.of_split), None)
    kind = request.label[0].rpartition("_")[2] if request.label else "labelIds"
    reason = f"it has leftImg8bit, and {kind} in {maps.where}" if maps else "it has leftImg8bit"
    if images.of_split:
        paths = images.of_split.path, maps.path if maps else None
        pairing = Pairing(request, *paths, _CLASSES.get(kind), suffix=kind)
        yield Reading("cityscapes", Evidence.DESCRIPTION, reason, pairing.open)
    else:
        refusal = partial(refuse_splits, images.folders, location.where)
        yield Reading("cityscapes", Evidence.DESCRIPTION, reason, refusal, images.folders.copy)


FORMAT = Format(("cityscapes",), _recognise)
