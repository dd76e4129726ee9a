"""A fast, exact input pipeline for distributed vision training."""

import typing as _typing

from ingest import _shadowing  # noqa: F401  (first: it explains why the next imports would fail)

# isort: split
from ingest import recipes, transforms
from ingest.errors import ClusterError, ConfigError, IngestError, SampleError, SourceError
from ingest.frameworks.lazy import for_keras
from ingest.loader.apply import apply
from ingest.loader.loader import Loader
from ingest.loader.predictor import Prediction, Predictor
from ingest.loader.rank_stats import all_ranks
from ingest.medical.restore import to_nifti
from ingest.pool import Pool
from ingest.recipes import Recipe
from ingest.sources.open import open, splits
from ingest.sources.source import Source, balance, mix
from ingest.stats import Stats

if _typing.TYPE_CHECKING:
    from ingest.frameworks.torch.dataloader.dataloader import DataLoader as DataLoader

__all__ = [
    "ClusterError",
    "ConfigError",
    "IngestError",
    "Loader",
    "Pool",
    "Prediction",
    "Predictor",
    "Recipe",
    "SampleError",
    "Source",
    "SourceError",
    "Stats",
    "all_ranks",
    "apply",
    "balance",
    "for_keras",
    "mix",
    "open",
    "recipes",
    "splits",
    "to_nifti",
    "transforms",
]


def __getattr__(name: str) -> object:
    """`DataLoader` needs torch, so it is imported on first use, and is not in `__all__`."""
    if name != "DataLoader":
        raise AttributeError(f"module 'ingest' has no attribute {name!r}")
    from ingest.frameworks.torch.dataloader.dataloader import DataLoader

    return DataLoader
