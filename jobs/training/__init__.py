"""The parts of `ingest train`."""
