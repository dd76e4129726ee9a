"""MDS's column encodings. A damaged value raises one of Python's own errors."""

import io
import struct
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from actors import blocks
from actors.blocks.failures import BadRecipe, check_size
from ingest.storage.documents import parse_json

PICTURES = ("jpeg", "png", "pil")
# Each list's pictures, and the bytes before their count.
LISTS = {
    **dict.fromkeys(("jpeg_array", "jpegarray"), ("jpeg", 0)),
    **{f"list[{name}]": (name, 4) for name in PICTURES},
}
# The dtypes, by the code with which an array starts if its encoding names none.
_DTYPES = {
    8: "uint8",
    9: "int8",
    16: "uint16",
    17: "int16",
    18: "float16",
    32: "uint32",
    33: "int32",
    34: "float32",
    64: "uint64",
    65: "int64",
    66: "float64",
}
_TYPES = {
    **dict.fromkeys(("bytes", *PICTURES), pa.large_binary()),
    **dict.fromkeys(("str", "str_decimal"), pa.large_string()),
    **dict.fromkeys(("int", "str_int"), pa.int64()),
    **{name: pa.from_numpy_dtype(np.dtype(name)) for name in _DTYPES.values()},
    "str_float": pa.float64(),
    **dict.fromkeys(LISTS, pa.large_list(pa.large_binary())),
    "json": blocks.JSON,
    "ndarray": blocks.ARRAYS,
}


def type_of(encoding: str) -> pa.DataType | None:
    name, *settings = encoding.split(":")
    if settings and (name != "ndarray" or settings[0] not in _DTYPES.values()):
        return None
    return _TYPES.get(name)


def may_be_picture(encoding: str) -> bool:
    return encoding in ("bytes", "ndarray") or encoding.startswith("ndarray:uint8")


def value(encoding: str, data: memoryview) -> Any:
    if encoding in PICTURES or encoding == "bytes":
        return picture(encoding, data)
    if encoding in LISTS:
        return [bytes(picture(LISTS[encoding][0], item)) for item in _items(encoding, data)]
    if encoding.startswith("ndarray"):
        return _array(encoding, data)
    if encoding == "int" or encoding in _DTYPES.values():
        return np.frombuffer(data, "int64" if encoding == "int" else encoding).item()
    text = str(data, "utf-8")
    if encoding == "json":
        parse_json(text)
    if encoding == "str_int":
        return int(np.int64(text))
    return float(text) if encoding == "str_float" else text


def picture(encoding: str, data: memoryview) -> memoryview:
    """Returns an image file.

    Raw pixels are wrapped as a TIFF, so that they travel like any other.
    """
    if encoding in LISTS:
        if len(items := _items(encoding, data)) != 1:
            raise BadRecipe(
                f"its {encoding} holds {len(items)} images, but a sample has one. Choose another "
                "column with image=; columns= gives a list's files as bytes"
            )
        return picture(LISTS[encoding][0], items[0])
    if encoding == "pil":
        if len(data) < 12:
            raise ValueError("its image has no header")
        width, height, letters = struct.unpack_from("<3I", data)
        check_size(height, width)
        mode = str(data[12 : 12 + letters], "ascii")
        pixels = data[12 + letters :]
        if len(pixels) * 8 < width * height:
            raise ValueError(f"{len(pixels)} bytes are no image of {width}×{height}")
        image = Image.frombytes(mode, (width, height), bytes(pixels))
    elif encoding.startswith("ndarray"):
        array = _array(encoding, data)
        image = Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
    else:
        return data
    wrapped = io.BytesIO()
    try:
        image.save(wrapped, "TIFF")
    except OSError as error:
        raise ValueError(error) from None
    return wrapped.getbuffer()


def _items(encoding: str, data: memoryview) -> list[memoryview]:
    """Splits a list, which has a count, each item's size, and then the items."""
    data = data[LISTS[encoding][1] :]
    sizes = np.frombuffer(data[4:], "<u4", np.frombuffer(data, "<u4", 1).item())
    edges = np.cumsum([4 + sizes.nbytes, *sizes.tolist()]).tolist()
    if edges[-1] != len(data):
        raise ValueError(f"its list takes {edges[-1]:,} bytes, but has {len(data):,}")
    return [data[start:end] for start, end in pairwise(edges)]


def _array(encoding: str, data: memoryview) -> np.ndarray:
    """Decodes an array.

    Its type and shape come before the values, unless the encoding's name has them.
    """
    _, dtype, shape = [*encoding.split(":"), "", ""][:3]
    if not dtype:
        dtype, data = _DTYPES[data[0]], data[1:]
    if shape:
        return np.frombuffer(data, dtype).reshape([int(side) for side in shape.split(",")])
    sides = np.frombuffer(data[1:], f"<u{1 << (data[0] & 3)}", data[0] >> 2)
    return np.frombuffer(data[1 + sides.nbytes :], dtype).reshape(sides.tolist())
