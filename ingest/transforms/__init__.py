"""Steps of a `Recipe`, with the names, arguments and defaults of torchvision v2.

Each raises a `ConfigError` when it is made with a wrong argument.
"""

from ingest.transforms.base import Transform
from ingest.transforms.clips import RandomClip, UniformClips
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
from ingest.transforms.containers import Compose, RandomApply, RandomChoice, RandomOrder, Views
from ingest.transforms.effects import (
    JPEG,
    RGB,
    GaussianNoise,
    Identity,
    RandomChannelPermutation,
    RandomPhotometricDistort,
)
from ingest.transforms.erase import RandomErasing
from ingest.transforms.geometry.affine import RandomAffine, RandomRotation
from ingest.transforms.geometry.basic import (
    CenterCrop,
    Pad,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResize,
    RandomResizedCrop,
    RandomVerticalFlip,
    Resize,
)
from ingest.transforms.geometry.buckets import FitBucket
from ingest.transforms.geometry.corners import FiveCrop, TenCrop
from ingest.transforms.geometry.distortions import ElasticTransform, RandomPerspective
from ingest.transforms.geometry.mosaic import Mosaic
from ingest.transforms.geometry.scale import (
    LargeScaleJitter,
    Letterbox,
    PadToLargest,
    RandomShortestSize,
    RandomZoomOut,
    ScaleJitter,
)
from ingest.transforms.labels import ConvertLabelMap, OneHot
from ingest.transforms.map import Map
from ingest.transforms.mixup import CutMix, MixUp
from ingest.transforms.normalize import Normalize
from ingest.transforms.objects import RandomIoUCrop, SanitizeBoundingBoxes, TrackOriginal
from ingest.transforms.policies.automatic import (
    AugMix,
    AutoAugment,
    RandAugment,
    TrivialAugmentWide,
)

__all__ = [
    "JPEG",
    "RGB",
    "AugMix",
    "AutoAugment",
    "CenterCrop",
    "ColorJitter",
    "Compose",
    "ConvertLabelMap",
    "CutMix",
    "ElasticTransform",
    "FitBucket",
    "FiveCrop",
    "GaussianBlur",
    "GaussianNoise",
    "Grayscale",
    "Identity",
    "LargeScaleJitter",
    "Letterbox",
    "Map",
    "MixUp",
    "Mosaic",
    "Normalize",
    "OneHot",
    "Pad",
    "PadToLargest",
    "RandAugment",
    "RandomAdjustSharpness",
    "RandomAffine",
    "RandomApply",
    "RandomAutocontrast",
    "RandomChannelPermutation",
    "RandomChoice",
    "RandomClip",
    "RandomCrop",
    "RandomEqualize",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomInvert",
    "RandomIoUCrop",
    "RandomOrder",
    "RandomPerspective",
    "RandomPhotometricDistort",
    "RandomPosterize",
    "RandomResize",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomShortestSize",
    "RandomSolarize",
    "RandomVerticalFlip",
    "RandomZoomOut",
    "Resize",
    "SanitizeBoundingBoxes",
    "ScaleJitter",
    "TenCrop",
    "TrackOriginal",
    "Transform",
    "TrivialAugmentWide",
    "UniformClips",
    "Views",
]
