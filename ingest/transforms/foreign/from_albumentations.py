"""Our equals of albumentations' transforms. Each of theirs has a probability."""

from collections.abc import Callable, Iterator
from typing import Any

from actors import operations as op
from actors.blocks.failures import BadRecipe
from actors.operations import Canvas, Operation
from ingest import transforms as ours
from ingest.transforms.base import GeometryTransform, Size, Transform
from ingest.transforms.foreign.forms import ImageForm, Nested, Rule, require, require_bytes
from ingest.transforms.rng import Rng

_OPENCV_KERNELS: dict[int, op.Kernel] = {0: "nearest", 1: "bilinear", 2: "bicubic"}


class FlooredCenterCrop(GeometryTransform):
    """A centre crop that leaves an odd margin's extra pixel at the end.

    torchvision rounds to even.
    """

    def __init__(self, height: int, width: int) -> None:
        self.size = height, width

    @property
    def fixed_size(self) -> Size:
        return self.size

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        height, width = self.size
        if height > canvas.height or width > canvas.width:
            raise BadRecipe(
                f"CenterCrop cannot take {width}×{height} from {canvas.width}×{canvas.height}"
            )
        yield op.Crop((canvas.height - height) // 2, (canvas.width - width) // 2, height, width)


class RoundedResize(GeometryTransform):
    """Resizes the `side` (min or max) to `length`, and rounds the other.

    torchvision truncates it.
    """

    def __init__(self, side: Callable[..., int], length: int, interpolation: op.Kernel) -> None:
        self.side, self.length, self.interpolation = side, length, interpolation

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        scale = self.length / self.side(canvas.sides)
        height, width = (max(1, round(side * scale)) for side in canvas.sides)
        yield op.ResizeTo(height, width, self.interpolation, antialias=False, label_floors=True)


def _kernel(piece: Any, held: ImageForm) -> op.Kernel:
    is_usual = piece.interpolation in _OPENCV_KERNELS
    require(is_usual and not getattr(piece, "area_for_downscale", None), "we lack its kernel")
    require(not getattr(piece, "mask_interpolation", 0), "ours takes a label map's nearest pixel")
    return _OPENCV_KERNELS[piece.interpolation]


def _resize(piece: Any, held: ImageForm, nested: Nested) -> Transform:
    step = ours.Resize((piece.height, piece.width), _kernel(piece, held), antialias=False)
    step.label_floors = True
    return step


def _resized_crop(piece: Any, held: ImageForm, nested: Nested) -> Transform:
    step = ours.RandomResizedCrop(piece.size, piece.scale, piece.ratio, _kernel(piece, held), False)
    step.label_floors = True
    return step


def _max_size(piece: Any, held: ImageForm, nested: Nested) -> Transform:
    require(isinstance(piece.max_size, int), "ours takes one max_size")
    side = min if type(piece).__name__ == "SmallestMaxSize" else max
    return RoundedResize(side, piece.max_size, _kernel(piece, held))


def _crop(piece: Any, held: ImageForm, nested: Nested) -> Transform:
    require(not getattr(piece, "pad_if_needed", False), "ours pads in another way")
    if type(piece).__name__ == "CenterCrop":
        return FlooredCenterCrop(piece.height, piece.width)
    return ours.RandomCrop((piece.height, piece.width))


def _jitter(piece: Any, held: ImageForm, nested: Nested) -> Transform:
    require_bytes(held)
    return ours.ColorJitter(piece.brightness, piece.contrast, piece.saturation, piece.hue)


def _one_of(piece: Any, held: ImageForm, nested: Nested) -> Transform:
    """Translates `OneOf`. Its pieces' probabilities are weights, and the chosen one runs."""
    steps = nested(piece.transforms)
    is_each_one = len(steps) == len(piece.transforms)
    require(is_each_one, "it holds a Compose")
    sure = [ours.Compose(s.transforms) if type(s) is ours.RandomApply else s for s in steps]
    return ours.RandomChoice(sure, piece.transforms_ps)


def _sequence(piece: Any, held: ImageForm, nested: Nested) -> Transform:
    require(not getattr(piece, "processors", None), "it expects boxes or keypoints")
    return ours.Compose(nested(piece.transforms))


def _sometimes(make: Callable[[Any, ImageForm, Nested], Transform]) -> Rule:
    def rule(piece: Any, held: ImageForm, nested: Nested) -> list[Transform]:
        step = make(piece, held, nested)
        return [step if piece.p >= 1 else ours.RandomApply([step], piece.p)]

    return rule


RULES: dict[str, Rule] = {
    "CenterCrop": _sometimes(_crop),
    "ColorJitter": _sometimes(_jitter),
    "Compose": _sometimes(_sequence),
    "HorizontalFlip": _sometimes(lambda *_: ours.RandomHorizontalFlip(1)),
    "LongestMaxSize": _sometimes(_max_size),
    "OneOf": _sometimes(_one_of),
    "RandomCrop": _sometimes(_crop),
    "RandomResizedCrop": _sometimes(_resized_crop),
    "Resize": _sometimes(_resize),
    "Sequential": _sometimes(_sequence),
    "SmallestMaxSize": _sometimes(_max_size),
    "VerticalFlip": _sometimes(lambda *_: ours.RandomVerticalFlip(1)),
}
