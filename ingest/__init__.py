"""A fast, exact input pipeline for distributed vision training."""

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
