"""Catalogs that are made of other catalogs."""
