"""Looks at a location, so that the formats can tell whether it holds their data."""
