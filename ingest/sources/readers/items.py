"""What the items of a user's dataset hold, as the values of an encoded block."""

import io
import json
import os
import sys
from collections.abc import Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import ExifTags, Image

from actors import blocks
from actors.blocks.failures import BadSample, check_size
from actors.codecs.label_maps import decode_label_map
from actors.kinds.schema import IMAGE, LABEL
from actors.process import memory
from ingest.sources.discovery.walk import IMAGE_EXTENSIONS
from ingest.storage import check_length

BYTES, TEXT = pa.large_binary(), pa.large_string()
_FILES = bytes | bytearray | memoryview
_AS_PNG = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def as_fields(item: Any) -> Mapping[str, Any]:
    if isinstance(item, Mapping) and not _is_file_record(item):
        return item
    if not isinstance(item, tuple | list):
        return {IMAGE: item}
    if len(item) not in (1, 2):
        raise BadSample(f"it has {len(item)} parts; give an (image, label) pair, or a dict")
    return dict(zip((IMAGE, LABEL), item, strict=False))


def bytes_in(value: Any) -> int:
    """Estimates how much memory an item takes."""
    if isinstance(value, str | Real | os.PathLike):
        return sys.getsizeof(value)
    if isinstance(value, Mapping | tuple | list):
        parts = value.values() if isinstance(value, Mapping) else value
        return sys.getsizeof(value) + sum(map(bytes_in, parts))
    if isinstance(value, Image.Image):
        return value.height * value.width * len(value.getbands())
    return max(int(getattr(value, "nbytes", 0)), sys.getsizeof(value))


def names_an_image(value: Any) -> bool:
    is_path = isinstance(value, str | os.PathLike)
    return is_path and os.path.splitext(value)[1].lower() in IMAGE_EXTENSIONS


def could_be_image(value: Any) -> bool:
    is_encoded = isinstance(value, _FILES) or _is_file_record(value) or names_an_image(value)
    return is_encoded or isinstance(value, Image.Image) or getattr(value, "ndim", 0) in (2, 3)


def is_surely_image(value: Any) -> bool:
    return isinstance(value, Image.Image) or _is_file_record(value)


def image_of(value: Any) -> np.ndarray:
    """Returns H,W,C pixels, or a file's bytes along one axis."""
    if (file := _file_of(value)) is not None:
        return np.frombuffer(file, np.uint8)
    if isinstance(value, Image.Image):
        return _from_pillow(value)
    pixels = _numbers(value)
    if pixels is None or pixels.ndim not in (2, 3):
        raise BadSample(
            "an image is a file's bytes or path, a PIL image, an H,W,C array or a C,H,W tensor, "
            f"not {_described(value)}"
        )
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    elif type(value).__module__.partition(".")[0] in ("torch", "torchvision"):
        pixels = pixels.transpose(1, 2, 0)
    check_size(*pixels.shape[:2])
    return pixels


def is_label_map(value: Any) -> bool:
    return could_be_image(value) and (not hasattr(value, "ndim") or _is_whole(np.asarray(value)))


def label_map_of(value: Any) -> np.ndarray:
    if (file := _file_of(value)) is not None:
        return decode_label_map(bytearray(file), exif=True)
    if isinstance(value, Image.Image):
        return decode_label_map(bytearray(_encoded(value)), exif=True)
    indices = _numbers(value)
    if indices is not None and indices.ndim == 3 and 1 in (indices.shape[0], indices.shape[2]):
        indices = indices[0] if indices.shape[0] == 1 else indices[..., 0]
    if indices is None or indices.ndim != 2 or not _is_whole(indices):
        raise BadSample(f"a label map is H,W integers, not {_described(value)}")
    return indices.view(np.uint8) if indices.dtype == bool else indices


def type_of(value: Any) -> pa.DataType:
    """Returns the type of the column that passes such values on."""
    if isinstance(value, str | _FILES):
        return TEXT if isinstance(value, str) else BYTES
    array = _numbers(value)
    if array is None or (isinstance(value, list) and not value):
        return blocks.JSON
    return blocks.ARRAYS if array.ndim else pa.from_numpy_dtype(array.dtype)


def fitted(name: str, value: Any, kind: pa.DataType) -> Any:
    """Converts a value to what a column of that type takes."""
    if kind == blocks.JSON:
        return json.dumps(value, default=_for_json)
    if kind in (TEXT, BYTES) and type_of(value) == kind:
        return value
    if (array := _numbers(value)) is not None and kind not in (TEXT, BYTES):
        if kind == blocks.ARRAYS:
            return array.astype(np.int64) if isinstance(value, list) and not value else array
        number = array.item() if array.ndim == 0 else None
        if isinstance(number, Real) and pa.types.is_floating(kind):
            return float(number)
        if isinstance(number, Integral) and isinstance(number, bool) >= pa.types.is_boolean(kind):
            return int(number) if pa.types.is_integer(kind) else number
    raise BadSample(f"its {name!r} is {_described(value)}, unlike the first sample's")


def _is_file_record(value: Any) -> bool:
    """Whether the value is Hugging Face's form of an image that is not decoded."""
    return isinstance(value, Mapping) and value.keys() == {"bytes", "path"}


def _file_of(value: Any) -> bytes | bytearray | memoryview | None:
    if _is_file_record(value):
        value = value["bytes"] or value["path"]
    if isinstance(value, str | os.PathLike):
        try:
            check_length(size := os.path.getsize(value))
            memory.will_read(size)
            return Path(value).read_bytes()
        except OSError as error:
            raise BadSample(f"cannot read {os.fspath(value)}: {error.strerror}") from None
    return value if isinstance(value, _FILES) else None


def _from_pillow(image: Image.Image) -> np.ndarray:
    check_size(image.height, image.width)
    try:
        if image.mode == "RGB" and image.getexif().get(ExifTags.Base.Orientation, 1) == 1:
            return np.asarray(image)
        return np.frombuffer(_encoded(image), np.uint8)
    except (OSError, ValueError) as error:
        raise BadSample(f"Pillow cannot read it: {error}") from None


def _encoded(image: Image.Image) -> bytes:
    """Encodes the image, so that it meets the same rules for modes and orientation as any file."""
    file, exif = io.BytesIO(), Image.Exif()
    exif[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
    if image.mode in _AS_PNG:
        image.save(file, "PNG", compress_level=0, exif=exif)
    else:
        image.save(file, "TIFF", compression="raw", exif=exif)
    return file.getvalue()


def _numbers(value: Any) -> np.ndarray | None:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        return None
    return array if array.dtype.kind in "biuf" else None


def _is_whole(array: np.ndarray) -> bool:
    return array.dtype.kind in "biu"


def _for_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _described(value: Any) -> str:
    return f"{value.dtype} {tuple(value.shape)}" if hasattr(value, "shape") else f"{value!r:.60}"
