"""Roots of COCO, YOLO and Pascal VOC with boxes. Their folders must not be taken for classes."""

import logging
import re
from collections.abc import Iterator
from functools import partial

from ingest.sources.formats.folders import IMAGE_FOLDERS
from ingest.sources.places import Place
from ingest.sources.readings import Evidence, Format, Reading, refuse

_ANNOTATIONS = {
    "COCO": ("annotations", r"\.json$"),
    "YOLO": ("labels", r"\.txt$"),
    "Pascal VOC": ("annotations", r"\.xml$"),
}
_log = logging.getLogger("ingest")


def _recognise(place: Place) -> Iterator[Reading]:
    request = place.request
    if request.label == () or request.names_columns or request.classes:
        return
    for layout, (folder, ending) in _ANNOTATIONS.items():
        notes = place.find(folder)
        if not notes or notes.first_with_images or not _holds(notes, ending):
            continue
        if place.of_split:
            if place.of_split.images:
                _log.warning("%s: the annotations in %s are not read", place.where, notes.name)
            return
        splits = (place.below(name) for name in place.split_folders)
        images = place.find(*IMAGE_FOLDERS) or next((s for s in splits if s.images), None)
        if images and (images.images or images.split_folders or layout == "YOLO"):
            message = refusal(place, layout, images.of_split or images.first_with_images or images)
            reason = f"{notes.name!r} holds {layout}'s annotations"
            yield Reading("detection", Evidence.LAYOUT, reason, partial(refuse, message))
            return


FORMAT = Format((), _recognise)


def _holds(folder: Place, ending: str) -> bool:
    return any(re.search(ending, name, re.I) for place in folder.tree() for name in place.files)


def refusal(root: Place, layout: str, images: Place) -> str:
    return (
        f"{root.where} is laid out as {layout}'s detection data, whose annotations cannot be read "
        f"yet. For its images alone, open {images.where}, or pass label=False"
    )
