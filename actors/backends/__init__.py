"""Back ends execute concrete operations."""
