"""A fast, exact input pipeline for distributed vision training."""

import typing as _typing

from ingest import _shadowing  # noqa: F401  (first: it explains why the next imports would fail)

# isort: split
from ingest import recipes, transforms
from ingest.datasets import apply
from ingest.errors import ClusterError, ConfigError, IngestError, SampleError, SourceError
from ingest.frameworks.lazy import for_keras
from ingest.loader import Loader
from ingest.medical.restoring import to_nifti
from ingest.opening import open
from ingest.pool import Pool
from ingest.rank_stats import all_ranks
from ingest.recipes import Recipe
from ingest.sources.source import Source, balance, mix

if _typing.TYPE_CHECKING:
    from ingest.dataloader.dataloader import DataLoader as DataLoader

__all__ = [
    "ClusterError",
    "ConfigError",
    "IngestError",
    "Loader",
    "Pool",
    "Recipe",
    "SampleError",
    "Source",
    "SourceError",
    "all_ranks",
    "apply",
    "balance",
    "for_keras",
    "mix",
    "open",
    "recipes",
    "to_nifti",
    "transforms",
]


def __getattr__(name: str) -> object:
    """`DataLoader` needs torch, so it is imported on first use, and is not in `__all__`."""
    if name != "DataLoader":
        raise AttributeError(f"module 'ingest' has no attribute {name!r}")
    from ingest.dataloader.dataloader import DataLoader

    return DataLoader
