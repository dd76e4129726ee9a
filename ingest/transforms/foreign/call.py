"""Calls other libraries' transforms as they are written, each on the type that it expects."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from PIL import Image

from actors.blocks.failures import BadRecipe
from actors.kinds.schema import IMAGE, LABEL, Schema
from actors.operations import Canvas, Operation, UserFunction, levels
from actors.user_code import calls
from ingest.errors import ConfigError
from ingest.transforms.foreign import conversions, from_torchvision, with_objects
from ingest.transforms.foreign.forms import ImageForm, descends_from, family_of, library_of, name_of
from ingest.transforms.map import UserStep
from ingest.transforms.normalize import dtype_name
from ingest.transforms.rng import Rng

_IN_PLACE = {
    *from_torchvision.COLOUR,
    *conversions.NAMES,
    *("Identity", "LinearTransformation", "Normalize", "RandomErasing", "ToPureTensor"),
}
_CONTAINERS = "Compose", "OneOf", "RandomApply", "RandomChoice", "RandomOrder", "Sequential"
_RANDOM_WORDS = "Aug", "Dropout", "Elastic", "Jitter", "Noise", "OneOf", "Rand"
_V2_WITHOUT_MASKS = "AugMix", "AutoAugment", "Lambda", "RandAugment", "TrivialAugmentWide"


def _inner(piece: Any) -> Sequence[Any] | None:
    is_container = library_of(type(piece)) and type(piece).__name__ in _CONTAINERS
    return piece.transforms if is_container else None


def _leaves_pixels_in_place(piece: Any) -> bool:
    if (inner := _inner(piece)) is not None:
        return all(map(_leaves_pixels_in_place, inner))
    is_known = library_of(type(piece)) and type(piece).__name__ in _IN_PLACE
    return bool(is_known) or descends_from(piece, "ImageOnlyTransform")


def _is_random(piece: Any) -> bool:
    """Whether a piece is known to be random. The user's own code counts as not random."""
    if family_of(piece) is None:
        return False
    name, p = type(piece).__name__, getattr(piece, "p", 1)
    is_sometimes = isinstance(p, float) and 0 < p < 1
    is_named = any(word in name for word in _RANDOM_WORDS)
    return is_sometimes or is_named or any(map(_is_random, _inner(piece) or ()))


def _takes_label_maps(piece: Any) -> bool:
    if family_of(piece) == "v2":
        is_refused = any(descends_from(piece, name) for name in _V2_WITHOUT_MASKS)
        return not is_refused and all(map(_takes_label_maps, _inner(piece) or ()))
    return family_of(piece) == "albumentations"


class ForeignCall(UserStep):
    """Calls foreign transforms in a row, so that each gets just what the one before it returned."""

    def __init__(self, pieces: Sequence[Any], held: ImageForm) -> None:
        self.pieces, self._held = tuple(pieces), held
        self._followers: list[str] = []
        """The label map or the objects' fields, which go through the transforms too."""
        self.final_dtype = "float32"
        """The type that the recipe's floats are converted to at its end."""

    @property
    def is_random(self) -> bool:
        return any(map(_is_random, self.pieces))

    def _user_code(self) -> object:
        return self.pieces

    def bound(self, schema: Schema, classes: int) -> Self:
        placed = [*schema.followers, *schema.unmovable]
        objects = [name for name in with_objects.FIELDS if name in schema.followers]
        for piece in self.pieces:
            if not placed or _leaves_pixels_in_place(piece):
                continue
            if family_of(piece) == "albumentations" and objects and {*placed} == {*objects}:
                if lacking := with_objects.lacking_arguments(piece, objects):
                    raise ConfigError(
                        f"{name_of(piece)} may move pixels, and {', '.join(placed)} could not "
                        f"follow. Put it in a Compose with {' and '.join(lacking)}"
                    )
                continue
            if not schema.has_label_maps or len(placed) > 1:
                raise ConfigError(
                    f"{name_of(piece)} may move pixels, and {', '.join(placed)} could "
                    "not follow. Use one of ingest.transforms, or a Map that moves them all"
                )
            if not _takes_label_maps(piece):
                raise ConfigError(
                    f"{name_of(piece)} may move pixels, and takes no label map. Use one of "
                    "ingest.transforms, torchvision v2 or albumentations, or call it in a Map"
                )
        bound = type(self)(self.pieces, self._held)
        takes_objects = any(map(with_objects.expects_objects, self.pieces))
        maps = [LABEL] if schema.has_label_maps else []
        bound._followers = maps + objects if takes_objects else maps
        bound.final_dtype = self.final_dtype
        return bound

    def draw(self, canvas: Canvas, rng: Rng) -> Iterator[Operation]:
        name = " + ".join(map(name_of, self.pieces))
        yield UserFunction(partial(self._call, rng.key()), name, is_foreign=True)

    def _call(self, key: int, sample: dict[str, Any]) -> dict[str, Any]:
        image = self._given(sample[IMAGE])
        fields = {name: sample[name] for name in self._followers}
        with self._seeded(key):
            for piece in self.pieces:
                try:
                    image, fields = _through(piece, image, fields)
                except Exception as error:
                    raise calls.failure(name_of(piece), error) from None
        pixels = _pixels(image, sample[IMAGE].shape, name_of(self.pieces[-1]), self.final_dtype)
        return {IMAGE: pixels, **fields}

    def _given(self, pixels: np.ndarray) -> Any:
        held = self._held
        if held.floats:
            white = levels.white_of(pixels.dtype) if held.floats == "scaled" else None
            pixels = np.divide(pixels, white or 1, dtype=np.float32)
        if held.form == "array":
            return pixels
        if held.form == "pil" and pixels.dtype == np.uint8 and pixels.shape[2] <= 4:
            return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        from ingest.transforms.foreign import tensors

        return tensors.channels_first(pixels, held.float_dtype)


def _through(piece: Any, image: Any, fields: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    moves = LABEL in fields and not _leaves_pixels_in_place(piece)
    if family_of(piece) == "albumentations":
        if with_objects.expects_objects(piece):
            return with_objects.call(piece, image, fields)
        result = piece(image=image, mask=fields[LABEL]) if moves else piece(image=image)
        return result["image"], {**fields, LABEL: np.asarray(result["mask"])} if moves else fields
    if not moves:
        return piece(image), fields
    from ingest.transforms.foreign import tensors

    image, labels = tensors.with_mask(piece, image, fields[LABEL])
    return image, {**fields, LABEL: labels}


def _pixels(image: Any, given: tuple[int, ...], name: str, final_dtype: str) -> np.ndarray:
    if isinstance(image, Image.Image):
        return np.asarray(image.convert({"1": "L", "P": "RGB"}.get(image.mode, image.mode)))
    if getattr(image, "ndim", 0) not in (2, 3):
        what = tuple(image.shape) if hasattr(image, "shape") else f"a {type(image).__name__}"
        raise BadRecipe(f"{name} returned {what}, not one image; for several, use Views")
    is_tensor, pixels = not isinstance(image, np.ndarray), image
    if is_tensor:
        dtype = dtype_name(image.dtype)
        if dtype == "bfloat16" != final_dtype:
            raise BadRecipe(
                f"{name} returned bfloat16, but the recipe ends in {final_dtype}; "
                "end it with v2.ToDtype(torch.bfloat16)"
            )
        pixels = (image.float() if dtype == final_dtype else image).numpy(force=True)
    if pixels.ndim == 3 and (is_tensor or calls.has_channels_first(pixels.shape, given)):
        return np.moveaxis(pixels, 0, -1)
    return np.asarray(pixels)
