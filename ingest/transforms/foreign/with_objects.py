"""Calls an albumentations `Compose` that has `bbox_params` or `keypoint_params`.

Each box and keypoint goes through with its number in an extra column, so that the other fields can
follow whatever the transforms drop or repeat.
"""

from typing import Any

import numpy as np

from actors.kinds.objects import BOX_LABELS, BOXES, CROWD, KEYPOINTS, MASKS
from actors.kinds.schema import LABEL

_THEIR_NAMES = {BOXES: "bboxes", KEYPOINTS: "keypoints"}
_THEIR_ARGUMENTS = {BOXES: "bbox_params", KEYPOINTS: "keypoint_params"}
FIELDS = BOXES, BOX_LABELS, CROWD, MASKS, KEYPOINTS


def expects_objects(piece: Any) -> bool:
    return hasattr(piece, "transforms") and bool(getattr(piece, "processors", None))


def lacking_arguments(piece: Any, fields: list[str]) -> list[str]:
    """Returns the arguments that a `Compose` would need to move these fields."""
    has = piece.processors if expects_objects(piece) else ()
    return [_THEIR_ARGUMENTS[n] for n in _THEIR_NAMES if n in fields and _THEIR_NAMES[n] not in has]


def call(compose: Any, image: np.ndarray, fields: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Calls the `Compose`, and returns the image and the fields: objects, a label map or none."""
    boxes = fields.get(BOXES, np.empty((0, 4)))
    points = fields.get(KEYPOINTS, np.empty((0, 0, 3))).reshape(-1, 3)
    given = {"mask": fields[LABEL]} if LABEL in fields else {}
    if len(fields.get(MASKS, ())):
        given["masks"] = fields[MASKS].view(np.uint8)
    forms = {name: processor.params.format for name, processor in compose.processors.items()}
    for name, processor in compose.processors.items():
        if name == "bboxes":
            numbers = np.arange(len(boxes))
            values = _their_boxes(boxes, forms[name], image.shape)
        else:
            numbers = np.flatnonzero(points[:, 2])
            # A point on the far edge is inside for us, but not for them.
            places = points[numbers, :2].clip(0, np.subtract(image.shape[1::-1], 0.01))
            values = np.zeros((len(numbers), len(forms[name])))
            values[:, [forms[name].index(axis) for axis in "xy"]] = places
        given[name] = np.column_stack([values, numbers]).astype(np.float32)
        given |= {field: numbers.tolist() for field in processor.params.label_fields or ()}
    made = compose(image=image, **given)
    shape = (
        made["image"].shape if isinstance(made["image"], np.ndarray) else made["image"].shape[-2:]
    )
    found = fields | ({LABEL: np.asarray(made["mask"])} if "mask" in given else {})
    if MASKS in fields:
        masks = np.asarray(made.get("masks", ())).reshape(len(boxes), *shape[:2])
        found[MASKS] = masks.astype(bool)
    if KEYPOINTS in fields and "keypoints" in forms:
        # Backwards, so that a point prevails over its copies in a mirrored border.
        rows = _rows(made["keypoints"], len(forms["keypoints"]))[::-1]
        moved = np.zeros_like(points)
        numbers = rows[:, -1].astype(int)
        places = rows[:, [forms["keypoints"].index(axis) for axis in "xy"]]
        is_inside = ((places >= 0) & (places <= shape[1::-1])).all(1)
        moved[numbers[is_inside]] = np.column_stack([places, points[numbers, 2]])[is_inside]
        found[KEYPOINTS] = moved.reshape(fields[KEYPOINTS].shape)
    if BOXES in fields and "bboxes" in forms:
        rows = _rows(made["bboxes"], 4)
        found |= {name: found[name][rows[:, -1].astype(int)] for name in FIELDS if name in found}
        # Their float32 shares of the sides leave noise on whole pixels.
        found[BOXES] = _our_boxes(rows[:, :4], forms["bboxes"], shape).round(3)
    return made["image"], found


def _rows(values: Any, numbers: int) -> np.ndarray:
    return np.array(values, float) if len(values) else np.empty((0, numbers + 1))


def _units(form: str, shape: tuple[int, ...]) -> np.ndarray:
    return np.tile(shape[1::-1] if form in ("yolo", "albumentations") else (1, 1), 2)


def _their_boxes(corners: np.ndarray, form: str, shape: tuple[int, ...]) -> np.ndarray:
    starts, ends = np.hsplit(corners / _units(form, shape), 2)
    first = (starts + ends) / 2 if form == "yolo" else starts
    return np.hstack([first, ends - starts if form in ("yolo", "coco") else ends])


def _our_boxes(numbers: np.ndarray, form: str, shape: tuple[int, ...]) -> np.ndarray:
    first, second = np.hsplit(numbers * _units(form, shape), 2)
    starts = first - second / 2 if form == "yolo" else first
    return np.hstack([starts, starts + second if form in ("yolo", "coco") else second])
