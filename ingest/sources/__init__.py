"""Listing a dataset, and reading its samples."""
