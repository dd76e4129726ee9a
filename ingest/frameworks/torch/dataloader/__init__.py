"""`ingest.DataLoader`: torch's loader, with an exact resume, bad samples and a fast path."""
