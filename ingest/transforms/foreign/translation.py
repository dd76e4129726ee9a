"""Goes along a chain of transforms, and follows what type of image it would hold."""

import copy
import inspect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from ingest import transforms as ours
from ingest.errors import ConfigError
from ingest.transforms.base import TrainerTransform, Transform, all_steps, any_foreign, flattened
from ingest.transforms.foreign import conversions, from_albumentations, from_timm, from_torchvision
from ingest.transforms.foreign.call import ForeignCall
from ingest.transforms.foreign.forms import (
    Form,
    ImageForm,
    NoEquivalent,
    descends_from,
    family_of,
    library_of,
    name_of,
    require,
)
from ingest.transforms.normalize import FLOAT_DTYPES, ConvertFloats

_RULES = {
    "v1": from_torchvision.RULES,
    "v2": from_torchvision.RULES,
    "timm": from_timm.RULES,
    "albumentations": from_albumentations.RULES,
}
_ONLY_FOR_TENSORS = "GaussianNoise", "LinearTransformation", "Normalize", "RandomErasing"
_MAY_RETURN_ANYTHING = "FiveCrop", "Lambda", "RandomApply", "RandomChoice", "RandomOrder", "TenCrop"


class Untranslated(NamedTuple):
    name: str
    reason: str

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"


@dataclass(frozen=True)
class Translation:
    steps: tuple[Transform, ...]
    """The steps for a `Recipe`, among them those that call the untranslated pieces."""
    untranslated: tuple[Untranslated, ...]
    returns: Form | None
    """What the transform as written gives, if that is known."""


def translate(
    transform: Any, given: Form | None = None, *, is_8_bit: bool = True, has_label_map: bool = False
) -> Translation:
    """Translates one transform or a list, which may hold ours too.

    `given` is the form of image that the first piece gets.

    >>> translate(v2.Compose([v2.Resize(32), v2.Lambda(blur)])).untranslated
    (Untranslated(name='Lambda', reason='we have no equal of it'),)
    """
    pieces = [*_flattened([transform])]
    form = given or _first_form(pieces)
    walk = _Walk(ImageForm(form, is_8_bit, has_label_map=has_label_map), form)
    walk.over(pieces)
    if walk.held.floats and not walk.held.is_normalised:
        walk.steps.append(conversions.to_floats(walk.held))
    if (dtype := walk.held.float_dtype) != "float32":
        walk.steps.append(ConvertFloats(dtype))
        for step in all_steps(walk.steps):
            if isinstance(step, ForeignCall):
                step.final_dtype = dtype
    elif any(isinstance(step, ours.Normalize) and step.dtype != dtype for step in walk.steps):
        walk.steps.append(ConvertFloats(dtype))  # a later conversion overrules it
    return Translation(tuple(walk.steps), tuple(walk.untranslated), walk.held.form)


def _flattened(pieces: Iterable[Any]) -> Iterator[Any]:
    for piece in flattened(pieces):
        kind = type(piece)
        is_sequential = kind.__name__ == "Sequential" and kind.__module__.startswith("torch.nn.")
        if isinstance(piece, list | tuple) or is_sequential:
            yield from _flattened(piece)
        elif library_of(kind) and kind.__name__ == "Compose" and _always_runs_alone(piece):
            yield from _flattened(piece.transforms)
        elif library_of(kind) and kind.__name__ == "ImageClassification":
            yield from _flattened(_preset(piece))
        elif piece is not None:
            yield piece


def _always_runs_alone(compose: Any) -> bool:
    return getattr(compose, "p", 1) >= 1 and not getattr(compose, "processors", None)


def _preset(preset: Any) -> list[Transform]:
    """Translates what `transforms()` of a torchvision classifier's weights returns."""
    resize = ours.Resize(preset.resize_size, preset.interpolation)
    return [resize, ours.CenterCrop(preset.crop_size), ours.Normalize(preset.mean, preset.std)]


def _first_form(pieces: Sequence[Any]) -> Form:
    """Returns what the chain was written for.

    Its first conversion tells, and otherwise its library.
    """
    foreign = [piece for piece in pieces if not isinstance(piece, Transform)]
    for piece in foreign:
        name = library_of(type(piece)) and type(piece).__name__
        if name in conversions.FROM_PIL:
            return "pil"
        if name in conversions.FROM_TENSOR:
            return "tensor"
    others = [piece for piece in foreign if family_of(piece) != "albumentations"]
    is_module = others and not family_of(others[0]) and descends_from(others[0], "Module")
    return "tensor" if is_module or (others and family_of(others[0]) == "v2") else "pil"


class _Walk:
    def __init__(self, held: ImageForm, usual: Form, *, is_inside: bool = False) -> None:
        self.held, self._usual, self._is_inside = held, usual, is_inside
        self.steps: list[Transform] = []
        self.untranslated: list[Untranslated] = []
        self._can_join = False

    def over(self, pieces: Sequence[Any]) -> "_Walk":
        for at, piece in enumerate(pieces):
            if isinstance(piece, Transform):
                self._keep(piece)
                continue
            held = self._held_for(piece)
            try:
                steps, self.held = self._equal(piece, held, pieces[at + 1 :])
            except (NoEquivalent, ConfigError) as reason:
                self._call(piece, held, str(reason))
            else:
                self.steps += steps
                self._can_join = False
        return self

    def _held_for(self, piece: Any) -> ImageForm:
        family, form = family_of(piece), self.held.form
        if family == "albumentations":
            form = "array"
        elif family and form in ("pil", "array") and name_of(piece) in _ONLY_FOR_TENSORS:
            form = "tensor"
        elif family and form == "array":
            form = "tensor" if self._usual == "tensor" else "pil"
        elif family == "timm" and name_of(piece) in ("AugMixAugment", "AutoAugment", "RandAugment"):
            form = form and "pil"
        return replace(self.held, form=form)

    def _equal(
        self, piece: Any, held: ImageForm, later: Sequence[Any]
    ) -> tuple[list[Transform], ImageForm]:
        library, name = library_of(type(piece)), type(piece).__name__
        if library is None:
            raise NoEquivalent("it is a subclass" if family_of(piece) else "it is your own code")
        if name in conversions.NAMES or name == "Normalize":
            require(not self._is_inside, "it changes the image's type inside a container")
        if name in conversions.NAMES:
            return [], conversions.converted(piece, held)
        if name == "Normalize":
            require(not held.is_normalised, "it follows another")
            step = conversions.normalize(piece, held)
            after = replace(held, is_normalised=True)
            rest = _Walk(after, self._usual).over(
                [p for p in later if not isinstance(p, Transform)]
            )
            require(all(s.erases or s.mixes for s in rest.steps), "ours can only come last")
            return [step], replace(after, form=held.form or "tensor")
        require(name in _RULES[library], "we have no equal of it")
        require(held.form, "it gets whatever your own code returns")
        return _RULES[library][name](piece, held, partial(self._nested, held)), held

    def _nested(self, held: ImageForm, pieces: Iterable[Any]) -> list[Transform]:
        inner = _Walk(held, self._usual, is_inside=True).over([*_flattened(pieces)])
        if inner.untranslated:
            raise NoEquivalent(f"it holds {inner.untranslated[0]}")
        return inner.steps

    def _call(self, piece: Any, held: ImageForm, reason: str) -> None:
        if inspect.isclass(piece) or not callable(piece):
            raise ConfigError(f"{piece!r:.80} is not a transform")
        self.untranslated.append(Untranslated(name_of(piece), reason))
        if self._can_join and held.form == self.held.form:
            last = self.steps[-1]
            assert isinstance(last, ForeignCall)
            last.pieces += (piece,)
        else:
            self.steps.append(ForeignCall([piece], held))
        self.held, self._can_join = _held_after(piece, held), True

    def _keep(self, step: Transform) -> None:
        """Keeps a step of ours, with any other library's transforms inside it translated."""

        def inside(pieces: Sequence[Any]) -> tuple[Transform, ...]:
            flat = [*_flattened(pieces)]
            held = ImageForm(
                _first_form(flat), self.held.is_8_bit, has_label_map=self.held.has_label_map
            )
            inner = _Walk(held, self._usual, is_inside=True).over(flat)
            self.untranslated += inner.untranslated
            if inner.held.float_dtype != "float32":
                self.held = replace(self.held, float_dtype=inner.held.float_dtype)
            return tuple(inner.steps)

        if any_foreign(step.inner):
            step = copy.copy(step)
            step.replace_inner(inside)
        self.steps.append(step)
        self._can_join = False
        if isinstance(step, ours.Normalize):
            self.held = replace(self.held, form="tensor", is_normalised=True)
            if step.dtype != "float32":
                self.held = replace(self.held, float_dtype=step.dtype)
        elif not isinstance(step, TrainerTransform):
            self.held = replace(self.held, form=self.held.form or self._usual)


def _held_after(piece: Any, held: ImageForm) -> ImageForm:
    library, name = library_of(type(piece)), type(piece).__name__
    dtype = held.float_dtype
    if library and name in conversions.NAMES:
        dtype = conversions.dtype_for_images(piece)
        dtype = dtype if dtype in FLOAT_DTYPES else "float32"
    unsure = ImageForm(None, is_8_bit=False, has_label_map=held.has_label_map, float_dtype=dtype)
    if name == "ToPILImage" and library:
        return replace(unsure, form="pil", is_8_bit=held.is_8_bit or held.form == "tensor")
    if library in ("v1", "v2") and name not in _MAY_RETURN_ANYTHING:
        converts = name in conversions.NAMES or name == "Normalize"
        is_8_bit = held.is_8_bit and not held.floats and not converts
        return replace(unsure, form="tensor" if converts else held.form, is_8_bit=is_8_bit)
    if family_of(piece) == "albumentations":
        return replace(unsure, form="tensor" if name == "ToTensorV2" else "array")
    return unsure
