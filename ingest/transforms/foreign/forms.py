"""What is known about another library's transform, and about the image that it gets.

A transform is recognised by its class's module and name, so no library is imported here.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from ingest.transforms.base import Transform

Form = Literal["pil", "tensor", "array"]
"""A PIL image, a C,H,W tensor, or an H,W,C array."""
Library = Literal["v1", "v2", "timm", "albumentations"]

_MODULES: dict[str, Library] = {
    "torchvision.transforms.v2.": "v2",
    "torchvision.transforms.": "v1",
    "timm.": "timm",
    "albumentations.": "albumentations",
}


class NoEquivalent(Exception):
    """Says why none of our transforms does the same."""


@dataclass(frozen=True)
class ImageForm:
    """The image as the user's chain would hold it at some point."""

    form: Form | None
    """The image's type, or None after a function of the user's own."""
    is_8_bit: bool = True
    """Whether our own array is sure to be uint8."""
    floats: Literal["scaled", "unscaled"] | None = None
    """A conversion to floats that we have put off, since `Normalize` does it on the way."""
    is_normalised: bool = False
    has_label_map: bool = False
    float_dtype: str = "float32"
    """The type that the chain last asked for. We work in float32, and convert at the end."""


Nested = Callable[[Iterable[Any]], list[Transform]]
"""Translates a container's pieces, or raises `NoEquivalent`."""
Rule = Callable[[Any, ImageForm, Nested], list[Transform]]


def library_of(kind: type) -> Library | None:
    """Returns the library of the class itself, so a subclass has none."""
    module = f"{kind.__module__}."
    return next((name for start, name in _MODULES.items() if module.startswith(start)), None)


def family_of(piece: Any) -> Library | None:
    """Returns the library whose way of calling it follows, as its subclasses do too."""
    return next(filter(None, map(library_of, type(piece).__mro__)), None)


def name_of(piece: Any) -> str:
    return str(getattr(piece, "__name__", type(piece).__name__))


def descends_from(piece: Any, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(piece).__mro__)


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise NoEquivalent(reason)


def require_bytes(held: ImageForm) -> None:
    require(held.is_8_bit and not held.floats, "ours works on 8-bit pixels, and these may not be")
