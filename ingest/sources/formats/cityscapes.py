"""Cityscapes: `leftImg8bit/<split>/<city>/`, with several kinds of label map in `gtFine`."""

import posixpath
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ingest.sources.pairing import Pairing
from ingest.sources.places import Place
from ingest.sources.readings import Evidence, Format, Reading, refuse
from ingest.sources.splits import summarise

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


def _root_above(place: Place) -> Place | None:
    """Within leftImg8bit, the folders are cities and no classes."""
    above, name = posixpath.split(place.path)
    if place.given or place.is_split or place.is_wrapped:
        return None
    if name == "leftImg8bit":
        return Place(place.request, above)
    if posixpath.basename(above) == "leftImg8bit" and place.request.split is None:
        return Place(replace(place.request, split=name), posixpath.dirname(above))
    return None


def _recognise(place: Place) -> Iterator[Reading]:
    request = place.request
    if request.label != () and (root := _root_above(place)):
        place, request = root, root.request
    if not (images := place.find("leftImg8bit", "leftImg8bit_trainvaltest/leftImg8bit")):
        return
    folders = (place.find(way) for way in ("gtFine", "gtFine_trainvaltest/gtFine", "gtCoarse"))
    maps = next((folder.of_split for folder in folders if folder and folder.of_split), None)
    kind = request.label[0].rpartition("_")[2] if request.label else "labelIds"
    reason = f"it has leftImg8bit, and {kind} in {maps.where}" if maps else "it has leftImg8bit"
    if images.of_split:
        paths = images.of_split.path, maps.path if maps else None
        pairing = Pairing(request, *paths, _CLASSES.get(kind), suffix=kind)
        yield Reading("cityscapes", Evidence.DESCRIPTION, reason, pairing.open)
    else:
        splits = images.folders
        message = f"{place.where} holds the splits {summarise(splits)}; choose one with split="
        refusal = partial(refuse, message)
        yield Reading("cityscapes", Evidence.DESCRIPTION, reason, refusal, splits.copy)


FORMAT = Format(("cityscapes",), _recognise)
