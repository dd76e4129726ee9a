"""Calls the user's own function on a sample, and checks that its result can travel."""

import traceback
from collections.abc import Mapping
from typing import Any

import numpy as np

from actors.blocks import BOOKKEEPING
from actors.failures import BadRecipe, BadSample
from actors.kinds import Leading
from actors.operations import UserFunction

_NOT_THE_USERS = BOOKKEEPING | {"index", "mask"}


def call(
    operation: UserFunction, kind: Leading, image: np.ndarray, fields: dict[str, Any]
) -> np.ndarray:
    """Returns the new image, and puts the other results into `fields`."""
    try:
        result = operation.function({**fields, "image": image})
    except Exception as error:
        where = traceback.extract_tb(error.__traceback__)[-1]
        raise BadSample(
            f"Map raised {type(error).__name__}: {error} ({where.filename}, line {where.lineno})"
        ) from None
    if not isinstance(result, Mapping) or "image" not in result:
        raise BadRecipe(f"Map must return a dict with 'image', not {result!r:.60}")
    for name, value in result.items():
        if name == "image" or (name == "index" and np.array_equal(value, fields["index"])):
            continue
        if not isinstance(name, str) or name in _NOT_THE_USERS:
            raise BadRecipe(f"Map cannot set {name!r}; choose another name")
        untouched = name in fields and value is fields[name]
        fields[name] = value if untouched or isinstance(value, str | bytes) else _array(name, value)
    image = _array("image", result["image"])
    if image.ndim == 2 == kind.dimensions:
        image = image[..., None]
    if image.ndim != kind.dimensions + 1 or not image.size:
        raise BadRecipe(f"Map must return 'image' as {kind.axes}, not with the shape {image.shape}")
    # A copy, since later operations write in place and the function may keep its array.
    return np.array(image, order="C")


def _array(name: str, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        array = None
    if array is None or array.dtype.kind not in "biuf":
        raise BadRecipe(f"Map returned {value!r:.60} as {name!r}; use numbers, arrays or text")
    return array
