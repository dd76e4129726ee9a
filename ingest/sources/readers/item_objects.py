"""The objects in the items of a user's dataset, as torchvision, COCO and others name them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from actors.blocks.failures import BadSample
from actors.kinds.objects import BOX_LABELS, BOXES, CROWD, KEYPOINTS, MASKS
from actors.kinds.schema import LABEL
from ingest.errors import ConfigError
from ingest.sources.labels.annotations import BOX_FORMATS, MOST_SHARE, corners_of
from ingest.sources.labels.geometry import tv_tensor_type
from ingest.sources.request import Request

_KEYS = {
    BOXES: (BOXES, "bboxes", "bbox", "box"),
    BOX_LABELS: (
        *(BOX_LABELS, "labels", "class_labels", "category_ids", "category_id"),
        *("categories", "category", "classes", LABEL),
    ),
    CROWD: (CROWD, "iscrowd", "is_crowd"),
    MASKS: (MASKS,),
    KEYPOINTS: (KEYPOINTS,),
}
"""For each field of a batch, the keys that items have it under."""
_TV_TENSORS = {BOXES: "BoundingBoxes", MASKS: "Mask", KEYPOINTS: "KeyPoints"}
_AREA = "area"


@dataclass(frozen=True)
class ItemObjects:
    """Where the items keep their objects."""

    holder: str | None
    """The key that holds the objects, as a dict of arrays or a list of dicts, if there is one."""
    is_listed: bool
    keys: dict[str, str]
    """A map from the name in a batch to the key in the holder."""
    box_format: str = "xyxy"
    is_relative: bool = False
    classes: list[str] | None = None

    def flattened(self, item: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the item with its objects under a batch's names, in place of its own keys."""
        try:
            held = _by_key(item[self.holder], self.keys.values()) if self.holder else item
            found = {name: held[key] for name, key in self.keys.items()}
            found[BOXES] = self._corners(found[BOXES])
            found[BOX_LABELS] = self._ids(found.get(BOX_LABELS, np.zeros(len(found[BOXES]), int)))
            if KEYPOINTS in found:
                found[KEYPOINTS] = self._with_visibility(found[KEYPOINTS])
        except KeyError as error:
            raise BadSample(f"it lacks {error}, which the first sample has") from None
        except (TypeError, ValueError) as error:
            raise BadSample(f"its objects cannot be read: {error}") from None
        rest = {key: value for key, value in item.items() if key != self.holder}
        if not self.is_listed:
            # An area would be stale after a resize, and follows from the box or the mask.
            used = {*self.keys.values(), _AREA}
            rest = rest if self.holder else {}
            rest = {key: value for key, value in held.items() if key not in used} | rest
        return rest | found

    def _corners(self, boxes: Any) -> np.ndarray:
        form = _format_of(boxes) or self.box_format
        numbers = np.asarray(boxes, float)
        if form not in BOX_FORMATS or (numbers.size and numbers.shape[-1] != 4):
            raise ValueError(f"a box must be upright and have 4 numbers, not {numbers.shape[-1]}")
        corners = corners_of(numbers, form)
        if (backwards := (corners[:, 2:] < corners[:, :2]).any(1)).any():
            box = numbers.reshape(-1, 4)[backwards][0].tolist()
            raise ValueError(f"as {form!r}, the box {box} ends before it starts; pass box_format=")
        return corners

    def _ids(self, labels: Any) -> np.ndarray:
        values = np.asarray(labels)
        if values.dtype.kind != "U":
            return values
        if unknown := {*values.tolist()} - {*(self.classes or ())}:
            raise ValueError(f"the class {min(unknown)!r} is not in classes=")
        return np.array([*map((self.classes or []).index, values.tolist())])

    def _with_visibility(self, keypoints: Any) -> np.ndarray:
        points = np.asarray(keypoints, float)
        if self.is_listed and points.ndim == 2:  # COCO lists x, y and visibility end to end
            points = points.reshape(len(points), -1, 3)
        if points.shape[2:] == (2,):
            return np.dstack([points, np.full(points.shape[:2], 2)])
        return points


def objects_in(
    request: Request, where: str, first_items: Iterable[Mapping[str, Any]]
) -> ItemObjects | None:
    """Finds the items' boxes, reading until one has a box.

    It returns None unless their format is known.
    """
    found = None
    for item in first_items:
        holders = {None: item} | {key: value for key, value in item.items() if _is_holder(value)}
        for holder, value in holders.items():
            if located := _located(request, holder, value):
                found, boxes = located
                if (numbers := np.asarray(boxes)).size:
                    return _with_units(request, where, found, numbers)
        if not found and not any(isinstance(value, list) and not value for value in item.values()):
            break
    return found


def _is_holder(value: Any) -> bool:
    is_list = isinstance(value, list) and bool(value)
    return isinstance(value[0] if is_list else value, Mapping)


def _by_key(held: Any, keys: Iterable[str]) -> Mapping[str, Any]:
    return held if isinstance(held, Mapping) else {key: [one[key] for one in held] for key in keys}


def _format_of(boxes: Any) -> str | None:
    is_theirs = tv_tensor_type(boxes) == _TV_TENSORS[BOXES]
    return str(boxes.format.name).lower() if is_theirs else None


def _located(request: Request, holder: str | None, value: Any) -> tuple[ItemObjects, Any] | None:
    """Returns the objects in one holder, with its boxes."""
    is_listed = isinstance(value, list)
    held = _by_key(value, {*value[0]}.intersection(*value)) if is_listed else value
    keys: dict[str, Any] = {}
    for name, usual in _KEYS.items():
        typed = [key for key in held if tv_tensor_type(held[key]) == _TV_TENSORS.get(name, "")]
        fitting = [key for key in (*usual, *typed) if key in held]
        if name != BOXES:  # a class or a mask of the whole image is no object's
            has_own = [key for key in fitting if _has_one_each(name, held[key], held[keys[BOXES]])]
            fitting = [key for key in fitting if key in has_own or key == name]
        if fitting:
            keys[name] = fitting[0]
        elif name == BOXES:
            return None
    if is_listed and not request.keypoints:
        keys.pop(KEYPOINTS, None)
    usual_format = {
        ("boxes", BOX_LABELS): "xyxy",
        ("boxes", "labels"): "xyxy",  # as torchvision's detectors take them
        ("bbox", "category_id"): "xywh" if is_listed else None,  # as COCO has them
    }.get((keys[BOXES], keys.get(BOX_LABELS, "")))
    boxes, named = held[keys[BOXES]], {holder, keys[BOXES], BOXES}
    is_wanted = not request.columns or not named.isdisjoint(request.columns)
    if request.label is not None and keys.get(BOX_LABELS) != BOX_LABELS:
        is_wanted &= bool(request.label) and keys[BOXES] not in request.label
    if is_wanted and (form := _format_of(boxes) or request.box_format or usual_format):
        return ItemObjects(holder, is_listed, keys, form, classes=request.classes), boxes
    return None


def _has_one_each(name: str, value: Any, boxes: Any) -> bool:
    axes = 3 if name in (MASKS, KEYPOINTS) else 1
    is_sized = isinstance(value, list | tuple) or getattr(value, "ndim", 0) == axes
    return is_sized and hasattr(boxes, "__len__") and len(value) == len(boxes)


def _with_units(request: Request, where: str, found: ItemObjects, boxes: np.ndarray) -> ItemObjects:
    if boxes.dtype.kind != "f" or boxes.max() > MOST_SHARE or (boxes == boxes.round()).all():
        return found
    if not request.box_format or KEYPOINTS in found.keys:
        raise ConfigError(
            f"{where}: the box {boxes.ravel()[:4].round(3).tolist()} seems to be in shares of the "
            "image's sides. Give pixels, or if there are no keypoints, say what the numbers mean "
            f"with box_format=, one of {', '.join(map(repr, BOX_FORMATS))}"
        )
    return replace(found, is_relative=True)
