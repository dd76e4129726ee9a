"""CSV, JSON and text files that list images."""
