"""`Loader`: it keeps a rank's position, and prefetches the batches that come next."""
