"""Our equals of timm's transforms."""

import math
from typing import Any

from ingest import transforms as ours
from ingest.transforms.base import Transform
from ingest.transforms.foreign.forms import ImageForm, Nested, Rule, require, require_bytes
from ingest.transforms.foreign.from_torchvision import resampling
from ingest.transforms.policies import timm


def _each(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _resized_crop(piece: Any, held: ImageForm, nested: Nested) -> list[Transform]:
    crops: list[Transform] = [
        ours.RandomResizedCrop(piece.size, piece.scale, piece.ratio, **resampling(k, True, held))
        for k in _each(piece.interpolation)
    ]
    return crops if len(crops) == 1 else [ours.RandomChoice(crops)]


def _operation(piece: Any, held: ImageForm, nested: Nested) -> list[Transform]:
    require_bytes(held)
    require(piece.name in timm.NAMES, f"we have no equal of its operation {piece.name}")
    return [
        timm.AugmentOp(
            piece.name,
            piece.prob,
            (piece.magnitude, piece.magnitude_std, piece.magnitude_max or 10),
            (piece.hparams.get("translate_pct", 0.45), piece.hparams.get("translate_const", 0)),
            _each(piece.kwargs["resample"]),
            piece.kwargs["fillcolor"],
        )
    ]


def _rand_augment(piece: Any, held: ImageForm, nested: Nested) -> list[Transform]:
    if piece.choice_weights is None:
        return [ours.RandomChoice(nested(piece.ops))] * int(piece.num_layers)
    weights = [float(weight) for weight in piece.choice_weights]
    return [timm.SomeOf(nested(piece.ops), weights, piece.num_layers)]


def _auto_augment(piece: Any, held: ImageForm, nested: Nested) -> list[Transform]:
    return [ours.RandomChoice([ours.Compose(nested(some)) for some in piece.policy])]


def _erasing(piece: Any, held: ImageForm, nested: Nested) -> list[Transform]:
    require(piece.min_count == piece.max_count == 1, "ours erases one rectangle")
    require(not piece.rand_color, "ours does not draw one colour for the rectangle")
    require(held.is_normalised or not piece.per_pixel, "before Normalize, ours draws other values")
    scale = piece.min_area, piece.max_area
    ratio = [*map(math.exp, piece.log_aspect_ratio)]
    return [ours.RandomErasing(piece.probability, scale, ratio, "random" if piece.per_pixel else 0)]


RULES: dict[str, Rule] = {
    "AugmentOp": _operation,
    "AutoAugment": _auto_augment,
    "RandAugment": _rand_augment,
    "RandomErasing": _erasing,
    "RandomResizedCropAndInterpolation": _resized_crop,
}
