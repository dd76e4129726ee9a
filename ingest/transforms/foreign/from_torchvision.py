"""Our equals of torchvision's transforms, v1 and v2."""

import inspect
from typing import Any

import numpy as np

from ingest import transforms as ours
from ingest.transforms.base import Transform
from ingest.transforms.foreign.forms import (
    ImageForm,
    Nested,
    Rule,
    library_of,
    require,
    require_bytes,
)
from ingest.transforms.geometry.basic import PILLOW_KERNELS

COLOUR = (
    *("ColorJitter", "GaussianBlur", "Grayscale", "RandomAdjustSharpness", "RandomAutocontrast"),
    *("RandomEqualize", "RandomGrayscale", "RandomInvert", "RandomPosterize", "RandomSolarize"),
    *("GaussianNoise", "JPEG", "RGB", "RandomChannelPermutation", "RandomPhotometricDistort"),
)
_POLICIES = "AugMix", "AutoAugment", "RandAugment", "TrivialAugmentWide"
_GEOMETRY = (
    *("CenterCrop", "Pad", "RandomAffine", "RandomCrop", "RandomHorizontalFlip", "RandomRotation"),
    *("RandomResizedCrop", "RandomVerticalFlip", "Resize"),
    *("ElasticTransform", "RandomPerspective", "RandomResize"),
)
_DETECTION = "RandomIoUCrop", "RandomShortestSize", "RandomZoomOut", "ScaleJitter"


def _same(piece: Any, held: ImageForm, nested: Nested) -> list[Transform]:
    """Translates a transform of which we have the namesake, from its attributes."""
    name = type(piece).__name__
    is_v2 = library_of(type(piece)) == "v2"
    kind = getattr(ours, name)
    given = {n: getattr(piece, n) for n in inspect.signature(kind).parameters if hasattr(piece, n)}
    if name == "RandomIoUCrop":
        given["sampler_options"] = piece.options
    require(is_v2 or name != "ElasticTransform", "ours scales its shifts as that of v2 does")
    if name not in (*_GEOMETRY, *_DETECTION):
        require_bytes(held)
    if "antialias" in given:
        given |= resampling(given["interpolation"], given["antialias"], held)
    elif "interpolation" in given:
        given["interpolation"] = _kernel(given["interpolation"], held)
    if "fill" in given:
        given["fill"] = _fill(given["fill"], held, is_v2)
    if name == "RandomCrop" and is_v2 and piece.padding:
        left, right, top, bottom = piece.padding
        given["padding"] = left, top, right, bottom
    step = kind(**given)
    if is_v2 and hasattr(step, "label_floors"):
        step.label_floors = True
    return [step]


def _kernel(interpolation: Any, held: ImageForm) -> str:
    value = getattr(interpolation, "value", interpolation)
    name = PILLOW_KERNELS.get(value, value)
    require(name != "bicubic" or not held.floats, "on floats, bicubic overshoots where ours clips")
    return str(name)


def resampling(interpolation: Any, antialias: bool | None, held: ImageForm) -> dict[str, Any]:
    """Returns how to resize.

    Pillow always antialiases, and takes nearest neighbours at pixel centres.
    """
    kernel = _kernel(interpolation, held)
    is_pillow = held.form == "pil"
    return {
        "interpolation": "nearest-exact" if is_pillow and kernel == "nearest" else kernel,
        "antialias": is_pillow or bool(antialias),
    }


def _fill(fill: Any, held: ImageForm, is_v2: bool) -> Any:
    if isinstance(fill, dict):
        fill = _fill_of_images(fill, held)
        is_v2 = False
    values = np.ravel(0 if fill is None else fill)
    if values.any():
        require_bytes(held)
        require(not (values % 1).any(), "its fill is no whole number")
        require(not (is_v2 and held.has_label_map), "its fill goes into the label map too")
    return values.tolist()


def _fill_of_images(fills: dict[Any, Any], held: ImageForm) -> Any:
    """Picks the images' fill from a dict such as `{tv_tensors.Image: 128, "others": 0}`."""
    module = "PIL." if held.form == "pil" else "torchvision."
    own = [k for k in fills if getattr(k, "__name__", "") == "Image" and module in k.__module__]
    others = [value for kind, value in fills.items() if kind not in own]
    require(own and not any(map(np.any, others)), "its fill depends on the type of input")
    return fills[own[0]]


def _erasing(piece: Any, held: ImageForm, nested: Nested) -> list[Transform]:
    is_random = piece.value is None or isinstance(piece.value, str)
    require(not is_random or held.is_normalised, "before Normalize, ours draws other values")
    value = "random" if is_random else np.ravel(piece.value).astype(float)
    if not isinstance(value, str) and not held.is_normalised and value.any():
        value *= 255 if held.floats == "scaled" else 1
        is_byte = np.allclose(value, value.round().clip(0, 255))
        require(held.is_8_bit and is_byte, "before Normalize, ours writes only bytes")
        value = value.round()
    return [ours.RandomErasing(piece.p, piece.scale, piece.ratio, value)]  # type: ignore[arg-type]


def _sanitizing(piece: Any, held: ImageForm, nested: Nested) -> list[Transform]:
    return [ours.SanitizeBoundingBoxes(piece.min_size, piece.min_area)]


def _mixing(piece: Any, held: ImageForm, nested: Nested) -> list[Transform]:
    return [getattr(ours, type(piece).__name__)(alpha=piece.alpha, num_classes=piece.num_classes)]


def _each(container: Any, nested: Nested) -> list[Transform]:
    return [ours.Compose(nested([piece])) for piece in container.transforms]


RULES: dict[str, Rule] = {
    **dict.fromkeys((*COLOUR, *_POLICIES, *_GEOMETRY), _same),
    "CutMix": _mixing,
    "MixUp": _mixing,
    "Identity": lambda piece, held, nested: [],
    "ToPureTensor": lambda piece, held, nested: [],
    "RandomApply": lambda piece, _, nested: [ours.RandomApply(nested(piece.transforms), piece.p)],
    "RandomChoice": lambda piece, _, nested: [ours.RandomChoice(_each(piece, nested), piece.p)],
    "RandomOrder": lambda piece, _, nested: [ours.RandomOrder(_each(piece, nested))],
    "RandomErasing": _erasing,
    **dict.fromkeys(_DETECTION, _same),
    "SanitizeBoundingBoxes": _sanitizing,
    "ClampBoundingBoxes": lambda piece, held, nested: [],  # as after each of our steps
}
