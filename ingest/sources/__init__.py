"""Bytes: listing a dataset and reading its samples."""

from ingest.sources.base import Source

__all__ = ["Source"]
