"""The parts of `ingest predict`."""
