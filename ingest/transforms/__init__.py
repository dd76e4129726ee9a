"""Steps of a `Recipe`, with the names, arguments and defaults of torchvision v2."""

from ingest.transforms.affine import RandomAffine, RandomRotation
from ingest.transforms.base import Transform
from ingest.transforms.colour import (
    ColorJitter,
    GaussianBlur,
    Grayscale,
    RandomAdjustSharpness,
    RandomAutocontrast,
    RandomEqualize,
    RandomGrayscale,
    RandomInvert,
    RandomPosterize,
    RandomSolarize,
)
from ingest.transforms.containers import Compose, RandomApply, RandomChoice, Views
from ingest.transforms.erasing import RandomErasing
from ingest.transforms.geometry import (
    CenterCrop,
    Pad,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomVerticalFlip,
    Resize,
)
from ingest.transforms.labels import ConvertLabelMap, OneHot
from ingest.transforms.map import Map
from ingest.transforms.mixing import CutMix, MixUp
from ingest.transforms.normalize import Normalize
from ingest.transforms.policies import RandAugment, TrivialAugmentWide

__all__ = [
    "CenterCrop",
    "ColorJitter",
    "Compose",
    "ConvertLabelMap",
    "CutMix",
    "GaussianBlur",
    "Grayscale",
    "Map",
    "MixUp",
    "Normalize",
    "OneHot",
    "Pad",
    "RandAugment",
    "RandomAdjustSharpness",
    "RandomAffine",
    "RandomApply",
    "RandomAutocontrast",
    "RandomChoice",
    "RandomCrop",
    "RandomEqualize",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomInvert",
    "RandomPosterize",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomSolarize",
    "RandomVerticalFlip",
    "Resize",
    "Transform",
    "TrivialAugmentWide",
    "Views",
]
