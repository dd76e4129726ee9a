"""Ready-made lists of transforms."""

from ingest.recipes.classification import imagenet
from ingest.recipes.recipe import Recipe

__all__ = ["Recipe", "imagenet"]
