"""Speed and memory measurements. Run them from the repository's root with `python -m`."""
