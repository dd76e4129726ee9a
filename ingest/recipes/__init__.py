"""Ready-made lists of transforms."""

from ingest.recipes.classification import imagenet, pretrained
from ingest.recipes.clips import video
from ingest.recipes.contrastive import simclr
from ingest.recipes.generation import text_to_image
from ingest.recipes.objects import DetectionStyle as DetectionStyle
from ingest.recipes.objects import detection
from ingest.recipes.recipe import Recipe
from ingest.recipes.segmentation import ade20k, spade
from ingest.recipes.volumes import nnunet

__all__ = [
    "Recipe",
    "ade20k",
    "detection",
    "imagenet",
    "nnunet",
    "pretrained",
    "simclr",
    "spade",
    "text_to_image",
    "video",
]
