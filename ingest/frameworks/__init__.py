"""The adapters that hand a loader's batches to torch and TensorFlow."""
