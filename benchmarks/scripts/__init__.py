"""The same training scripts under torch's `DataLoader` and ours."""
