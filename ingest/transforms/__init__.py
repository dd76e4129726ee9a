"""Steps of a `Recipe`, with the names, arguments and defaults of torchvision v2."""

from ingest.transforms.base import Transform
from ingest.transforms.colour import ColorJitter, GaussianBlur, RandomGrayscale
from ingest.transforms.containers import RandomApply, Views
from ingest.transforms.geometry import (
    CenterCrop,
    Pad,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomRotation,
    RandomVerticalFlip,
    Resize,
)
from ingest.transforms.labels import ConvertLabelMap, OneHot
from ingest.transforms.map import Map
from ingest.transforms.normalize import Normalize

__all__ = [
    "CenterCrop",
    "ColorJitter",
    "ConvertLabelMap",
    "GaussianBlur",
    "Map",
    "Normalize",
    "OneHot",
    "Pad",
    "RandomApply",
    "RandomCrop",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomVerticalFlip",
    "Resize",
    "Transform",
    "Views",
]
