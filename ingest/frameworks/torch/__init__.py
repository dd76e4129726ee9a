"""Batches as torch tensors, and `ingest.DataLoader`."""
