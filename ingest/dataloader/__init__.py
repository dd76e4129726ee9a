"""torch's `DataLoader` over a `Loader`."""
