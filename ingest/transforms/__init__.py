"""Steps of a `Recipe`, with the names, arguments and defaults of torchvision v2."""

from ingest.transforms.base import Transform
from ingest.transforms.colour import ColorJitter
from ingest.transforms.geometry import (
    CenterCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomVerticalFlip,
    Resize,
)
from ingest.transforms.map import Map
from ingest.transforms.normalize import Normalize

__all__ = [
    "CenterCrop",
    "ColorJitter",
    "Map",
    "Normalize",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomVerticalFlip",
    "Resize",
    "Transform",
]
