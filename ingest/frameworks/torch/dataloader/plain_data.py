"""Turns the values in a saved state into JSON data, which `torch.load` reads without pickles."""

import base64
import copy
import io
from collections import deque
from typing import Any

import msgspec
import numpy as np
import torch
import xxhash

SCALARS = bool, int, float, str, type(None)
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset, deque)}
_PLAIN: Any = (*SCALARS, *_COLLECTIONS.values(), list, dict, np.ndarray, np.generic, torch.Tensor)


def encode(value: Any) -> Any:
    """Returns a copy as JSON data. An object of any other type is copied as it is."""
    kind = type(value)
    if kind in SCALARS:
        return value
    if kind is list:
        return [part if type(part) is int else encode(part) for part in value]
    if kind in _COLLECTIONS.values():
        return {kind.__name__: encode([*value])}
    if isinstance(value, dict):
        return {"dict": [[encode(key), encode(part)] for key, part in value.items()]}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if kind is torch.Tensor and value.is_cpu and value.dtype != torch.bfloat16:
        return {"tensor": encode(value.detach().numpy())}
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        np.save(file := io.BytesIO(), value)
        return {"array" if isinstance(value, np.ndarray) else "number": encode(file.getvalue())}
    return {"object": copy.deepcopy(value)}


def decode(data: Any) -> Any:
    """Returns the value that `encode` was given."""
    if isinstance(data, list):
        return [part if type(part) is int else decode(part) for part in data]
    if not isinstance(data, dict):
        return data
    ((tag, content),) = data.items()
    if tag == "object":
        return copy.deepcopy(content)
    if tag in ("array", "number"):
        array = np.load(io.BytesIO(decode(content)))
        return array if tag == "array" else array[()]
    makers = {**_COLLECTIONS, "dict": dict, "bytes": base64.b64decode, "tensor": torch.from_numpy}
    return makers[tag](decode(content))


def digest(value: Any) -> str | None:
    """Returns a hash of numbers, text, arrays and containers of those, or else None."""
    if not isinstance(value, _PLAIN):
        return None
    try:
        return xxhash.xxh3_64_hexdigest(msgspec.msgpack.encode(value, enc_hook=_hashable))
    except (TypeError, ValueError, OverflowError, RecursionError):
        return None


def _hashable(value: Any) -> Any:
    if isinstance(value, deque):
        return [*value]
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, torch.Tensor):
        return value.detach().numpy()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.shape, xxhash.xxh3_64_intdigest(value.ravel().view(np.uint8).data)
    raise TypeError(type(value))
