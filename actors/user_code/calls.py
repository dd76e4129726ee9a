"""Calls the user's own function on a sample, and checks that its result can travel."""

import traceback
from collections.abc import Mapping
from typing import Any

import numpy as np

from actors.blocks import BOOKKEEPING
from actors.blocks.failures import BadRecipe, BadSample, RowFailure
from actors.kinds import Media
from actors.operations import Sides, UserFunction

_NOT_THE_USERS = BOOKKEEPING | {"index", "mask"}
_MOST_COLOUR_CHANNELS = 4


def failure(name: str, error: BaseException) -> BadSample:
    """Describes an exception just caught from the user's code: one line, and then the traceback."""
    own = error.__traceback__ and (error.__traceback__.tb_next or error.__traceback__)
    where = traceback.extract_tb(own)[-1]
    message = " ".join(str(error).split())
    return BadSample(
        f"{name} raised {type(error).__name__}: {message} ({where.filename}, line {where.lineno})\n"
        + "".join(traceback.format_exception(type(error), error, own)).rstrip()
    )


def call(
    operation: UserFunction, kind: Media, image: np.ndarray, fields: dict[str, Any]
) -> np.ndarray:
    """Returns the new image, and puts the other results into `fields`."""
    try:
        result = operation.function({**fields, "image": image})
    except RowFailure:
        raise
    except Exception as error:
        raise failure(operation.name, error) from None
    if not isinstance(result, Mapping) or "image" not in result:
        raise BadRecipe(f"Map must return a dict with 'image', not {result!r:.60}")
    for name, value in result.items():
        if name == "image" or (name == "index" and np.array_equal(value, fields["index"])):
            continue
        if not isinstance(name, str) or name in _NOT_THE_USERS:
            raise BadRecipe(f"Map cannot set {name!r}; choose another name")
        untouched = name in fields and value is fields[name]
        fields[name] = value if untouched or isinstance(value, str | bytes) else _array(name, value)
    new = _array("image", result["image"])
    if new.ndim == 2 == kind.dimensions:
        new = new[..., None]
    if new.ndim != kind.dimensions + 1 or not new.size:
        raise BadRecipe(
            f"{operation.name} must return 'image' as {kind.axes}, not with the shape {new.shape}"
        )
    if not operation.is_foreign and kind.dimensions and has_channels_first(new.shape, image.shape):
        new = np.moveaxis(new, 0, -1)
    # A copy, since later operations write in place and the function may keep its array.
    return np.array(new, order="C")


def has_channels_first(shape: Sides, given: Sides) -> bool:
    """Whether a function has put the channels first, given the shape of its channels-last input."""

    def are_channels(count: int) -> bool:
        return count == given[-1] or count <= _MOST_COLOUR_CHANNELS

    if shape[:-1] == given[:-1]:
        return False
    return shape[1:] == given[:-1] or (are_channels(shape[0]) and not are_channels(shape[-1]))


def _array(name: str, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        array = None
    if array is None or array.dtype.kind not in "biuf":
        raise BadRecipe(f"Map returned {value!r:.60} as {name!r}; use numbers, arrays or text")
    return array
