"""Finds the fields that hold places in the image, so that none passes through a recipe stale."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

from actors.kinds.schema import Schema

_SHAPES = re.compile(
    r"(.*_)?(b?box(es)?|bndbox|key_?points?|kpts?|kps|landmarks?|joints|polygons?|contours?)"
    r"(_(xyxy|xywh|cxcywh|2d|\d+))?|points|rois|corners"
)
_COORDINATES = re.compile(
    r"(.*_)?([xy]_?(min|max|center|centre)|(min|max|center|centre)_?[xy]|b?box_[xywh]\d?)"
)
_X = re.compile(r"(?<=_)x$|^x(?=\d?$)")
_MASKS = re.compile(r"(.*_)?(masks?|segs?|segmentations?|seg(mentation)?_maps?|label_maps?|trimap)")


def _words(name: object) -> str:
    return re.sub(r"[\W_]+", "_", str(name).strip().lower())


def names_a_mask(name: str) -> bool:
    return bool(_MASKS.fullmatch(_words(name)))


def tv_tensor_type(value: Any) -> str | None:
    """Returns the name of the value's class, if it is one of torchvision's `tv_tensors`."""
    is_theirs = type(value).__module__.startswith("torchvision.tv_tensors")
    return type(value).__name__ if is_theirs else None


def is_geometry(name: object, value: Any, sides: Sequence[int] = ()) -> bool:
    """Whether a field holds places in the image, to judge by its name, type, content and size."""
    words, shape = _words(name), tuple(getattr(value, "shape", ()))
    if tv_tensor_type(value) in ("BoundingBoxes", "KeyPoints", "Mask"):
        return True
    if _COORDINATES.fullmatch(words) or (sides and tuple(sides) in (shape[:2], shape[-2:])):
        return True
    if isinstance(value, Real) or getattr(value, "ndim", None) == 0:
        return False
    if _SHAPES.fullmatch(words):
        return True
    if _MASKS.fullmatch(words):  # but neither a text's attention mask nor a path
        is_flat = isinstance(value, list) and bool(value) and isinstance(value[0], Real)
        return not (len(shape) == 1 or is_flat or isinstance(value, str) or "attention" in words)
    if isinstance(value, list) and not value:  # the first image may have no objects
        return words in ("objects", "annotations")
    if isinstance(value, Mapping):
        return any(is_geometry(key, inner, sides) for key, inner in value.items())
    return isinstance(value, list) and is_geometry(name, value[0], sides)


def is_x_of_a_point(name: str, names: Iterable[str]) -> bool:
    """Whether the name has a partner for y, as "nose_x" has in "nose_y"."""
    y, is_x = _X.subn("y", _words(name))
    return bool(is_x) and y in map(_words, names)


def with_unmovable(schema: Schema, names: Iterable[str]) -> Schema:
    """Marks those of these fields that do not follow the image."""
    plain = (name for name in names if name not in schema.followers)
    return Schema({**schema, **{name: replace(schema[name], is_unmovable=True) for name in plain}})
