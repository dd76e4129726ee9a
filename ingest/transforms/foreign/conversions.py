"""Transforms that change an image's type. Ours need none, so only their `ImageForm` changes."""

from dataclasses import replace
from typing import Any

from ingest.transforms.foreign.forms import ImageForm, library_of, require
from ingest.transforms.normalize import FLOAT_DTYPES, Normalize, dtype_name

FROM_PIL = "MaybePILToTensor", "MaybeToTensor", "PILToTensor", "ToImage", "ToTensor"
FROM_TENSOR = "ConvertImageDtype", "ToDtype", "ToPILImage"
NAMES = (*FROM_PIL, *FROM_TENSOR, "ToTensorV2")


def converted(piece: Any, held: ImageForm) -> ImageForm:
    name, tensor = type(piece).__name__, replace(held, form="tensor")
    if name == "ToPILImage":
        is_plain = held.is_8_bit and held.floats != "unscaled" and not held.is_normalised
        require(is_plain and piece.mode in (None, "RGB"), "it may change the pixels")
        return replace(held, form="pil", floats=None, float_dtype="float32")
    if name == "ToTensor" and library_of(type(piece)) == "timm":
        return _as_type(dtype_for_images(piece), False, tensor)
    if name == "ToTensor" or (name == "MaybeToTensor" and held.form != "tensor"):
        return _as_type("float32", True, tensor)
    if name in ("ConvertImageDtype", "ToDtype"):
        if held.form == "pil" and library_of(type(piece)) == "v2":
            return held  # v2 lets a PIL image pass
        return _as_type(dtype_for_images(piece), getattr(piece, "scale", True), tensor)
    return tensor


def dtype_for_images(piece: Any) -> str:
    """Returns the name of the type that a conversion gives to images."""
    dtype = getattr(piece, "dtype", "float32")
    if isinstance(dtype, dict):
        by_name = {getattr(kind, "__name__", kind): value for kind, value in dtype.items()}
        dtype = by_name.get("Image", by_name.get("Tensor", by_name.get("others")))
    return dtype_name(dtype)


def _as_type(dtype: str, scales: bool, held: ImageForm) -> ImageForm:
    if dtype in FLOAT_DTYPES:
        is_float = held.floats or held.is_normalised
        held = replace(held, float_dtype=dtype)
        return held if is_float else replace(held, floats="scaled" if scales else "unscaled")
    is_byte = held.is_8_bit and not held.floats and not held.is_normalised
    require(dtype == "uint8" and is_byte, f"ours makes floats, not {dtype}")
    return held


def normalize(piece: Any, held: ImageForm) -> Normalize:
    if library_of(type(piece)) == "albumentations":
        require(piece.normalization == "standard" and piece.p >= 1, "ours has one mean and std")
        require(not held.floats, "it follows a conversion to floats")
        return Normalize(piece.mean, piece.std, max_value=piece.max_pixel_value)
    return Normalize(piece.mean, piece.std, max_value=1 if held.floats == "unscaled" else None)


def to_floats(held: ImageForm) -> Normalize:
    """Returns the step that makes a postponed conversion to floats, if no `Normalize` came."""
    return Normalize([0], [1], max_value=1 if held.floats == "unscaled" else None)
