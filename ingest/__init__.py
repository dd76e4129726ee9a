"""A fast, exact input pipeline for distributed vision training."""

import importlib as _importlib
import typing as _typing

from ingest import _preconditions  # noqa: F401  (first: it says why the next imports would fail)

# isort: split
from ingest import _pickling, recipes, transforms  # noqa: F401
from ingest.errors import ClusterError, ConfigError, IngestError, SampleError, SourceError
from ingest.frameworks.lazy import for_keras
from ingest.loader.apply import apply
from ingest.loader.loader import Loader
from ingest.loader.predictor import Prediction, Predictor
from ingest.loader.rank_stats import all_ranks
from ingest.order.buckets import buckets
from ingest.pool import Pool
from ingest.recipes import Recipe
from ingest.sources.source import Source, balance, mix
from ingest.stats import Stats

if _typing.TYPE_CHECKING:
    from ingest.frameworks.torch.dataloader.dataloader import DataLoader as DataLoader
    from ingest.medical.restore import to_nifti
    from ingest.sources.open import open, splits

__version__ = "0.1.0"

_ON_FIRST_USE = {
    "DataLoader": "ingest.frameworks.torch.dataloader.dataloader",
    "open": "ingest.sources.open",
    "splits": "ingest.sources.open",
    "to_nifti": "ingest.medical.restore",
}
"""The names that are imported on first use, so that workers start sooner and need no torch."""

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
    "buckets",
    "for_keras",
    "mix",
    "open",
    "recipes",
    "splits",
    "to_nifti",
    "transforms",
]


def __getattr__(name: str) -> object:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'ingest' has no attribute {name!r}")
    return getattr(_importlib.import_module(_ON_FIRST_USE[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
